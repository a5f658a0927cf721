//! Getting root for the steps that need it.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use nix::unistd::Uid;
use xshell::{Cmd, Shell};

use crate::setup;

/// The settings that must survive sudo, by the start of their names.
const KEPT: [&str; 5] = ["CARGO_TARGET_DIR", "INSTA_", "PROPTEST_", "RUST_", "SHUNT_"];

/// Marks the copy of xtask that sudo started.
const RESTARTED: &str = "SHUNT_XTASK_RESTARTED";

fn is_root() -> bool {
    Uid::effective().is_root()
}

/// The words that run a command as root when put before it; none for root.
pub fn prefix() -> Result<Vec<String>> {
    if is_root() {
        return Ok(Vec::new());
    }
    ensure!(
        setup::is_installed("sudo"),
        "this needs root, and sudo is not installed: run it as root"
    );
    let kept = env::vars_os()
        .filter_map(|(name, value)| Some(format!("{}={}", name.to_str()?, value.to_str()?)))
        .filter(|setting| KEPT.iter().any(|start| setting.starts_with(start)));
    Ok(["sudo".into(), "env".into()]
        .into_iter()
        .chain(kept)
        .collect())
}

/// Replaces this process with the same command line under sudo.
pub fn restart_unless_root() -> Result<()> {
    let prefix = prefix()?;
    let Some((sudo, options)) = prefix.split_first() else {
        return Ok(());
    };
    let error = Command::new(sudo)
        .args(options)
        .arg(format!("{RESTARTED}=1"))
        .arg(env::current_exe()?)
        .args(env::args_os().skip(1))
        .exec();
    Err(error).context("running sudo")
}

pub fn has_restarted() -> bool {
    env::var_os(RESTARTED).is_some()
}

/// `words` as a command that runs as root.
pub fn command<'a>(sh: &'a Shell, words: &[&str]) -> Result<Cmd<'a>> {
    let mut line = prefix()?;
    line.extend(words.iter().map(ToString::to_string));
    Ok(sh.cmd(&line[0]).args(&line[1..]))
}
