//! What stable Rust lacks to build BPF: the source of `core`, and `bpf-linker`.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use shunt_lab::paths;
use xshell::{Shell, cmd};

use super::{from_conda_forge, is_installed, link, tool};
use crate::cargo::cargo;

const BPF_LINKER: &str = "bpf-linker@0.13.0";

pub fn install(sh: &Shell) -> Result<()> {
    let sysroot = PathBuf::from(cmd!(sh, "rustc --print sysroot").read()?);
    let description = cmd!(sh, "rustc -vV").read()?;
    install_rust_src(sh, &sysroot, field(&description, "release")?)?;
    install_bpf_linker(sh, &sysroot, &description)
}

fn field<'a>(description: &'a str, name: &str) -> Result<&'a str> {
    let mut lines = description.lines();
    lines
        .find_map(|line| line.strip_prefix(name)?.strip_prefix(": "))
        .with_context(|| format!("`rustc -vV` gives no {name}"))
}

fn install_rust_src(sh: &Shell, sysroot: &Path, release: &str) -> Result<()> {
    const SOURCE: &str = "lib/rustlib/src";
    let source = sysroot.join(SOURCE);
    let complete = source.join("rust/library/core").exists();
    // A link of ours stays behind when rustup updates the toolchain around it.
    let outdated = fs::read_link(&source).is_ok_and(|original| {
        let original = original.to_string_lossy();
        original.contains("/rust-src-") && !original.contains(&format!("/rust-src-{release}/"))
    });
    if complete && !outdated {
        return Ok(());
    }
    if source.is_symlink() {
        fs::remove_file(&source)?;
    }
    if is_installed("micromamba") && !source.exists() {
        return link(&from_conda_forge(sh, "rust-src", release, SOURCE)?, &source);
    }
    ensure!(
        is_installed("rustup"),
        "the rust-src of Rust {release} is missing, and there is no rustup to add it"
    );
    Ok(cmd!(sh, "rustup component add rust-src").run()?)
}

/// Linked to the compiler's own LLVM: no other is needed, and it reads that compiler's bitcode.
fn install_bpf_linker(sh: &Shell, sysroot: &Path, description: &str) -> Result<()> {
    let stamp = paths::tools().join("bpf-linker.built-for");
    let wanted = format!("{BPF_LINKER}\n{}\n{description}\n", sysroot.display());
    if tool("bpf-linker").exists() && sh.read_file(&stamp).is_ok_and(|built| built == wanted) {
        return Ok(());
    }
    let version = field(description, "LLVM version")?;
    let major = version.split_once('.').map_or(version, |(major, _)| major);
    let folder = sysroot.join("lib");
    let library = llvm_library(&sh.read_dir(&folder)?)
        .context("this toolchain ships no LLVM library: use one from rustup")?;
    let folder = folder.display();
    let flags = [
        format!("-L{folder}"),
        format!("-ldylib={library}"),
        format!("-Clink-arg=-Wl,-rpath,{folder}"),
    ];
    cargo(sh)
        .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f"))
        .args(["install", BPF_LINKER, "--locked", "--force"])
        .args(["--no-default-features", "--features"])
        .arg(format!("llvm-{major},no-llvm-linking"))
        .arg("--root")
        .arg(paths::tools())
        .run()?;
    Ok(sh.write_file(stamp, wanted)?)
}

/// The name to link by, such as `LLVM-22-rust-1.95.0-stable`.
fn llvm_library(files: &[PathBuf]) -> Option<String> {
    files.iter().find_map(|file| {
        let name = file.file_name()?.to_str()?;
        let library = name.strip_prefix("lib")?.strip_suffix(".so")?;
        library.starts_with("LLVM").then(|| library.to_owned())
    })
}
