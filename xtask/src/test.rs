//! `cargo xtask test`: cargo builds as the user, and runs each test binary as root.

use std::env;

use anyhow::Result;
use shunt_lab::paths::{self, SHUNT_BINARY};
use xshell::Shell;

use crate::cargo::cargo;
use crate::root;
use crate::setup::{self, Need};

#[derive(clap::Args)]
pub struct Options {
    /// Run only the tests whose name contains this
    filter: Option<String>,
    /// Run the tests that need another kernel, and the packet tests, in a virtual machine with
    /// Debian's kernel of this series, such as 6.12
    #[arg(long, value_name = "SERIES")]
    kernel: Option<String>,
    /// How many Services the differential test compares with kube-proxy
    #[arg(long, value_name = "COUNT")]
    services: Option<u32>,
    /// The seed of the differential test's clusters
    #[arg(long)]
    seed: Option<u64>,
    /// Options for the test harness, such as --nocapture
    #[arg(last = true)]
    harness: Vec<String>,
}

pub fn run(sh: &Shell, options: &Options) -> Result<()> {
    let (mut runner, targets) = if let Some(series) = &options.kernel {
        setup::install(sh, &[Need::Compiler, Need::Lab, Need::Cni])?;
        setup::install_machine(sh, series)?;
        // The build below may replace this binary, but not with one that lacks the command.
        let xtask = env::current_exe()?.to_string_lossy().into_owned();
        (
            vec![xtask, "in-vm".into(), series.clone()],
            &["--test=kernels", "--test=packets"][..],
        )
    } else {
        let as_root = root::prefix()?;
        setup::install(sh, Need::ALL)?;
        (as_root, &[][..])
    };
    // The selection of `cargo test --workspace`, so that both share their dependencies.
    cargo(sh)
        .args(["build", "--workspace", "--all-targets"])
        .run()?;

    runner.extend([
        "env".into(),
        format!("{SHUNT_BINARY}={}", paths::shunt_binary()?.display()),
        // A backtrace on every `Err` would bury the list of failed cases.
        "RUST_LIB_BACKTRACE=0".into(),
        // Saves insta from running cargo as root to find it.
        format!("INSTA_WORKSPACE_ROOT={}", paths::workspace().display()),
    ]);
    runner.extend(
        options
            .services
            .map(|count| format!("SHUNT_DIFFERENTIAL_SERVICES={count}")),
    );
    runner.extend(
        options
            .seed
            .map(|seed| format!("SHUNT_DIFFERENTIAL_SEED={seed}")),
    );
    // A JSON array of strings is also one in TOML.
    let runner = serde_json::to_string(&runner)?;
    cargo(sh)
        .args(["test", "--workspace", "--no-fail-fast", "--config"])
        .arg(format!("target.'cfg(unix)'.runner={runner}"))
        .args(targets)
        .args(&options.filter)
        .arg("--")
        .args(&options.harness)
        .quiet()
        .run()?;
    Ok(())
}
