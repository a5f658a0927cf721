//! Where the lab finds the programs that it runs.

use std::env;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

/// The environment variable that names the `shunt` binary to run.
pub const SHUNT_BINARY: &str = "SHUNT_BINARY";

pub struct Release {
    pub version: &'static str,
    pub commit: &'static str,
}

/// The release that every build must upgrade from, and roll back to.
pub const RELEASE: Release = Release {
    version: "0.1.0",
    commit: "d6a184a3ca0ff55450efc595fd03681475e029cf",
};

pub fn workspace() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.parent().expect("the package is in a workspace")
}

/// Cargo's output folder.
pub fn target() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

/// Where `cargo xtask setup` installs; the programs are in its `bin`.
pub fn tools() -> PathBuf {
    workspace().join("target/tools")
}

/// Where Open vSwitch is unpacked, with the libraries that the system lacks.
pub fn open_vswitch() -> PathBuf {
    tools().join("openvswitch")
}

/// `PATH` with the project's tools first, and the `sbin` folders that a plain user's lacks.
pub fn search_path() -> OsString {
    let mut path = tools().join("bin").into_os_string();
    if let Some(inherited) = env::var_os("PATH") {
        path.push(":");
        path.push(inherited);
    }
    path.push(":/usr/sbin:/sbin");
    path
}

/// The folder of the reference CNI plugins, which differs between distributions.
pub fn cni_plugins() -> Option<&'static Path> {
    let folders = ["/usr/lib/cni", "/usr/libexec/cni", "/opt/cni/bin"].map(Path::new);
    let has_plugins = |folder: &&Path| folder.join("ptp").is_file();
    folders.into_iter().find(has_plugins)
}

/// Where `cargo xtask setup` leaves the binary of [`RELEASE`].
pub fn released_shunt() -> PathBuf {
    target().join(format!("releases/{}/shunt", RELEASE.version))
}

pub fn shunt_binary() -> Result<PathBuf> {
    let path = env::var_os(SHUNT_BINARY).map_or_else(|| target().join("debug/shunt"), Into::into);
    path.canonicalize().with_context(|| {
        format!(
            "no shunt at {}: use `cargo xtask test`, or set {SHUNT_BINARY}",
            path.display()
        )
    })
}
