//! Getting root for the steps that need it.

use std::env;

use anyhow::{Result, ensure};
use nix::unistd::Uid;
use xshell::{Cmd, Shell};

use crate::setup;

/// The settings that must survive sudo, by the start of their names.
const KEPT: [&str; 5] = ["CARGO_TARGET_DIR", "INSTA_", "PROPTEST_", "RUST_", "SHUNT_"];

pub fn is_root() -> bool {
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

/// `words` as a command that runs as root.
pub fn command<'a>(sh: &'a Shell, words: &[&str]) -> Result<Cmd<'a>> {
    let mut line = prefix()?;
    line.extend(words.iter().map(ToString::to_string));
    Ok(sh.cmd(&line[0]).args(&line[1..]))
}
