//! tc egress: a request gets its source, and a reply the frontend back. Requests that are still
//! addressed to a frontend, as the node's own are, are caught here.

use proxy_common::{Delivery, Direction, Facing, Path, Refusal, Side, Translation, Tuple};

use super::{by_family, deliver, ingress::entrance_for_frontend, ipsec, refuse::refuse};
use crate::{
    flows::{self, Outcome},
    kernel::{
        Frame, LOOPBACK, Note, Reach, Skb, Verdict,
        maps::{self, Table},
    },
    packet::{Family, Kind, hold, parse},
    scratch::Scratch,
};

#[inline(always)]
pub fn run(skb: Skb, ip_offset: u16) -> Verdict {
    if skb.take_note() == Note::LEAVING {
        if skb.device() == LOOPBACK {
            skb.leave_note(Note::ENTERING);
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
    if scratch.packet.kind == Kind::EarlyFragment {
        hold(skb, scratch, Side::Stack);
    }
    match flows::leaving(skb, scratch) {
        Outcome::Bystander => Verdict::CONTINUE,
        Outcome::Refused(reason) => refuse(skb, scratch, reason, Side::Stack),
        _ if scratch.packet.kind == Kind::IcmpRedirect => deliver::dropped(Refusal::IcmpRedirect),
        Outcome::Untranslated => make_up_for_ingress(skb, scratch),
        Outcome::Known | Outcome::Opened => pass_on(skb, scratch),
    }
}

#[inline(never)]
fn pass_on<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> Verdict {
    let is_request = scratch.sighting.direction == Direction::Request;
    if is_request && scratch.flow.delivery == Delivery::Redirected {
        // Before the rewrite, so that an error quotes what the client sent.
        match route_to_backend(skb, scratch) {
            Reach::Resolved | Reach::Unresolved => {}
            Reach::TooBig => return refuse(skb, scratch, Refusal::TooBig, Side::Stack),
            Reach::Nowhere => return deliver::dropped(Refusal::NoRoute),
        }
    }
    if let Err(reason) = deliver::translate(skb, scratch, Translation::Egress) {
        return deliver::dropped(reason);
    }
    // Each packet counts at the hook on its client's side.
    if is_request == scratch.flow.is_caught() {
        maps::count_packet(Path::Stack);
    }
    let Some(settings) = maps::settings::<A>() else {
        return Verdict::CONTINUE;
    };
    if is_request && !scratch.flow.is_caught() {
        // A tunnel would carry the mark into the stack again, on its outer packet.
        skb.set_mark_bits(settings.request_mark, false);
    }
    match scratch.flow.delivery {
        Delivery::Looped if is_request => deliver::into_stack(skb, scratch, LOOPBACK),
        Delivery::Reentered if is_request => deliver::into_stack(skb, scratch, skb.device()),
        _ if settings.ipsec && ipsec::may_need_encrypting(scratch) => {
            deliver::into_stack(skb, scratch, settings.own_device)
        }
        Delivery::Redirected if is_request => deliver::along_route(skb, scratch),
        Delivery::Routed if !is_request && scratch.flow.first_device != skb.device() => {
            return_by_first_device(skb, scratch)
        }
        _ => Verdict::CONTINUE,
    }
}

/// Does what ingress would have done, had it seen the packet or not left it to us, and has the
/// stack route the result.
#[inline(never)]
fn make_up_for_ingress<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> Verdict {
    if let Err(reason) = deliver::translate(skb, scratch, Translation::Ingress) {
        return deliver::dropped(reason);
    }
    maps::count_packet(Path::Stack);
    let own_device = maps::settings::<A>().map_or(0, |settings| settings.own_device);
    let entrance = if scratch.flow.is_caught() {
        entrance_for_frontend(skb, scratch, own_device)
    } else {
        own_device
    };
    deliver::into_stack(skb, scratch, entrance)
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

/// The stack routed this reply by the backend's address, which may have an uplink of its own. With
/// the frontend's, it belongs on the uplink that the request came in by, if routing agrees.
#[inline(never)]
fn return_by_first_device<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> Verdict {
    let Some(first) = maps::devices.entry(&scratch.flow.first_device) else {
        return Verdict::CONTINUE;
    };
    let uplink = first.routed_as;
    if first.facing != Facing::Network || uplink == maps::routed_as(skb.device()) {
        return Verdict::CONTINUE;
    }
    let length = scratch.packet.length_on_wire(skb.segment_size());
    let reach = scratch.route.look_up(
        skb,
        LOOPBACK,
        scratch.packet.protocol,
        &scratch.target,
        length,
    );
    if reach.has_device() && scratch.route.device() == uplink {
        deliver::along_route(skb, scratch)
    } else {
        Verdict::CONTINUE
    }
}
