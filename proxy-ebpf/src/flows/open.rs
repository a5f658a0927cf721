//! Making a flow.

use aya_log_ebpf::{
    debug,
    macro_support::{Level, level_enabled},
};
use proxy_common::{
    Delivery, Direction, Facing, Flow, FlowEvent, Half, Happening, Mac, Marking, Protocol, Refusal,
    ServiceId, Side, Tally, blocks::Stage, traffic::NO_METER,
};

use super::{
    Origin, Outcome,
    blocks::{self, Sender},
    claim::{self, Claimed},
    eviction, select, table, tally, way,
};
use crate::{
    kernel::{
        Frame, LOOPBACK, Route, counters,
        maps::{self, Table},
        random,
        socket::Sock,
        verified_once,
    },
    observe,
    packet::Family,
    scratch::Scratch,
};

/// What kind of flow a packet asks for.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Opening {
    /// To the frontend that it is addressed to. Without one, the flow only moves the packet's source
    /// port out of another flow's way.
    Plain,
    /// To the backend that its socket was given.
    Socket,
    /// The same, under least-connections.
    CountedSocket,
    /// To a new backend, since its socket is addressed to one that serves no more.
    Steered,
    /// To the frontend that its socket has dialled, which turns out to reach that backend directly too.
    Undone,
    /// To the address that its socket has an [alias](proxy_common::socket::PeerKind::Alias) for.
    Alias,
}

/// Opens the flow that `scratch.opening` names, to the selection's frontend.
#[inline(never)]
pub(super) fn open<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Outcome {
    let at_egress = matches!(scratch.origin, Origin::Node | Origin::Forwarded);
    let device = if at_egress {
        frame.device()
    } else {
        frame.arrival_device()
    };
    begin(scratch, device, at_egress);
    if scratch.origin == Origin::Ingress && scratch.is_judged {
        scratch.flow.requests.extra.mark = frame.mark();
    }
    maps::forget(scratch);
    let chosen = match scratch.opening {
        Opening::Socket | Opening::CountedSocket => adopt_sockets_choice(scratch),
        Opening::Plain if scratch.selection.frontend.service == ServiceId::NONE => Ok(()),
        _ => choose(frame, scratch),
    };
    if let Err(reason) = chosen {
        return Outcome::Refused(reason);
    }
    maps::forget(scratch);
    enter(scratch, 1);
    let claimed = scratch.claim.result;
    match claimed {
        Claimed::Done => Outcome::Opened,
        // Another CPU was first with a packet of the same flow, and its choice stands.
        Claimed::Lost if join(scratch, at_egress) => Outcome::Known,
        claimed => Outcome::Refused(refusal(claimed)),
    }
}

#[inline(always)]
fn refusal(claimed: Claimed) -> Refusal {
    match claimed {
        Claimed::Done | Claimed::Lost => Refusal::Contended,
        Claimed::NoPort => Refusal::NoSourcePort,
        Claimed::NoMemory => Refusal::NoMemory,
        Claimed::NoRoom => Refusal::FlowTableFull,
    }
}

#[inline(always)]
fn choose<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Result<(), Refusal> {
    choose_backend(scratch, frame.arrival_device());
    scratch.selection.choice.result?;
    way::choose(frame, scratch)?;
    maps::forget(scratch);
    if scratch.opening != Opening::Plain {
        // The socket's address may have lost its route, and only `lo` checks no reply's source.
        scratch.flow.first_device = LOOPBACK;
    }
    // The rules have seen an alias's frontend too, and not the address that was dialled.
    let is_hidden = scratch.flow.service != ServiceId::NONE || scratch.opening == Opening::Alias;
    if blocks::are_any::<A>() && is_hidden {
        note_hook(frame, scratch);
        if is_blocked(scratch, 0) {
            return Err(Refusal::EnforcedRule);
        }
    }
    Ok(())
}

verified_once! {
    /// Leaves the outcome in the selection.
    fn choose_backend as shunt_choose_v4, shunt_choose_v6 = |scratch, arrival| {
        let (selection, flow) = (&mut scratch.selection, &mut scratch.flow);
        if scratch.opening == Opening::Alias {
            (flow.backend, selection.backend) = (selection.dialled, selection.dialled);
            (selection.client, selection.dialled) = (flow.client, flow.frontend);
            selection.frontend_key.protocol = flow.protocol;
            (selection.treatment.masquerade, selection.choice.is_local) = (false, true);
            selection.choice.result = Ok(());
            return true;
        }
        if scratch.opening == Opening::Undone {
            flow.frontend = selection.dialled;
        }
        (selection.client, selection.now) = (flow.client, scratch.sighting.now);
        selection.choice.result = select::choose(selection, arrival);
        maps::forget(selection);
        (flow.service, flow.backend) = (selection.frontend.service, selection.backend);
        flow.has_affinity = selection.has_affinity();
        if selection.is_least_connections() {
            flow.tally = Tally::Uncounted;
        }
        true
    }
}

#[inline(never)]
fn note_hook<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) {
    let is_routed = way::route_to_backend(frame, scratch, Route::ANY_LENGTH).has_device();
    let exit = if is_routed { scratch.route.device() } else { 0 };
    let (stage, sender) = match scratch.origin {
        Origin::Ingress | Origin::Xdp => (Stage::Ingress, Sender::default()),
        Origin::Node => {
            let (uid, mark) = (
                frame.owner(),
                frame.socket().map_or(0, Sock::mark_of_sender),
            );
            (Stage::OwnEgress, Sender { uid, mark })
        }
        Origin::Forwarded => (Stage::ForwardedEgress, Sender::default()),
    };
    let devices = [maps::routed_as(frame.arrival_device()), exit];
    blocks::set_hook(&mut scratch.selection, stage, devices, sender);
}

verified_once! {
    fn is_blocked as shunt_blocked_v4, shunt_blocked_v6 = |scratch, _| blocks::is_blocked(&mut scratch.selection)
}

#[inline(never)]
fn adopt_sockets_choice<A: Family>(scratch: &mut Scratch<A>) -> Result<(), Refusal> {
    let (selection, flow) = (&scratch.selection, &mut scratch.flow);
    (flow.service, flow.frontend) = (selection.frontend.service, selection.dialled);
    flow.delivery = Delivery::Socket;
    if scratch.opening == Opening::CountedSocket {
        flow.tally = Tally::Uncounted;
    }
    if selection.treatment.masquerade && flow.first_device != LOOPBACK {
        let device = (maps::devices.entry(&flow.first_device)).ok_or(Refusal::NoRoute)?;
        way::masquerade(scratch, device)?;
        // Such a flow outlasts its socket unseen, on a port that the next state may give out.
        scratch.claim.wants_random_port |= scratch.flow.protocol == Protocol::Udp;
    } else if !selection.is_bound {
        take_default_source(flow);
    }
    Ok(())
}

/// The kernel has chosen the source toward a local pod, where under kube-proxy it chooses it toward
/// the frontend.
#[inline(never)]
fn take_default_source<A: Family>(flow: &mut Flow<A>) {
    if let Some(device) = maps::devices.entry(&flow.first_device)
        && let Some(settings) = maps::settings::<A>()
        && device.facing == Facing::Pod
        && flow.client.address == A::masquerade_source(device)
        && settings.default_source != A::UNSPECIFIED
    {
        flow.source.address = settings.default_source;
    }
}

/// For a masqueraded request at egress. Ingress could only guess the device, since marks and
/// multipath routes have their say later. If that device has another address, the flow takes it.
#[inline(always)]
pub fn follow_exit<A: Family>(scratch: &mut Scratch<A>, device: u32) -> Result<(), Refusal> {
    if follow_once(scratch, device) {
        return Ok(());
    }
    enter(scratch, 0);
    match scratch.claim.result {
        Claimed::Done => Ok(()),
        claimed => Err(refusal(claimed)),
    }
}

verified_once! {
    /// Fails if it has taken the flow out of the table, to be entered anew.
    fn follow_once as shunt_follow_v4, shunt_follow_v6 = |scratch, device| keeps_source(scratch, device)
}

#[inline(always)]
fn keeps_source<A: Family>(scratch: &mut Scratch<A>, device: u32) -> bool {
    let Some(device) = maps::devices.entry(&device) else {
        return true;
    };
    let source = A::masquerade_source(device);
    if source == scratch.flow.source.address || source == A::UNSPECIFIED {
        return true;
    }
    table::remove(&scratch.flow);
    let flow = &mut scratch.flow;
    flow.id = random();
    flow.source.address = A::masquerade_source(device);
    (flow.requests.exit_device, flow.replies.exit_device) = (0, 0);
    if flow.tally != Tally::Exempt {
        flow.tally = Tally::Uncounted;
    }
    scratch.claim.wants_random_port = true;
    false
}

verified_once! {
    /// Puts the flow in the table, if it can.
    fn enter as shunt_enter_v4, shunt_enter_v6 = |scratch, is_new| {
        observe::assign_meter(&mut scratch.flow);
        maps::forget(scratch);
        if claim::claim(scratch) == Claimed::Done {
            eviction::offer(scratch);
            tally::update(&scratch.flow);
            if is_new != 0 {
                counters::count_flow(FlowEvent::Opened);
                observe::count_connection(&scratch.flow);
                observe::trace(scratch, Happening::Opened);
                if level_enabled(Level::Debug) {
                    log(&scratch.flow);
                }
            }
        }
        true
    }
}

#[inline(never)]
fn join<A: Family>(scratch: &mut Scratch<A>, at_egress: bool) -> bool {
    table::find(scratch, if at_egress { Side::Stack } else { Side::Wire })
}

/// Starts with a flow that changes nothing.
#[inline(never)]
fn begin<A: Family>(scratch: &mut Scratch<A>, device: u32, at_egress: bool) {
    let (flow, tuple) = (&mut scratch.flow, &scratch.packet.tuple);
    flow.id = random();
    (flow.service, flow.tally, flow.meter) = (ServiceId::NONE, Tally::Exempt, NO_METER);
    flow.client = tuple.source;
    flow.frontend = tuple.destination;
    flow.backend = tuple.destination;
    flow.source = tuple.source;
    flow.stack_port = tuple.source.port;
    flow.protocol = scratch.packet.protocol;
    flow.delivery = if at_egress {
        Delivery::InPlace
    } else {
        Delivery::Routed
    };
    flow.masqueraded = false;
    flow.has_affinity = false;
    flow.first_device = device;
    flow.first_seen = scratch.sighting.now;
    flow.last_seen = scratch.sighting.now;
    flow.requests = Half {
        initial_sequence: scratch.sighting.segment.sequence,
        ..Half::silent(Marking::NONE)
    };
    flow.replies = Half::silent(Mac::NONE);
    scratch.sighting.direction = Direction::Request;
    scratch.claim.wants_random_port = false;
}

#[inline(never)]
fn log<A: Family>(flow: &Flow<A>) {
    debug!(
        (),
        "new flow from {:i} port {} to {:i} port {}, backend {:i} port {}",
        flow.client.address.to_ip(),
        flow.client.port,
        flow.frontend.address.to_ip(),
        flow.frontend.port,
        flow.backend.address.to_ip(),
        flow.backend.port
    );
}
