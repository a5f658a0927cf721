//! What the tests of this folder share.

mod dial;
mod link;
mod rules;
mod stage;

use std::time::Duration;

pub use dial::{Backend, Client, Dial, Frontend};
pub use link::{SIDE, SIDE_PORT, SideLink, add_link};
pub use rules::{Tool, nft_family, stranger};
pub use stage::{Expected, Fate, PORT, Stage, USER};

/// How soon a running agent acts on a rule that the kernel cannot judge for it.
pub const ENFORCEMENT_DELAY: Duration = Duration::from_secs(2);
