//! IPsec judges a packet by the tuple that it has in the stack. Where that is not its tuple on the
//! wire, the packet crosses the stack once more.

use core::mem::offset_of;

use network_types::eth::EthHdr;
use proxy_common::{Facing, RangeSet, ServiceId};

use super::by_family;
use crate::{
    ETHERNET,
    flows::{self, Claimant},
    kernel::{
        Frame, Note, Skb, Verdict,
        maps::{self, Table},
        namespace,
    },
    packet::Family,
    scratch::Scratch,
};

/// What this CPU has found of the node's outbound policies, during the timer's present tick.
#[repr(C)]
pub struct Ipsec {
    tick: u64,
    policies: Policies,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
enum Policies {
    None,
    /// The agent has listed where they lead.
    Listed,
    /// The kernel may have some that the agent does not know of.
    Unlisted,
}

/// Only the stack applies policies, so on a node that has any, no packet skips it.
#[inline(always)]
pub(super) fn is_absent<A: Family>(scratch: &mut Scratch<A>) -> bool {
    policies(scratch) == Policies::None
}

/// Lets this CPU ask the kernel. XDP has no way to that but through a tc program's packet.
#[inline(always)]
pub fn locate<A>(skb: impl Frame, scratch: &mut Scratch<A>) {
    if scratch.namespace.needs_locating() {
        scratch.namespace.locate(skb);
        scratch.ipsec.tick = 0;
    }
}

#[inline(always)]
fn policies<A: Family>(scratch: &mut Scratch<A>) -> Policies {
    if may_be_unlisted() {
        if scratch.ipsec.tick != scratch.clock.tick() {
            count_policies(scratch);
        }
        if scratch.ipsec.policies == Policies::Unlisted {
            return Policies::Unlisted;
        }
    }
    if maps::settings::<A>().is_some_and(|settings| settings.ipsec) {
        Policies::Listed
    } else {
        Policies::None
    }
}

#[inline(always)]
fn may_be_unlisted() -> bool {
    namespace::can_count_policies() || namespace::is_withheld()
}

#[inline(never)]
fn count_policies<A: Family>(scratch: &mut Scratch<A>) {
    let known = maps::settings::<A>().map_or(0, |settings| settings.ipsec_policies);
    let is_followed =
        maps::current_lease().is_some_and(|lease| scratch.sighting.now < lease.alive_until);
    scratch.ipsec.tick = scratch.clock.tick();
    scratch.ipsec.policies = match scratch.namespace.count_policies() {
        Some(0) => Policies::None,
        Some(count) if count == known && is_followed => Policies::Listed,
        None if namespace::is_withheld() && is_followed => Policies::Listed,
        _ => Policies::Unlisted,
    };
}

/// At the ingress of a device without a link layer. An xfrm device is one, but a decrypted packet comes
/// with the Ethernet header of its outer packet. If it is a Service's, it enters anew without that.
#[inline(always)]
pub(super) fn strip_outer_ethernet(skb: Skb, note: Note, ip_offset: u16) -> Option<Verdict> {
    if ip_offset != 0 || note != Note::NONE {
        return None;
    }
    let ether_type = skb
        .window(0, EthHdr::LEN)?
        .u16(offset_of!(EthHdr, ether_type));
    (ether_type == skb.ether_type() && by_family!(ether_type, is_claimed(skb), else false))
        .then(|| skb.arrive_at(skb.device(), Note::STRIPPED))
}

#[inline(always)]
fn is_claimed<A: Family>(scratch: &mut Scratch<A>, skb: Skb) -> bool {
    flows::claimant(skb, scratch, ETHERNET) != Claimant::Nobody
}

/// After egress has translated a packet: whether a policy may cover what it has become.
#[inline(always)]
pub(super) fn may_need_encrypting<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> bool {
    locate(skb, scratch);
    !is_absent(scratch) && is_changed_and_covered(skb, scratch, true)
}

/// After ingress has translated a reply: whether it came out of a tunnel that its new tuple has no
/// policy for. The stack would drop it, unless it enters anew.
#[inline(always)]
pub(super) fn was_decrypted_as_another<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> bool {
    locate(skb, scratch);
    !is_absent(scratch) && is_changed_and_covered(skb, scratch, false)
}

#[inline(never)]
fn is_changed_and_covered<A: Family>(skb: Skb, scratch: &Scratch<A>, is_leaving: bool) -> bool {
    if scratch.target == scratch.packet.tuple {
        return false;
    }
    if may_be_unlisted() && scratch.ipsec.policies == Policies::Unlisted {
        // Then it is any packet between nodes. A caught one has yet to find its device.
        return (is_leaving && scratch.flow.is_caught())
            || (maps::devices.entry(&skb.device())).is_some_and(|it| it.facing == Facing::Network);
    }
    let peer = if is_leaving {
        &scratch.target.destination.address
    } else {
        &scratch.packet.tuple.source.address
    };
    maps::is_in_ranges(RangeSet::IpsecPeers, ServiceId::NONE, peer)
}
