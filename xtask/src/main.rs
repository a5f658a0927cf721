//! `cargo xtask`: builds, tests, demonstrates and measures shunt.
//!
//! Each command installs what it lacks and builds as the user. Only the lab runs as root.

mod cargo;
mod root;
mod setup;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

use crate::setup::Need;

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about)]
enum Task {
    /// Install everything that the other commands need
    Setup,
    /// Build target/release/shunt
    Build,
    /// Check formatting and run clippy, on the kernel programs too
    Lint,
    /// Run every test of the workspace
    Test {
        /// Run only the tests whose name contains this
        filter: Option<String>,
        /// Options for the test harness, such as --nocapture
        #[arg(last = true)]
        harness: Vec<String>,
    },
}

fn main() -> Result<()> {
    let task = Task::parse();
    let sh = Shell::new()?;
    sh.change_dir(shunt_lab::paths::workspace());
    match task {
        Task::Setup => setup::install(&sh, Need::ALL),
        Task::Build => cargo::build_release(&sh),
        Task::Lint => cargo::lint(&sh),
        Task::Test { filter, harness } => cargo::test(&sh, filter.as_deref(), &harness),
    }
}
