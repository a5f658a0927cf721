//! The working memory for one packet.
//!
//! It lives in a per-CPU map: IPv6 flows would not fit the stack, and the verifier, which tracks
//! every stack slot but no map value, can merge paths that differ only here.

use proxy_common::{Flow, FlowKey, Sighting, Trace, Tuple};

use crate::{
    flows::{Claim, Crossing, Elsewhere, Opening, Origin, Passage, Seen, Selection},
    hooks::{hops::Hops, ipsec::Ipsec, shared::Chains},
    kernel::{Clock, Route, namespace::Namespace},
    packet::{Network, Packet, RateLimit},
};

/// What every packet touches comes first, to take few cache lines.
#[repr(C)]
pub struct Scratch<A> {
    /// This field and the next outlast a packet.
    pub clock: Clock,
    pub passage: Passage,
    pub packet: Packet<A>,
    pub sighting: Sighting,
    pub origin: Origin,
    pub bystander: Seen,
    /// At ingress: whether the packet has waited for a probe through prerouting.
    pub is_judged: bool,
    /// For the lookup that is under way.
    pub key: FlowKey<A>,
    /// What the packet's tuple is to become.
    pub target: Tuple<A>,
    /// A copy of the packet's flow. A map entry could be freed and reused while we read it.
    pub flow: Flow<A>,
    /// A copy of some other flow, which holds a tuple that this one wants.
    pub other: Flow<A>,
    /// The header that an ICMP error quotes.
    pub quoted: Network<A>,
    pub selection: Selection<A>,
    pub opening: Opening,
    /// Of a frontend's first packet at ingress.
    pub crossing: Crossing,
    pub claim: Claim,
    pub route: Route,
    pub trace: Trace<A>,
    /// Only an errand's. Linux 6.1 lets a packet's program interrupt that.
    pub errand: Flow<A>,
    /// These outlast a packet too.
    pub icmp_rate: RateLimit,
    pub ipsec: Ipsec,
    pub namespace: Namespace,
    pub chains: Chains,
    pub elsewhere: Elsewhere<A>,
    pub hops: Hops<A>,
}
