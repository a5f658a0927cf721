//! The decision at each hook, from the flow table, the frontends and the bystanders.

use proxy_common::{Delivery, Direction, Protocol, Refusal, Role, ServiceId, Side};

use super::{Origin, Outcome, bystander, open::open, service, table};
use crate::{
    kernel::{Frame, LOOPBACK, Route, Skb, accelerated, maps},
    packet::Family,
    scratch::Scratch,
};

/// For a packet as it comes off the wire.
#[inline(always)]
pub fn arriving<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>, origin: Origin) -> Outcome {
    if returning(scratch) == Outcome::Known {
        return Outcome::Known;
    }
    if !scratch.packet.has_ports() {
        return Outcome::Bystander;
    }
    if origin == Origin::Xdp {
        // tc sees what XDP passes on, and does the bookkeeping for bystanders.
        let mid_stream =
            scratch.packet.protocol == Protocol::Tcp && !scratch.sighting.segment.is_opening();
        if mid_stream || !service::find_frontend(scratch) {
            return Outcome::Bystander;
        }
    }
    if is_newcomer_at_ingress(scratch) {
        open(frame, scratch, origin)
    } else {
        Outcome::Bystander
    }
}

/// For a packet off the wire that may belong to a flow, but cannot open one.
#[inline(always)]
pub fn returning<A: Family>(scratch: &mut Scratch<A>) -> Outcome {
    if table::find(scratch, Side::Wire) && continues(scratch, Side::Wire) {
        Outcome::Known
    } else {
        Outcome::Bystander
    }
}

/// For a packet as the stack hands it to a device.
#[inline(always)]
pub fn leaving<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> Outcome {
    if table::find(scratch, Side::Stack) {
        if accelerated() && scratch.flow.half(scratch.sighting.direction).exit_device == 0 {
            qualify_for_short_cut(skb, scratch);
        }
        if continues(scratch, Side::Stack) {
            return Outcome::Known;
        }
    }
    if !scratch.packet.has_ports() {
        return Outcome::Bystander;
    }
    match judge_at_egress(skb, scratch) {
        Outcome::Opened => open(
            skb,
            scratch,
            if skb.arrival_device() == 0 {
                Origin::Node
            } else {
                Origin::Forwarded
            },
        ),
        outcome => outcome,
    }
}

/// Whether the packet is part of the flow found for it. If not, that flow is removed.
#[inline(never)]
fn continues<A: Family>(scratch: &mut Scratch<A>, side: Side) -> bool {
    if !scratch.packet.has_ports() {
        return true;
    }
    let direction = scratch.sighting.direction;
    // A request is judged once, at the first hook that it meets.
    let is_judged = direction == Direction::Reply || side == Side::Wire || scratch.flow.is_caught();
    let is_over = is_judged
        && if scratch.packet.protocol == Protocol::Udp {
            direction == Direction::Request && !service::still_serves(scratch)
        } else {
            scratch
                .flow
                .is_superseded_by(direction, &scratch.sighting.segment)
        };
    if is_over {
        table::remove(&scratch.flow);
        return false;
    }
    table::observe(scratch)
}

/// Whether the packet could be a flow's first. A reply to a flow that the node or a pod opened
/// cannot, whatever port it is addressed to.
#[inline(always)]
fn may_open<A: Family>(scratch: &Scratch<A>) -> bool {
    match scratch.packet.protocol {
        Protocol::Tcp | Protocol::Sctp => scratch.sighting.segment.is_opening(),
        Protocol::Udp => scratch.bystander.role != Role::Answerer,
    }
}

/// Whether a packet without a flow needs one: it is for a frontend, or else the stack could not
/// tell it from a Service's flow.
#[inline(never)]
fn is_newcomer_at_ingress<A: Family>(scratch: &mut Scratch<A>) -> bool {
    bystander::recognize(scratch);
    let is_unknown = scratch.bystander.role == Role::Unknown;
    if may_open(scratch) {
        let is_for_frontend = service::find_frontend(scratch);
        if is_for_frontend || is_unknown {
            let is_held = table::is_held(scratch, Side::Stack, scratch.packet.tuple, true);
            if is_held && scratch.other.is_caught() {
                // It is that flow's own packet, and egress will find it.
                return false;
            }
            if is_for_frontend || is_held {
                return true;
            }
        }
    }
    if is_unknown {
        bystander::record(scratch, false);
    }
    false
}

/// The same at egress, where the clash to fear is with a reply that a flow waits for.
/// [`Outcome::Opened`] asks for a flow.
#[inline(never)]
fn judge_at_egress<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> Outcome {
    bystander::recognize(scratch);
    let is_unchecked = !scratch.bystander.cleared && scratch.bystander.role != Role::Answerer;
    if may_open(scratch) {
        if service::find_frontend(scratch) {
            return Outcome::Opened;
        }
        if is_unchecked
            && table::is_held(scratch, Side::Wire, scratch.packet.tuple.reversed(), true)
        {
            let is_its_second_crossing = scratch.other.delivery == Delivery::Reentered;
            return if is_its_second_crossing {
                Outcome::Bystander
            } else {
                Outcome::Opened
            };
        }
    } else if is_unchecked && skb.device() != LOOPBACK && service::find_frontend(scratch) {
        // On `lo`, the node's own stack answers with the reset.
        return Outcome::Refused(Refusal::UnknownFlow);
    }
    if is_unchecked {
        bystander::record(scratch, true);
    }
    Outcome::Bystander
}

/// This packet crossed the stack and kept its tuple, so policy allows the flow and nothing else
/// translates it. Later ones can skip the stack if the routing table alone leads to this device.
#[inline(never)]
fn qualify_for_short_cut<A: Family>(skb: Skb, scratch: &mut Scratch<A>) {
    let (packet, flow) = (&scratch.packet, &scratch.flow);
    if flow.is_caught() || flow.service == ServiceId::NONE || skb.arrival_device() == 0 {
        return;
    }
    let arrival = maps::routed_as(skb.arrival_device());
    let reach = scratch.route.look_up(
        skb,
        arrival,
        packet.protocol,
        &packet.tuple,
        Route::ANY_LENGTH,
    );
    if reach.has_device() && scratch.route.device() == maps::routed_as(skb.device()) {
        scratch.sighting.exit_device = skb.device();
    }
}
