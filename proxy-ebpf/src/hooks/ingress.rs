//! tc ingress: a request gets its backend, and a reply its client back.

use proxy_common::{Delivery, Direction, Facing, Path, Refusal, Side, Translation};

use super::{by_family, deliver, refuse::refuse};
use crate::{
    flows::{self, Origin, Outcome},
    kernel::{
        Frame, LOOPBACK, Note, Reach, Route, Skb, Verdict, accelerated,
        maps::{self, Table},
    },
    packet::{Family, Kind, count_hop, parse, rewrite},
    scratch::Scratch,
};

#[inline(always)]
pub fn run(skb: Skb, ip_offset: u16) -> Verdict {
    match skb.take_note() {
        Some(Note::Entering) => Verdict::CONTINUE,
        Some(Note::Local) if skb.device() == LOOPBACK => skb.loop_back(),
        _ => by_family!(skb.ether_type(), translate(skb, ip_offset), else Verdict::CONTINUE),
    }
}

#[inline(never)]
fn translate<A: Family>(scratch: &mut Scratch<A>, skb: Skb, ip_offset: u16) -> Verdict {
    if parse(skb, scratch, ip_offset, Side::Wire).is_none()
        || scratch.packet.kind == Kind::IcmpRedirect
    {
        return Verdict::CONTINUE;
    }
    // Whatever arrives on `lo` has just passed its egress, which opens the flows.
    let outcome = if skb.device() == LOOPBACK {
        flows::returning(scratch)
    } else {
        flows::arriving(skb, scratch, Origin::Ingress)
    };
    match outcome {
        Outcome::Bystander => return Verdict::CONTINUE,
        Outcome::Refused(reason) => return refuse(skb, scratch, reason, Side::Wire),
        Outcome::Known | Outcome::Opened => {}
    }

    if accelerated() && scratch.flow.is_short_cut() && scratch.packet.is_plain() {
        let reach = route_onward(
            skb,
            scratch,
            scratch.packet.length_on_wire(skb.segment_size()),
        );
        if reach.has_device() {
            return short_cut(skb, scratch, reach);
        }
    }

    let is_request = scratch.sighting.direction == Direction::Request;
    if is_request && scratch.flow.delivery == Delivery::Bridged {
        address_to_backend(skb, scratch, outcome == Outcome::Opened);
    }
    if rewrite(skb, scratch, Translation::Ingress).is_none() {
        return deliver::dropped(Refusal::RewriteFailed);
    }
    let flow = &scratch.flow;
    if is_request || flow.is_caught() {
        maps::count_packet(Path::Stack);
    }
    // The frontend is now the reply's source, and only the device that leads there accepts that.
    let is_elsewhere = flow.first_device != skb.device() || flow.first_device == LOOPBACK;
    if flow.is_caught() && flow.delivery != Delivery::InPlace && is_elsewhere {
        return deliver::into_stack(skb, scratch, flow.first_device);
    }
    Verdict::CONTINUE
}

/// The route that the stack would give the packet.
#[inline(never)]
pub(super) fn route_onward<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    length: u16,
) -> Reach {
    scratch.target = scratch
        .flow
        .translated(scratch.sighting.direction, Translation::Ingress);
    scratch.route.look_up(
        frame,
        maps::routed_as(frame.device()),
        scratch.packet.protocol,
        &scratch.target,
        length,
    )
}

#[inline(never)]
fn short_cut<A: Family>(skb: Skb, scratch: &mut Scratch<A>, reach: Reach) -> Verdict {
    if rewrite(skb, scratch, Translation::Both)
        .and_then(|()| count_hop(skb, scratch))
        .is_none()
    {
        return deliver::dropped(Refusal::RewriteFailed);
    }
    maps::count_packet(Path::Shortcut);
    let exit = scratch.flow.half(scratch.sighting.direction).exit_device;
    let leads_to_pod = maps::devices.entry(&exit).is_some_and(|device| {
        device.facing == Facing::Pod && device.routed_as == scratch.route.device()
    });
    if leads_to_pod && reach == Reach::Resolved {
        deliver::into_pod(skb, scratch, exit)
    } else {
        deliver::along_route(skb, scratch)
    }
}

/// The backend's replies are bridged, so requests must be too: conntrack would see only one
/// direction of a flow that the node routes.
#[inline(never)]
fn address_to_backend<A: Family>(skb: Skb, scratch: &mut Scratch<A>, is_first: bool) {
    let mac = if scratch.flow.replies.answered {
        scratch.flow.replies.mac
    } else if is_first && route_onward(skb, scratch, Route::ANY_LENGTH) == Reach::Resolved {
        scratch.route.destination_mac
    } else {
        // No answer so far may mean a stale neighbour entry, which only routing refreshes.
        return;
    };
    deliver::set_destination_mac(skb, mac);
}
