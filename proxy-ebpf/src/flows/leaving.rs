//! What a packet is at egress.

use proxy_common::{Delivery, Direction, Facing, FrontendKind, Refusal, Role, ServiceId, Side};

use super::{
    Opening, Origin, Outcome, Seen, bridging, bystander,
    elsewhere::has_become_frontend,
    known::{continues, is_known_on_wire, may_open},
    lease,
    open::open,
    peers, service,
    table::{self, Displace},
};
use crate::{
    kernel::{
        Frame, LOOPBACK, Route, Skb, accelerated,
        maps::{self, Table},
        socket::Sock,
    },
    packet::{Family, Kind, hold, parse, release_held, track_fragment},
    scratch::Scratch,
};

/// For a packet as the stack hands it to a device.
#[inline(always)]
pub fn leaving<A: Family>(skb: Skb, scratch: &mut Scratch<A>, ip_offset: u16) -> Outcome {
    let outcome = decide(skb, scratch, ip_offset);
    if outcome != Outcome::Unreadable {
        track_fragment(scratch, Side::Stack);
    }
    if outcome == Outcome::Bystander && scratch.packet.kind == Kind::FirstFragment {
        release_held_back(skb, scratch);
    }
    outcome
}

/// A datagram to an external address has turned out to be for a port that no Service has.
#[inline(never)]
fn release_held_back<A: Family>(skb: Skb, scratch: &Scratch<A>) {
    if service::is_for_external_address(scratch) && !is_not_through_the_stack(skb, scratch) {
        release_held(skb, scratch, Side::Stack);
    }
}

#[inline(always)]
fn decide<A: Family>(skb: Skb, scratch: &mut Scratch<A>, ip_offset: u16) -> Outcome {
    match read_leaving(skb, scratch, ip_offset) {
        Outcome::Opened | Outcome::Refused(_) if is_left_alone(skb, scratch) => Outcome::Bystander,
        // A probe whose ticket or mark a rule has overwritten is still known by its hash.
        Outcome::Opened if scratch.origin == Origin::Forwarded && skb.is_pinned() => {
            Outcome::Refused(Refusal::Firewall)
        }
        Outcome::Opened => match open(skb, scratch) {
            Outcome::Refused(Refusal::NoEndpoints) if is_left_to_the_network(skb, scratch) => {
                bystander::record(scratch, true);
                Outcome::Bystander
            }
            Outcome::Opened => {
                bystander::withdraw_clearance(scratch);
                Outcome::Opened
            }
            outcome => outcome,
        },
        outcome => outcome,
    }
}

/// [`Outcome::Opened`] asks for a flow, which is yet to be opened.
#[inline(always)]
fn read_leaving<A: Family>(skb: Skb, scratch: &mut Scratch<A>, ip_offset: u16) -> Outcome {
    scratch.origin = if skb.arrival_device() == 0 {
        Origin::Node
    } else {
        Origin::Forwarded
    };
    scratch.opening = Opening::Plain;
    if parse(skb, scratch, ip_offset, Side::Stack).is_none() {
        return Outcome::Unreadable;
    }
    // It may be a Service's, and must then not take the way to the frontend.
    if scratch.packet.kind == Kind::EarlyFragment
        && hold(skb, scratch, Side::Stack).is_some()
        && service::is_for_external_address(scratch)
    {
        return Outcome::Refused(Refusal::EarlyFragment);
    }
    maps::forget(scratch);
    if scratch.packet.has_tuple() && table::find(scratch, Side::Stack) {
        if accelerated() && scratch.flow.exit_device(scratch.sighting.direction) == 0 {
            qualify_for_short_cut(skb, scratch);
        }
        if continues(skb, scratch, Side::Stack) {
            return Outcome::Known;
        }
    }
    maps::forget(scratch);
    if scratch.origin == Origin::Node && scratch.packet.has_ports() && has_peers::<A>(skb) {
        let outcome = peers::recognize(skb, scratch);
        if outcome != Outcome::Bystander {
            return outcome;
        }
    }
    scratch.bystander = Seen::NEVER;
    if scratch.packet.has_ports() {
        bystander::recognize(scratch);
    }
    maps::forget(scratch);
    if scratch.bystander.cleared || scratch.bystander.role == Role::Answerer {
        return if may_open(scratch) && has_become_frontend(scratch) {
            Outcome::Opened
        } else {
            Outcome::Bystander
        };
    }
    judge_at_egress(skb, scratch)
}

#[inline(always)]
fn has_peers<A: Family>(skb: Skb) -> bool {
    skb.socket().and_then(Sock::peers::<A>).is_some()
}

/// For a packet that would get a flow or be refused.
#[inline(never)]
fn is_left_alone<A: Family>(skb: Skb, scratch: &Scratch<A>) -> bool {
    let is_new_to_a_service = scratch.opening == Opening::Plain
        && scratch.selection.frontend.service != ServiceId::NONE
        && may_open(scratch);
    is_not_through_the_stack(skb, scratch)
        || (is_new_to_a_service && lease::yields_to_kube_proxy(skb.context(), scratch.sighting.now))
}

#[inline(always)]
fn is_not_through_the_stack<A: Family>(skb: Skb, scratch: &Scratch<A>) -> bool {
    is_from_subinterface(skb, scratch) || bridging::has_passed_unseen::<A>(skb)
}

/// For a frontend without endpoints.
#[inline(always)]
fn is_left_to_the_network<A: Family>(skb: Skb, scratch: &Scratch<A>) -> bool {
    scratch.origin == Origin::Node
        && scratch.opening == Opening::Plain
        && scratch.selection.frontend.kind != FrontendKind::ClusterIp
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

/// For a packet of no known flow. The clash to fear here is with a reply that a flow waits for, and
/// this is the last chance to stop a packet for a ClusterIP.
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
    if has_ports && is_reply_awaited(scratch, may_open) {
        // A flow's own packet on its second crossing is neither a newcomer nor a bystander.
        if scratch.other.delivery == Delivery::Reentered
            || maps::is_own_device::<A>(skb.arrival_device())
        {
            return Outcome::Bystander;
        }
        if may_open {
            return Outcome::Opened;
        }
    }
    // What comes back from our own device is a reply, whatever conntrack has made of its tuple.
    if has_ports && !maps::is_own_device::<A>(skb.arrival_device()) {
        bystander::record(scratch, true);
    }
    Outcome::Bystander
}

/// Whether another flow, then in `scratch.other`, would take this packet's reply for its own. A
/// packet that may open a flow takes a closed one's place.
#[inline(always)]
fn is_reply_awaited<A: Family>(scratch: &mut Scratch<A>, may_open: bool) -> bool {
    scratch.target = scratch.packet.tuple.reversed();
    let displace = if may_open {
        Displace::Closed
    } else {
        Displace::Expired
    };
    table::is_target_held(scratch, Side::Wire, displace)
}

/// This packet crossed the stack and kept its tuple, so policy allows the flow and nothing else
/// translates it. Later ones can skip the stack if the routing table alone leads to this device.
#[inline(never)]
fn qualify_for_short_cut<A: Family>(skb: Skb, scratch: &mut Scratch<A>) {
    let (packet, flow) = (&scratch.packet, &scratch.flow);
    if flow.began_at_egress() || flow.service == ServiceId::NONE || skb.arrival_device() == 0 {
        return;
    }
    // Such a reply may yet be sent to another device.
    if scratch.sighting.direction == Direction::Reply && skb.device() != flow.first_device {
        return;
    }
    // A packet that skipped the stack would leave without its mark, which only a pod never sees.
    // Where marks steer routing, a later packet may get one that this has not.
    let own_bits = maps::settings::<A>().map_or(0, |settings| settings.request_mark);
    if (skb.mark() & !own_bits != 0 || lease::do_marks_steer())
        && (maps::devices.entry(&skb.device())).is_none_or(|device| device.facing != Facing::Pod)
    {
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
