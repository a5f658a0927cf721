//! Ending a packet's way, with an answer to its sender where one is due.

use proxy_common::{Protocol, Refusal, Segment, Side};

use super::deliver;
use crate::{
    kernel::{Frame, Skb, Verdict, maps},
    packet::{Family, IcmpError, Kind, into_icmp_error, into_reset},
    scratch::Scratch,
};

/// `side` is that of the hook: the wire at ingress, the stack at egress.
#[inline(never)]
pub fn refuse<A: Family>(
    skb: Skb,
    scratch: &mut Scratch<A>,
    reason: Refusal,
    side: Side,
) -> Verdict {
    maps::count_refusal(reason);
    if into_answer(skb, scratch, reason).is_none() {
        return Verdict::DROP;
    }
    match side {
        Side::Wire => deliver::back_out(skb, scratch),
        Side::Stack => deliver::into_stack(skb, scratch, skb.device()),
    }
}

#[inline(always)]
fn into_answer<A: Family>(skb: Skb, scratch: &mut Scratch<A>, reason: Refusal) -> Option<()> {
    let packet = &scratch.packet;
    if !packet.has_ports() {
        return None;
    }
    let (error, mtu) = match reason {
        Refusal::TooBig => (IcmpError::TooBig, scratch.route.mtu()),
        Refusal::NoEndpoints | Refusal::UnknownFlow if packet.protocol == Protocol::Tcp => {
            let deserves_one =
                packet.kind == Kind::Whole && !scratch.sighting.segment.has(Segment::RST);
            return if deserves_one {
                into_reset(skb, scratch)
            } else {
                None
            };
        }
        Refusal::NoEndpoints if scratch.icmp_rate.allows(scratch.sighting.now) => {
            (IcmpError::PortUnreachable, 0)
        }
        _ => return None,
    };
    into_icmp_error(skb, scratch, error, mtu)
}
