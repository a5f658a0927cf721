//! ClientIP affinity: the backend that each client last had of a Service port.

use proxy_common::{Endpoint, ServiceId, ServingKey};

use crate::{kernel::maps::Table, packet::Family, scratch::Scratch};

#[repr(C)]
pub struct AffinityKey<A> {
    client: A,
    service: ServiceId,
    padding: u32,
}

#[repr(C)]
pub struct Affinity<A> {
    backend: Endpoint<A>,
    /// When the client last opened a flow, in seconds on the monotonic clock.
    last_used: u32,
}

#[inline(always)]
fn key<A: Family>(scratch: &Scratch<A>) -> AffinityKey<A> {
    AffinityKey {
        client: scratch.flow.client.address,
        service: scratch.frontend.service,
        padding: 0,
    }
}

/// Gives the flow the client's last backend, if that is recent and still among the client's choices.
#[inline(never)]
pub(super) fn recall<A: Family>(scratch: &mut Scratch<A>, seconds: u32) -> bool {
    let Some(affinity) = A::affinity().entry(&key(scratch)) else {
        return false;
    };
    if scratch.sighting.now.saturating_sub(affinity.last_used) > seconds {
        return false;
    }
    scratch.flow.backend = affinity.backend;
    let Some(serving) = A::serving().entry(&ServingKey::new(
        scratch.frontend.service,
        scratch.flow.backend,
    )) else {
        return false;
    };
    scratch.backend_is_local = serving.local;
    if scratch.treatment.local_only {
        serving.in_local_set
    } else {
        serving.in_cluster_set
    }
}

#[inline(never)]
pub(super) fn remember<A: Family>(scratch: &Scratch<A>) {
    let (key, backend, now) = (key(scratch), scratch.flow.backend, scratch.sighting.now);
    match A::affinity().entry(&key) {
        // In place, since a lookup can miss an entry that is being replaced.
        Some(affinity) if affinity.backend == backend => affinity.last_used = now,
        _ => A::affinity().remember(
            &key,
            &Affinity {
                backend,
                last_used: now,
            },
        ),
    }
}
