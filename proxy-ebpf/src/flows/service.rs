//! What the Service maps say of a packet's destination.

use proxy_common::{
    ClusterIpOwner, Endpoint, Frontend, FrontendKey, FrontendKind, RangeSet, Refusal, ServiceId,
    ServingKey,
};

use super::Origin;
use crate::{
    kernel::maps::{self, Table},
    packet::{Family, Kind},
    scratch::Scratch,
};

const NO_FRONTEND: Frontend = Frontend::new(ServiceId::NONE, FrontendKind::ClusterIp, false);

/// Sets `scratch.frontend` to what the packet is addressed to, if that is a frontend.
#[inline(never)]
pub(super) fn find_frontend<A: Family>(scratch: &mut Scratch<A>) -> bool {
    let Endpoint { address, port } = scratch.packet.tuple.destination;
    scratch.frontend = NO_FRONTEND;
    // That address stands for NodePorts in the map.
    if address == A::UNSPECIFIED {
        return false;
    }
    scratch.frontend_key = FrontendKey::new(address, port, scratch.packet.protocol);
    if read_frontend(scratch) {
        // A node that holds a ClusterIP itself, as NodeLocal DNSCache has it, means to answer there.
        if scratch.frontend.kind != FrontendKind::ClusterIp
            || !A::addresses().contains(&scratch.frontend_key.address)
        {
            return true;
        }
        scratch.frontend = NO_FRONTEND;
        return false;
    }
    let has_node_ports = if address.is_localhost() {
        scratch.origin == Origin::Node
            && maps::settings::<A>().is_some_and(|settings| settings.localhost_node_ports)
    } else {
        A::addresses()
            .entry(&scratch.frontend_key.address)
            .is_some_and(|address| address.node_ports)
    };
    scratch.frontend_key.address = A::UNSPECIFIED;
    has_node_ports && read_frontend(scratch)
}

#[inline(always)]
pub(super) fn read_frontend<A: Family>(scratch: &mut Scratch<A>) -> bool {
    A::frontends()
        .copy(&scratch.frontend_key)
        .map(|frontend| scratch.frontend = frontend)
        .is_some()
}

/// For a packet that matches no frontend: whether it must not leave the node all the same.
#[inline(never)]
pub(super) fn check_unclaimed<A: Family>(scratch: &Scratch<A>) -> Result<(), Refusal> {
    let destination = &scratch.packet.tuple.destination.address;
    let refusal = match A::cluster_ips().entry(destination) {
        Some(ClusterIpOwner::Shunt) if scratch.packet.kind == Kind::EarlyFragment => {
            Refusal::EarlyFragment
        }
        Some(ClusterIpOwner::Shunt) => Refusal::UnknownPort,
        None if maps::is_in_ranges(RangeSet::ServiceCidrs, ServiceId::NONE, destination) => {
            Refusal::UnallocatedAddress
        }
        Some(ClusterIpOwner::OtherProxy) | None => return Ok(()),
    };
    if A::addresses().contains(destination) {
        Ok(())
    } else {
        Err(refusal)
    }
}

/// Whether the flow's backend still serves.
#[inline(always)]
pub(super) fn still_serves<A: Family>(scratch: &Scratch<A>) -> bool {
    let flow = &scratch.flow;
    flow.service == ServiceId::NONE
        || A::serving().contains(&ServingKey::new(flow.service, flow.backend))
}
