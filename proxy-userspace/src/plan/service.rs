//! The plan of one Service: a [`PortPlan`] for each of its ports in each of its families.

use std::net::{IpAddr, SocketAddr};

use proxy_common::Protocol;

use super::{Frontend, IpFamily, PortKey, PortPlan, ServicePlan, endpoints::PortEndpoints};
use crate::model::{Cluster, EndpointSlice, ObjectName, Service, ServicePort};

/// What the data path should do for the Service `name`: nothing, if there is no such Service.
pub fn plan_service(cluster: &Cluster, name: &ObjectName) -> ServicePlan {
    let Some(service) = cluster.service(name) else {
        return ServicePlan::default();
    };
    let slices: Vec<_> = cluster.slices_of(name).collect();
    plan(service, &slices, cluster.node_name())
}

fn plan(service: &Service, slices: &[&EndpointSlice], node_name: &str) -> ServicePlan {
    let mut ports = Vec::new();
    for port in &service.ports {
        for &cluster_ip in &service.cluster_ips {
            ports.push(plan_port(port, cluster_ip, slices, node_name));
        }
    }
    ports.sort_unstable_by(|left, right| left.key.cmp(&right.key));
    ServicePlan {
        created: service.created,
        ports,
    }
}

fn plan_port(
    port: &ServicePort,
    cluster_ip: IpAddr,
    slices: &[&EndpointSlice],
    node_name: &str,
) -> PortPlan {
    let family = IpFamily::of(cluster_ip);
    let endpoints = PortEndpoints::gather(port, family, slices, node_name);

    let mut frontends = vec![Frontend::ClusterIp(SocketAddr::new(cluster_ip, port.port))];
    frontends.extend(port.node_port.map(Frontend::NodePort));

    PortPlan {
        key: PortKey {
            name: port.name.clone(),
            protocol: port.protocol,
            family,
        },
        frontends,
        backends: endpoints.for_new_flows(),
        serving: match port.protocol {
            Protocol::Tcp | Protocol::Sctp => Vec::new(),
            Protocol::Udp => endpoints.for_open_flows(),
        },
    }
}
