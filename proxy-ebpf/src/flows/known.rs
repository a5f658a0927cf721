//! Whether a packet goes on with the flow that it was found under, or could begin one.

use proxy_common::{Delivery, Direction, Origin, Protocol, Role, Side};

use super::{peers, service, table, way};
use crate::{
    kernel::{Frame, maps},
    packet::{Family, read_source_mac},
    scratch::Scratch,
};

#[inline(always)]
pub(super) fn is_known_on_wire<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> bool {
    scratch.packet.has_tuple()
        && table::find(scratch, Side::Wire)
        && continues(frame, scratch, Side::Wire)
}

/// Whether the packet is part of the flow found for it. If not, that flow is removed.
#[inline(always)]
pub(super) fn continues<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    side: Side,
) -> bool {
    let direction = scratch.sighting.direction;
    let is_datagram_request =
        scratch.packet.protocol == Protocol::Udp && direction == Direction::Request;
    let is_ordinary = !is_datagram_request && scratch.flow.is_unmoved_by(&scratch.sighting);
    if is_ordinary || !scratch.packet.has_ports() {
        return true;
    }
    // A request is judged once, at the first hook that it meets.
    let is_judged =
        direction == Direction::Reply || side == Side::Wire || scratch.flow.began_at_egress();
    let is_over = is_judged
        && if scratch.packet.protocol == Protocol::Udp {
            direction == Direction::Request && !may_udp_stay(frame, scratch)
        } else {
            scratch
                .flow
                .is_superseded_by(direction, &scratch.sighting.segment)
        };
    if is_over {
        table::remove_own(scratch);
        return false;
    }
    if direction == Direction::Reply {
        read_source_mac(frame, scratch);
    }
    maps::forget(scratch);
    let is_there = table::observe(scratch);
    maps::forget(scratch);
    is_there
}

/// A UDP flow lasts as long as its client keeps sending, so it must end when it goes wrong.
#[inline(always)]
fn may_udp_stay<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> bool {
    (scratch.flow.last_seen == scratch.sighting.now || is_still_sound(frame, scratch))
        && service::still_serves(scratch.flow.service, &scratch.flow.backend)
}

/// What seldom changes, and is checked once a second.
#[inline(never)]
fn is_still_sound<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> bool {
    let is_by_socket = scratch.origin == Origin::Node && peers::find_dialled(frame, scratch);
    if !is_by_socket {
        if scratch.flow.delivery == Delivery::Socket {
            return false;
        }
        service::find_frontend(scratch);
    }
    maps::forget(scratch);
    let flow = &scratch.flow;
    // Egress sees to the source of any flow that the stack routes.
    let is_routed_by_us = flow.is_caught() || flow.is_short_cut();
    scratch.selection.frontend.service == flow.service
        && !table::is_expired(flow, scratch.sighting.now)
        && (!(flow.masqueraded && is_routed_by_us) || way::has_right_source(frame, scratch))
}

/// Whether the packet could be a flow's first. A reply to a flow that the node or a pod opened
/// cannot, whatever port it is addressed to.
#[inline(always)]
pub(super) fn may_open<A: Family>(scratch: &Scratch<A>) -> bool {
    match scratch.packet.protocol {
        Protocol::Tcp | Protocol::Sctp => scratch.sighting.segment.is_opening(),
        Protocol::Udp => scratch.bystander.role != Role::Answerer,
    }
}
