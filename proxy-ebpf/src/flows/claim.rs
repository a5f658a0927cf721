//! Finding source ports under which a new flow shares no tuple with any other, and inserting it.

use core::ops::ControlFlow::{self, Break, Continue};

use proxy_common::{FlowEvent, FrontendKey, PortPool, ServiceId, Side};

use super::{
    bystander,
    table::{self, Key},
};
use crate::{
    kernel::{
        maps::{self, Insert, Table},
        random, repeat,
    },
    packet::Family,
    scratch::Scratch,
};

/// A closed flow's backend may still be in TIME-WAIT, so its port is taken only after this many tries.
const PATIENCE: u32 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Claimed {
    Done,
    /// To another CPU that opened the same flow.
    Lost,
    NoPort,
    NoRoom,
}

/// The state of the search.
#[repr(C)]
pub struct Claim {
    seed: u32,
    /// Set for a flow that is masqueraded. Any other keeps the client's port if it can.
    pub(super) wants_random_port: bool,
    stack_clashed: bool,
    wire_clashed: bool,
    result: Claimed,
}

#[inline(always)]
pub(super) fn claim<A: Family>(scratch: &mut Scratch<A>) -> Claimed {
    let (claim, flow) = (&mut scratch.claim, &scratch.flow);
    let is_clash = flow.service == ServiceId::NONE;
    claim.seed = random();
    claim.stack_clashed = is_clash && !flow.is_caught();
    claim.wire_clashed = is_clash && flow.is_caught();
    claim.result = Claimed::NoPort;
    repeat(PortPool::ATTEMPTS, |attempt| {
        if choose_ports(scratch, attempt) {
            insert(scratch)
        } else {
            Continue(())
        }
    });
    let claim = &scratch.claim;
    if claim.result == Claimed::Done
        && (claim.stack_clashed || (claim.wire_clashed && !claim.wants_random_port))
    {
        maps::count_flow(FlowEvent::Shifted);
    }
    claim.result
}

/// Sets the flow's ports for this attempt, and says whether they look free.
#[inline(never)]
fn choose_ports<A: Family>(scratch: &mut Scratch<A>, attempt: u32) -> bool {
    let (claim, flow) = (&scratch.claim, &mut scratch.flow);
    if claim.wants_random_port || claim.stack_clashed || claim.wire_clashed {
        let Some(settings) = maps::settings::<A>() else {
            return false;
        };
        let port = settings.source_ports.candidate(claim.seed, attempt);
        if A::frontends().contains(&FrontendKey::node_port(port, flow.protocol)) {
            return false;
        }
        flow.source.port = port;
        if claim.stack_clashed {
            flow.stack_port = port;
        }
    }
    // A caught flow's stack tuple is the packet's own, and was just found free.
    if !flow.is_caught() && is_taken(scratch, Side::Stack, attempt) {
        scratch.claim.stack_clashed = true;
        return false;
    }
    if is_taken(scratch, Side::Wire, attempt) {
        scratch.claim.wire_clashed = true;
        return false;
    }
    true
}

#[inline(always)]
fn is_taken<A: Family>(scratch: &mut Scratch<A>, side: Side, attempt: u32) -> bool {
    aim(scratch, side);
    bystander::uses_target(scratch) || table::is_target_held(scratch, side, attempt >= PATIENCE)
}

/// Sets the target to the tuple that the flow needs on `side`.
#[inline(never)]
fn aim<A: Family>(scratch: &mut Scratch<A>, side: Side) {
    scratch.target = match side {
        Side::Stack => scratch.flow.stack_tuple(),
        Side::Wire => scratch.flow.backend_tuple().reversed(),
    };
}

/// The key that the flow's requests are found by goes in last. Of two CPUs with first packets,
/// exactly one gets it, and no packet finds a flow that is not yet whole.
#[inline(never)]
fn insert<A: Family>(scratch: &mut Scratch<A>) -> ControlFlow<()> {
    let flow = &scratch.flow;
    let mut key = Key::Reply;
    let mut inserted = table::insert(flow, key);
    if inserted == Insert::Done {
        key = Key::Stack;
        inserted = table::insert(flow, key);
    }
    if inserted == Insert::Done {
        key = Key::Request;
        inserted = table::insert(flow, key);
    }
    if inserted == Insert::Done {
        scratch.claim.result = Claimed::Done;
        return Break(());
    }

    table::remove(flow);
    match key {
        _ if inserted == Insert::Full => {
            scratch.claim.result = Claimed::NoRoom;
            if !table::make_room(scratch) {
                return Break(());
            }
        }
        Key::Reply => scratch.claim.wire_clashed = true,
        Key::Stack if !flow.is_caught() => scratch.claim.stack_clashed = true,
        Key::Stack | Key::Request => {
            scratch.claim.result = Claimed::Lost;
            return Break(());
        }
    }
    Continue(())
}
