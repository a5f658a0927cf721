//! The decision at each hook, from the flow table, the frontends and the bystanders.

use proxy_common::{Delivery, Direction, FrontendKind, Protocol, Refusal, Role, ServiceId, Side};

use super::{Origin, Outcome, Seen, bystander, open::open, service, table, way};
use crate::{
    kernel::{
        Frame, LOOPBACK, Route, Skb, accelerated,
        maps::{self, Table},
    },
    packet::{Family, Kind, count_fragment, hold, parse},
    scratch::Scratch,
};

/// For a packet as it comes off the wire.
#[inline(always)]
pub fn arriving<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    ip_offset: u16,
    origin: Origin,
) -> Outcome {
    let outcome = read_arriving(frame, scratch, ip_offset, origin);
    if outcome == Outcome::Opened {
        open(frame, scratch)
    } else {
        outcome
    }
}

/// [`Outcome::Opened`] asks for a flow, which is opened from a smaller stack frame.
#[inline(never)]
fn read_arriving<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    ip_offset: u16,
    origin: Origin,
) -> Outcome {
    scratch.origin = origin;
    if parse(frame, scratch, ip_offset, Side::Wire).is_none()
        || scratch.packet.kind == Kind::IcmpRedirect
    {
        return Outcome::Unreadable;
    }
    if origin == Origin::Xdp && !scratch.packet.is_plain() {
        return Outcome::Bystander;
    }
    if scratch.packet.kind == Kind::LaterFragment {
        count_fragment(scratch, Side::Wire);
    }
    if is_known_on_wire(frame, scratch) {
        return Outcome::Known;
    }
    // Whatever arrives on `lo` has just passed its egress, which opens the flows.
    if !scratch.packet.has_ports() || frame.device() == LOOPBACK {
        return Outcome::Bystander;
    }
    if origin == Origin::Xdp {
        // tc sees what XDP passes on, and does the bookkeeping for bystanders.
        let mid_stream =
            scratch.packet.protocol != Protocol::Udp && !scratch.sighting.segment.is_opening();
        if mid_stream || !service::find_frontend(scratch) {
            return Outcome::Bystander;
        }
    }
    if is_newcomer_at_ingress(scratch) {
        Outcome::Opened
    } else {
        Outcome::Bystander
    }
}

/// Whether a packet off the wire is a reply that ingress must change.
#[inline(never)]
pub fn is_reply_to_restore<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    ip_offset: u16,
) -> bool {
    scratch.origin = Origin::Ingress;
    parse(frame, scratch, ip_offset, Side::Wire).is_some()
        && scratch.packet.kind != Kind::IcmpRedirect
        && scratch.packet.has_tuple()
        && table::find(scratch, Side::Wire)
        && scratch.sighting.direction == Direction::Reply
        && scratch.flow.delivery != Delivery::Reentered
        && scratch.flow.stack_tuple() != scratch.flow.backend_tuple()
        && continues(frame, scratch, Side::Wire)
}

#[inline(always)]
fn is_known_on_wire<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> bool {
    scratch.packet.has_tuple()
        && table::find(scratch, Side::Wire)
        && continues(frame, scratch, Side::Wire)
}

/// For a packet as the stack hands it to a device.
#[inline(always)]
pub fn leaving<A: Family>(skb: Skb, scratch: &mut Scratch<A>, ip_offset: u16) -> Outcome {
    match read_leaving(skb, scratch, ip_offset) {
        Outcome::Opened | Outcome::Refused(_) if is_from_subinterface(skb, scratch) => {
            Outcome::Bystander
        }
        Outcome::Opened => match open(skb, scratch) {
            Outcome::Refused(Refusal::NoEndpoints) if is_left_to_the_network(skb, scratch) => {
                bystander::record(scratch, true);
                Outcome::Bystander
            }
            outcome => outcome,
        },
        outcome => outcome,
    }
}

#[inline(never)]
fn read_leaving<A: Family>(skb: Skb, scratch: &mut Scratch<A>, ip_offset: u16) -> Outcome {
    scratch.origin = if skb.arrival_device() == 0 {
        Origin::Node
    } else {
        Origin::Forwarded
    };
    if parse(skb, scratch, ip_offset, Side::Stack).is_none() {
        return Outcome::Unreadable;
    }
    if scratch.packet.kind == Kind::EarlyFragment {
        hold(skb, scratch, Side::Stack);
    } else if scratch.packet.kind == Kind::LaterFragment {
        count_fragment(scratch, Side::Stack);
    }
    if scratch.packet.has_tuple() && table::find(scratch, Side::Stack) {
        if accelerated() && scratch.flow.half(scratch.sighting.direction).exit_device == 0 {
            qualify_for_short_cut(skb, scratch);
        }
        if continues(skb, scratch, Side::Stack) {
            return Outcome::Known;
        }
    }
    scratch.bystander = Seen::NEVER;
    if scratch.packet.has_ports() {
        bystander::recognize(scratch);
    }
    if scratch.bystander.cleared || scratch.bystander.role == Role::Answerer {
        // A UDP flow can be older than its Service.
        return if may_open(scratch) && service::find_frontend(scratch) {
            Outcome::Opened
        } else {
            Outcome::Bystander
        };
    }
    judge_at_egress(skb, scratch)
}

/// For a frontend without endpoints.
#[inline(always)]
fn is_left_to_the_network<A: Family>(skb: Skb, scratch: &Scratch<A>) -> bool {
    scratch.origin == Origin::Node
        && scratch.frontend.kind != FrontendKind::ClusterIp
        && skb.device() != LOOPBACK
        && maps::settings::<A>().is_some_and(|settings| settings.like_iptables)
}

/// A pod with a macvlan or an ipvlan sends through our device, but not through our stack. Under
/// kube-proxy it gets no Services from this node either.
#[inline(always)]
fn is_from_subinterface<A: Family>(skb: Skb, scratch: &Scratch<A>) -> bool {
    scratch.origin == Origin::Node
        && skb.device() != LOOPBACK
        && !maps::is_own_device::<A>(skb.device())
        && !A::addresses().contains(&scratch.packet.network.source)
}

/// Whether the packet is part of the flow found for it. If not, that flow is removed.
#[inline(always)]
fn continues<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>, side: Side) -> bool {
    if !scratch.packet.has_ports() {
        return true;
    }
    let direction = scratch.sighting.direction;
    // A request is judged once, at the first hook that it meets.
    let is_judged = direction == Direction::Reply || side == Side::Wire || scratch.flow.is_caught();
    let is_over = is_judged
        && if scratch.packet.protocol == Protocol::Udp {
            direction == Direction::Request && !may_udp_stay(frame, scratch)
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

/// A UDP flow lasts as long as its client keeps sending, so it must end when it goes wrong.
#[inline(always)]
fn may_udp_stay<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> bool {
    (scratch.flow.last_seen == scratch.sighting.now || is_still_sound(frame, scratch))
        && service::still_serves(scratch)
}

/// What seldom changes, and is checked once a second.
#[inline(never)]
fn is_still_sound<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> bool {
    service::find_frontend(scratch);
    scratch.frontend.service == scratch.flow.service
        && !scratch.flow.is_expired(scratch.sighting.now)
        && (!scratch.flow.masqueraded || way::has_right_source(frame, scratch))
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
#[inline(always)]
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

/// The same at egress, where the clash to fear is with a reply that a flow waits for, and which is
/// the last chance to stop a packet for a ClusterIP. [`Outcome::Opened`] asks for a flow.
#[inline(never)]
fn judge_at_egress<A: Family>(skb: Skb, scratch: &mut Scratch<A>) -> Outcome {
    let has_ports = scratch.packet.has_ports();
    let may_open = has_ports && may_open(scratch);
    // On `lo`, ingress comes next, and the node's own stack answers stray packets.
    let is_looped = skb.device() == LOOPBACK;
    if is_known_on_wire(skb, scratch) {
        return if is_looped {
            Outcome::Bystander
        } else {
            Outcome::Untranslated
        };
    }
    if has_ports && service::find_frontend(scratch) {
        if may_open {
            return Outcome::Opened;
        }
        if !is_looped {
            return Outcome::Refused(Refusal::UnknownFlow);
        }
    }
    if let Err(reason) = service::check_unclaimed(scratch) {
        return Outcome::Refused(reason);
    }
    // A flow's own packet on its second crossing is neither a newcomer nor a bystander.
    let came_back = maps::is_own_device::<A>(skb.arrival_device());
    if has_ports && (may_open || came_back) && is_reply_awaited(scratch) {
        let is_its_own = came_back || scratch.other.delivery == Delivery::Reentered;
        return if is_its_own {
            Outcome::Bystander
        } else {
            Outcome::Opened
        };
    }
    if has_ports {
        bystander::record(scratch, true);
    }
    Outcome::Bystander
}

/// Whether another flow, then in `scratch.other`, would take this packet's reply for its own.
#[inline(never)]
fn is_reply_awaited<A: Family>(scratch: &mut Scratch<A>) -> bool {
    table::is_held(scratch, Side::Wire, scratch.packet.tuple.reversed(), true)
}

/// This packet crossed the stack and kept its tuple, so policy allows the flow and nothing else
/// translates it. Later ones can skip the stack if the routing table alone leads to this device.
#[inline(never)]
fn qualify_for_short_cut<A: Family>(skb: Skb, scratch: &mut Scratch<A>) {
    let (packet, flow) = (&scratch.packet, &scratch.flow);
    if flow.is_caught() || flow.service == ServiceId::NONE || skb.arrival_device() == 0 {
        return;
    }
    // Such a reply may yet be sent to another device.
    if scratch.sighting.direction == Direction::Reply && skb.device() != flow.first_device {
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
