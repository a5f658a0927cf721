//! IPsec judges a packet by the tuple that it has in the stack. Where that is not its tuple on the
//! wire, the packet crosses the stack once more.

use proxy_common::{RangeSet, ServiceId};

use crate::{kernel::maps, packet::Family, scratch::Scratch};

/// After egress has translated a packet: whether a policy may cover what it has become.
#[inline(never)]
pub(super) fn may_need_encrypting<A: Family>(scratch: &Scratch<A>) -> bool {
    is_changed_and_covered(scratch, &scratch.target.destination.address)
}

/// After ingress has translated a reply: whether it came out of a tunnel that its new tuple has no
/// policy for. The stack would drop it, unless it enters anew.
#[inline(never)]
pub(super) fn was_decrypted_as_another<A: Family>(scratch: &Scratch<A>) -> bool {
    is_changed_and_covered(scratch, &scratch.packet.tuple.source.address)
}

#[inline(always)]
fn is_changed_and_covered<A: Family>(scratch: &Scratch<A>, peer: &A) -> bool {
    scratch.target != scratch.packet.tuple
        && maps::is_in_ranges(RangeSet::IpsecPeers, ServiceId::NONE, peer)
}
