//! Finding source ports under which a new flow shares no tuple with any other, and inserting it.

use core::ops::ControlFlow::{self, Break, Continue};

use proxy_common::{FlowEvent, FrontendKey, Key, PortPool, ServiceId, Side};

use super::{
    bystander, eviction,
    table::{self, Displace},
};
use crate::{
    kernel::{
        counters,
        maps::{self, Insert, Table},
        random, repeat,
    },
    packet::Family,
    scratch::Scratch,
};

/// A closed flow's backend may still be in TIME-WAIT, so its port is taken only after this many tries.
const PATIENCE: u32 = 8;
/// After this many, a flood may hold every port, and a flow that is still opening gives up its own.
const DESPAIR: u32 = 24;

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Claimed {
    Done,
    /// To another CPU that opened the same flow.
    Lost,
    NoPort,
    NoRoom,
    NoMemory,
}

/// The state of the search.
#[repr(C)]
pub struct Claim {
    seed: u32,
    /// Set for a flow that is masqueraded. Any other keeps the client's port if it can.
    pub(super) wants_random_port: bool,
    pub(super) is_queue_empty: bool,
    stack_clashed: bool,
    wire_clashed: bool,
    pub(super) result: Claimed,
}

impl Claim {
    #[inline(always)]
    fn has_random_port(&self) -> bool {
        self.wants_random_port || self.stack_clashed || self.wire_clashed
    }
}

#[inline(always)]
pub(super) fn claim<A: Family>(scratch: &mut Scratch<A>) -> Claimed {
    let (claim, flow) = (&mut scratch.claim, &scratch.flow);
    let is_clash = flow.service == ServiceId::NONE;
    claim.seed = random();
    claim.stack_clashed = is_clash && !flow.began_at_egress();
    claim.wire_clashed = is_clash && flow.began_at_egress();
    claim.result = Claimed::NoPort;
    repeat(PortPool::ATTEMPTS, |attempt| {
        if choose_ports(scratch, attempt) {
            insert(scratch, attempt == 0)
        } else {
            Continue(())
        }
    });
    let claim = &scratch.claim;
    if claim.result == Claimed::Done
        && (claim.stack_clashed || (claim.wire_clashed && !claim.wants_random_port))
    {
        counters::count_flow(FlowEvent::Shifted);
    }
    claim.result
}

/// Sets the flow's ports for this attempt, and says whether they look free.
#[inline(never)]
fn choose_ports<A: Family>(scratch: &mut Scratch<A>, attempt: u32) -> bool {
    let (claim, flow) = (&scratch.claim, &mut scratch.flow);
    if claim.has_random_port() {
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
    // Most flows clash with nothing. The inserts will tell, so only the bystanders are asked.
    if attempt == 0 {
        return !has_a_bystanders_tuple(scratch);
    }
    // At egress the stack tuple is the packet's own, and was just found free.
    if !flow.began_at_egress() && is_taken(scratch, Side::Stack, attempt) {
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
fn has_a_bystanders_tuple<A: Family>(scratch: &mut Scratch<A>) -> bool {
    scratch.target = scratch.flow.backend_tuple();
    if bystander::uses_target(scratch) {
        return true;
    }
    let flow = &scratch.flow;
    if flow.began_at_egress() || flow.stack_tuple() == scratch.target {
        return false;
    }
    scratch.target = flow.stack_tuple();
    bystander::uses_target(scratch)
}

#[inline(always)]
fn is_taken<A: Family>(scratch: &mut Scratch<A>, side: Side, attempt: u32) -> bool {
    aim(scratch, side);
    let displace = match attempt {
        ..PATIENCE => Displace::Expired,
        // Only a port of our own choosing: the client's may be held by a racing twin of this flow.
        DESPAIR.. if side == Side::Wire && scratch.claim.has_random_port() => Displace::Evictable,
        _ => Displace::Closed,
    };
    bystander::uses_target(scratch) || table::is_target_held(scratch, side, displace)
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
fn insert<A: Family>(scratch: &mut Scratch<A>, is_first: bool) -> ControlFlow<()> {
    let mut key = Key::Reply;
    let mut inserted = table::insert(scratch, key);
    if inserted == Insert::Done {
        key = Key::Stack;
        inserted = table::insert(scratch, key);
    }
    if inserted == Insert::Done {
        key = Key::Request;
        inserted = table::insert(scratch, key);
    }
    if inserted == Insert::Done {
        scratch.claim.result = Claimed::Done;
        return Break(());
    }

    table::remove_own(scratch);
    let flow = &scratch.flow;
    match key {
        _ if inserted == Insert::Full => {
            scratch.claim.result = Claimed::NoRoom;
            if !eviction::make_room(scratch) {
                return Break(());
            }
        }
        _ if inserted == Insert::Failed => scratch.claim.result = Claimed::NoMemory,
        // The holder may be one that gives way.
        Key::Reply if is_first => {}
        Key::Stack if is_first && !flow.began_at_egress() => {}
        Key::Reply => scratch.claim.wire_clashed = true,
        Key::Stack if !flow.began_at_egress() => scratch.claim.stack_clashed = true,
        Key::Stack | Key::Request => {
            scratch.claim.result = Claimed::Lost;
            return Break(());
        }
    }
    Continue(())
}
