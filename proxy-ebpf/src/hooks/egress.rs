//! tc egress: a request gets its source, and a reply the frontend back. Requests that are still
//! addressed to a frontend, as the node's own are, are caught here.

use proxy_common::{Delivery, Direction, Path, Refusal, Side, Translation, Tuple};

use super::{by_family, deliver, refuse::refuse};
use crate::{
    flows::{self, Outcome},
    kernel::{Frame, LOOPBACK, Note, Reach, Skb, Verdict, maps},
    packet::{Family, Kind, parse, rewrite},
    scratch::Scratch,
};

#[inline(always)]
pub fn run(skb: Skb, ip_offset: u16) -> Verdict {
    if skb.take_note() == Some(Note::Leaving) {
        if skb.device() == LOOPBACK {
            skb.leave_note(Note::Entering);
        }
        return Verdict::CONTINUE;
    }
    by_family!(skb.ether_type(), translate(skb, ip_offset), else Verdict::CONTINUE)
}

#[inline(never)]
fn translate<A: Family>(scratch: &mut Scratch<A>, skb: Skb, ip_offset: u16) -> Verdict {
    if parse(skb, scratch, ip_offset, Side::Stack).is_none() {
        return Verdict::CONTINUE;
    }
    match flows::leaving(skb, scratch) {
        Outcome::Bystander => return Verdict::CONTINUE,
        Outcome::Refused(reason) => return refuse(skb, scratch, reason, Side::Stack),
        Outcome::Known | Outcome::Opened => {}
    }
    if scratch.packet.kind == Kind::IcmpRedirect {
        return deliver::dropped(Refusal::IcmpRedirect);
    }

    let is_request = scratch.sighting.direction == Direction::Request;
    if is_request && scratch.flow.delivery == Delivery::Redirected {
        // Before the rewrite, so that an error quotes what the client sent.
        match route_to_backend(skb, scratch) {
            Reach::Resolved | Reach::Unresolved => {}
            Reach::TooBig => return refuse(skb, scratch, Refusal::TooBig, Side::Stack),
            Reach::Nowhere => return deliver::dropped(Refusal::NoRoute),
        }
    }
    if rewrite(skb, scratch, Translation::Egress).is_none() {
        return deliver::dropped(Refusal::RewriteFailed);
    }
    // Each packet counts at the hook on its client's side.
    if is_request == scratch.flow.is_caught() {
        maps::count_packet(Path::Stack);
    }
    if !is_request {
        return Verdict::CONTINUE;
    }
    match scratch.flow.delivery {
        Delivery::Routed | Delivery::Bridged | Delivery::InPlace => Verdict::CONTINUE,
        Delivery::Redirected => deliver::along_route(skb, scratch),
        Delivery::Looped => deliver::into_stack(skb, scratch, LOOPBACK),
        Delivery::Reentered => deliver::into_stack(skb, scratch, skb.device()),
    }
}

#[inline(never)]
fn route_to_backend<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> Reach {
    let arrival = match skb.arrival_device() {
        0 => LOOPBACK,
        device => maps::routed_as(device),
    };
    let length = scratch.packet.length_on_wire(skb.segment_size());
    scratch.target = Tuple {
        source: scratch.flow.client,
        destination: scratch.flow.backend,
    };
    scratch.route.look_up(
        skb,
        arrival,
        scratch.packet.protocol,
        &scratch.target,
        length,
    )
}
