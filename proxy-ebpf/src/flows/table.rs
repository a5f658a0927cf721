//! The flow table. A flow enters and leaves it whole, and the kernel never evicts from it.

use proxy_common::{Flow, FlowEvent, FlowKey, Side, Sighting};

use crate::{
    kernel::maps::{self, Insert, Table},
    packet::Family,
    scratch::Scratch,
};

/// A flow that was evictable when it was queued.
#[repr(C)]
pub struct Candidate<A> {
    key: FlowKey<A>,
    id: u32,
}

/// Which of a flow's keys.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Key {
    Request,
    Stack,
    Reply,
}

impl Key {
    #[inline(always)]
    fn of<A: Family>(self, flow: &Flow<A>) -> Option<FlowKey<A>> {
        match self {
            Self::Request => flow.request_key(),
            Self::Stack => Some(flow.stack_key()),
            Self::Reply => Some(flow.reply_key()),
        }
    }
}

/// Copies the packet's flow into the scratch, and notes the packet's direction.
#[inline(always)]
pub fn find<A: Family>(scratch: &mut Scratch<A>, side: Side) -> bool {
    let packet = &scratch.packet;
    if !maps::copy_flow(
        &FlowKey::new(side, packet.protocol, packet.tuple),
        &mut scratch.flow,
    ) {
        return false;
    }
    let Some(direction) = scratch.flow.direction(side, &packet.tuple) else {
        return false;
    };
    scratch.sighting.direction = direction;
    true
}

/// Whether a live flow holds `scratch.target`; `scratch.other` is then that flow. One that has
/// expired is removed, and so is a closed one if `displace_closed`.
#[inline(always)]
pub fn is_target_held<A: Family>(
    scratch: &mut Scratch<A>,
    side: Side,
    displace_closed: bool,
) -> bool {
    if !find_holder(scratch, side) {
        return false;
    }
    let is_over = scratch.other.is_expired(scratch.sighting.now)
        || (displace_closed && scratch.other.is_closed());
    if is_over {
        remove(&scratch.other);
    }
    !is_over
}

#[inline(never)]
fn find_holder<A: Family>(scratch: &mut Scratch<A>, side: Side) -> bool {
    maps::copy_flow(
        &FlowKey::new(side, scratch.packet.protocol, scratch.target),
        &mut scratch.other,
    )
}

#[inline(never)]
pub fn insert<A: Family>(flow: &Flow<A>, key: Key) -> Insert {
    key.of(flow)
        .map_or(Insert::Done, |key| A::flows().insert_new(&key, flow))
}

/// Removes the keys that are still this flow's. Requests lose it first, so that none is sent
/// whose reply could not be restored.
#[inline(never)]
pub fn remove<A: Family>(flow: &Flow<A>) {
    remove_key(flow, Key::Request);
    remove_key(flow, Key::Stack);
    remove_key(flow, Key::Reply);
}

#[inline(never)]
fn remove_key<A: Family>(flow: &Flow<A>, key: Key) {
    if let Some(key) = key.of(flow)
        && A::flows()
            .entry(&key)
            .is_some_and(|entry| entry.id == flow.id)
    {
        _ = A::flows().remove(key);
    }
}

/// Takes note of the packet in its flow. Fails if the flow was being removed.
#[inline(always)]
pub fn observe<A: Family>(scratch: &mut Scratch<A>) -> bool {
    let was_closed = scratch.flow.is_closed();
    !scratch.flow.observe(&scratch.sighting) || publish(scratch, was_closed)
}

#[inline(never)]
fn publish<A: Family>(scratch: &Scratch<A>, was_closed: bool) -> bool {
    let (flow, sighting) = (&scratch.flow, &scratch.sighting);
    if !observe_at(flow, Key::Stack, sighting) {
        remove(flow);
        return false;
    }
    observe_at(flow, Key::Request, sighting);
    observe_at(flow, Key::Reply, sighting);
    if !was_closed && flow.is_closed() {
        offer_for_eviction(flow);
    }
    true
}

#[inline(never)]
fn observe_at<A: Family>(flow: &Flow<A>, key: Key, sighting: &Sighting) -> bool {
    match key.of(flow).and_then(|key| A::flows().entry(&key)) {
        Some(entry) if entry.id == flow.id => {
            entry.observe(sighting);
            true
        }
        _ => false,
    }
}

#[inline(never)]
pub fn offer_for_eviction<A: Family>(flow: &Flow<A>) {
    maps::offer_for_eviction(&Candidate {
        key: flow.stack_key(),
        id: flow.id,
    });
}

/// Evicts the oldest candidate unless it has become established. Fails when there is none left.
#[inline(never)]
pub fn make_room<A: Family>(scratch: &mut Scratch<A>) -> bool {
    let Ok(Some(candidate)) = A::evictable().pop() else {
        return false;
    };
    let other = &mut scratch.other;
    if maps::copy_flow(&candidate.key, other)
        && other.id == candidate.id
        && (other.is_evictable() || other.is_expired(scratch.sighting.now))
    {
        remove(other);
        maps::count_flow(FlowEvent::Evicted);
    }
    true
}
