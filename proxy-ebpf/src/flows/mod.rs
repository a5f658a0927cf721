//! What a packet is: part of a flow, the start of one, or none of shunt's business.

mod affinity;
mod arriving;
mod balance;
mod blocks;
mod bridging;
mod bystander;
mod claim;
pub mod dial;
mod elsewhere;
mod eviction;
mod known;
pub mod lease;
mod leaving;
mod open;
pub mod passage;
mod peers;
mod select;
mod service;
pub mod table;
pub mod tally;
mod way;

pub use arriving::{Claimant, arriving, claimant, is_request_to_the_node};
pub use bridging::{Crossing, has_passed_unseen};
pub use bystander::Seen;
pub use claim::Claim;
pub use elsewhere::Elsewhere;
pub use leaving::leaving;
pub use open::{Opening, follow_exit};
pub use passage::{Passage, Passing};
pub use proxy_common::Origin;
use proxy_common::Refusal;
pub use select::Selection;
pub use service::check_unclaimed;
pub use way::route_to_backend;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    /// The scratch holds the packet's flow and direction.
    Known,
    /// The same, and the packet is the flow's first.
    Opened,
    /// At egress: the same, but the packet still has the tuple that it had on the wire.
    Untranslated,
    /// At ingress: it could open a flow, once the node's rules have judged it.
    Unjudged,
    Bystander,
    /// Malformed, so that the scratch holds nothing. It passes as it is.
    Unreadable,
    Refused(Refusal),
}
