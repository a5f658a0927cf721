//! Making a flow: its backend, the way there, and the source address that the backend sees.

use aya_log_ebpf::debug;
use proxy_common::{
    Client, Delivery, Direction, Facing, Flow, FlowEvent, Half, Refusal, ServiceId, Side, Tuple,
};

use super::{
    Origin, Outcome,
    claim::{self, Claimed},
    select, table,
};
use crate::{
    kernel::{
        Frame, LOOPBACK, Route,
        maps::{self, Table},
        random,
    },
    packet::Family,
    scratch::Scratch,
};

/// Opens a flow to `scratch.frontend` or, if that names no Service, one that only moves the
/// packet's source port out of another flow's way.
#[inline(never)]
pub(super) fn open<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Outcome {
    let at_egress = matches!(scratch.origin, Origin::Node | Origin::Forwarded);
    begin(scratch, frame.device(), at_egress);
    if scratch.frontend.service != ServiceId::NONE
        && let Err(reason) =
            select::choose_backend(frame, scratch).and_then(|()| choose_way(frame, scratch))
    {
        return Outcome::Refused(reason);
    }
    match claim::claim(scratch) {
        Claimed::Done => {
            table::offer_for_eviction(&scratch.flow);
            maps::count_flow(FlowEvent::Opened);
            log(&scratch.flow);
            Outcome::Opened
        }
        // Another CPU was first with a packet of the same flow, and its choice stands.
        Claimed::Lost if table::find(scratch, if at_egress { Side::Stack } else { Side::Wire }) => {
            Outcome::Known
        }
        Claimed::Lost => Outcome::Refused(Refusal::Contended),
        Claimed::NoPort => Outcome::Refused(Refusal::NoSourcePort),
        Claimed::NoRoom => Outcome::Refused(Refusal::FlowTableFull),
    }
}

/// Starts with a flow that changes nothing.
#[inline(never)]
fn begin<A: Family>(scratch: &mut Scratch<A>, device: u32, at_egress: bool) {
    let (flow, tuple) = (&mut scratch.flow, &scratch.packet.tuple);
    flow.id = random();
    flow.service = ServiceId::NONE;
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
    flow.first_device = device;
    flow.last_seen = scratch.sighting.now;
    flow.requests = Half {
        initial_sequence: scratch.sighting.segment.sequence,
        ..Half::SILENT
    };
    flow.replies = Half::SILENT;
    scratch.sighting.direction = Direction::Request;
    scratch.claim.is_masqueraded = false;
}

/// Whether the backend's reply would miss this node, or its own socket, if it saw the client.
#[inline(always)]
fn needs_masquerade<A: Family>(scratch: &Scratch<A>) -> bool {
    scratch.treatment.masquerade
        || scratch.flow.client.address == scratch.flow.backend.address
        // The node chose its source address for the way to the frontend, not to the backend.
        || (scratch.client == Client::Node && !scratch.backend_is_local)
}

/// Sets the flow's delivery and its source address.
#[inline(never)]
fn choose_way<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Result<(), Refusal> {
    let origin = scratch.origin;
    if A::addresses().contains(&scratch.flow.backend.address) {
        match origin {
            Origin::Node => loop_back(scratch),
            Origin::Forwarded => reenter(scratch),
            Origin::Ingress | Origin::Xdp => {}
        }
        return Ok(());
    }

    let masquerade = needs_masquerade(scratch);
    let arrival = match origin {
        Origin::Node => LOOPBACK,
        _ => maps::routed_as(frame.arrival_device()),
    };
    if origin == Origin::Ingress && !masquerade && arrival == frame.device() {
        return Ok(());
    }

    let flow = &mut scratch.flow;
    scratch.target = Tuple {
        source: flow.client,
        destination: flow.backend,
    };
    let is_routed = scratch
        .route
        .look_up(
            frame,
            arrival,
            flow.protocol,
            &scratch.target,
            Route::ANY_LENGTH,
        )
        .has_device();
    // Without a route, the stack will tell the client so; any source address does until then.
    let exit = if is_routed {
        scratch.route.device()
    } else {
        arrival
    };
    let Some(device) = maps::devices.entry(&exit) else {
        return Err(Refusal::NoRoute);
    };
    let leaves_node = is_routed && device.facing == Facing::Network && !scratch.backend_is_local;
    match origin {
        Origin::Node | Origin::Forwarded if !is_routed => return Err(Refusal::NoRoute),
        Origin::Forwarded if !leaves_node => {
            reenter(scratch);
            return Ok(());
        }
        Origin::Node | Origin::Forwarded => flow.delivery = Delivery::Redirected,
        Origin::Xdp if leaves_node => {
            flow.requests.exit_device = exit;
            flow.replies.exit_device = frame.device();
        }
        Origin::Ingress if !masquerade && !leaves_node && is_routed && exit == arrival => {
            if scratch.route.is_on_link(flow.backend.address) {
                flow.delivery = Delivery::Bridged;
            }
        }
        Origin::Ingress | Origin::Xdp => {}
    }
    if masquerade {
        scratch.claim.is_masqueraded = true;
        flow.source.address = A::masquerade_source(device);
        if flow.source.address == A::UNSPECIFIED {
            return Err(Refusal::NoSourceAddress);
        }
    }
    Ok(())
}

#[inline(always)]
fn loop_back<A: Family>(scratch: &mut Scratch<A>) {
    scratch.flow.delivery = Delivery::Looped;
    // A backend may trust localhost more than a Service's clients.
    if scratch.flow.client.address.is_localhost() {
        scratch.flow.source.address = scratch.flow.backend.address;
        scratch.claim.is_masqueraded = true;
    }
}

/// The packet will come in again where it was about to leave. Of all sources, only the frontend
/// passes the reverse-path filter there.
#[inline(always)]
fn reenter<A: Family>(scratch: &mut Scratch<A>) {
    scratch.flow.delivery = Delivery::Reentered;
    scratch.flow.source.address = scratch.flow.frontend.address;
    scratch.claim.is_masqueraded = true;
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
