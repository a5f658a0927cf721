//! Reading the Service maps.

use core::ops::ControlFlow::{Break, Continue};

use proxy_common::{
    BackendKey, Endpoint, Frontend, FrontendKey, FrontendKind, Refusal, ServiceId, ServingKey,
};

use crate::{
    kernel::{
        maps::{self, Table},
        random, repeat,
    },
    packet::Family,
    scratch::Scratch,
};

/// Sets `scratch.frontend` to what the packet is addressed to, if that is a frontend.
#[inline(never)]
pub(super) fn find_frontend<A: Family>(scratch: &mut Scratch<A>) -> bool {
    let Endpoint { address, port } = scratch.packet.tuple.destination;
    scratch.frontend = Frontend::new(ServiceId::NONE, FrontendKind::ClusterIp, false);
    // That address stands for NodePorts in the map.
    if address == A::UNSPECIFIED {
        return false;
    }
    scratch.frontend_key = FrontendKey::new(address, port, scratch.packet.protocol);
    if read_frontend(scratch) {
        return true;
    }
    scratch.frontend_key.address = A::UNSPECIFIED;
    A::addresses().contains(&scratch.packet.tuple.destination.address) && read_frontend(scratch)
}

#[inline(always)]
fn read_frontend<A: Family>(scratch: &mut Scratch<A>) -> bool {
    A::frontends()
        .copy(&scratch.frontend_key)
        .map(|frontend| scratch.frontend = frontend)
        .is_some()
}

/// Gives the flow a backend of `scratch.frontend`, uniformly at random.
#[inline(never)]
pub(super) fn choose_backend<A: Family>(scratch: &mut Scratch<A>) -> Result<(), Refusal> {
    repeat(4, |_| {
        scratch.choice = try_to_choose(scratch);
        if scratch.choice == Err(Refusal::Contended) {
            Continue(())
        } else {
            Break(())
        }
    });
    scratch.choice
}

/// The agent frees a list right after switching from it, and the kernel reuses freed entries at
/// once. So a choice counts only if what led to it still stands afterwards.
#[inline(never)]
fn try_to_choose<A: Family>(scratch: &mut Scratch<A>) -> Result<(), Refusal> {
    let frontend = scratch.frontend;
    let Some(service) = maps::services.copy(&frontend.service) else {
        // A Service that was deleted just now has no endpoints.
        return Err(if read_frontend(scratch) {
            Refusal::Contended
        } else {
            Refusal::NoEndpoints
        });
    };
    let slot = ((u64::from(random()) * u64::from(service.cluster_backends)) >> 32) as u32;
    let key = BackendKey {
        service: frontend.service,
        generation: service.generation,
        slot,
    };
    let choice = match A::backends().entry(&key) {
        Some(backend) => {
            scratch.flow.service = frontend.service;
            scratch.flow.backend = backend.endpoint();
            scratch.backend_is_local = backend.local;
            Ok(())
        }
        None if service.cluster_backends == 0 => Err(Refusal::NoEndpoints),
        None => Err(Refusal::Contended),
    };
    let stands = read_frontend(scratch)
        && scratch.frontend == frontend
        && maps::services
            .entry(&frontend.service)
            .is_some_and(|now| *now == service);
    if stands {
        choice
    } else {
        Err(Refusal::Contended)
    }
}

/// Whether a UDP flow may stay with its backend.
#[inline(never)]
pub(super) fn still_serves<A: Family>(scratch: &mut Scratch<A>) -> bool {
    // Frontends seldom change hands, so once a second is enough for that.
    if scratch.flow.last_seen != scratch.sighting.now {
        find_frontend(scratch);
        if scratch.frontend.service != scratch.flow.service
            || scratch.flow.is_expired(scratch.sighting.now)
        {
            return false;
        }
    }
    let flow = &scratch.flow;
    flow.service == ServiceId::NONE
        || A::serving().contains(&ServingKey::new(flow.service, flow.backend))
}
