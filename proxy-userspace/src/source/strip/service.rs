//! Strips a Service.

use std::{collections::HashSet, net::IpAddr};

use k8s_openapi::api::core::v1 as core;

use super::{
    FlawKind, Flaws, PROXY_NAME_LABEL, address::is_special, label, non_empty, object_name,
    parse_ip, port_number, protocol,
};
use crate::model::{Service, ServicePort};

/// `None` for a Service that shunt does not serve.
pub(in crate::source) fn service(service: &core::Service, flaws: &mut Flaws) -> Option<Service> {
    if label(&service.metadata, PROXY_NAME_LABEL).is_some() {
        return None;
    }
    let spec = flaws.check("spec", service.spec.as_ref().ok_or(FlawKind::NoClusterIp))?;
    if spec.type_.as_deref() == Some("ExternalName") {
        return None;
    }
    let cluster_ips = cluster_ips(spec, flaws);
    if cluster_ips.is_empty() {
        return None;
    }
    let created = service.metadata.creation_timestamp.as_ref();
    Some(Service {
        name: object_name(&service.metadata),
        created: created.map_or(0, |time| time.0.as_second()),
        cluster_ips,
        ports: ports(spec, flaws),
    })
}

fn cluster_ips(spec: &core::ServiceSpec, flaws: &mut Flaws) -> Vec<IpAddr> {
    let mut written: Vec<(String, &str)> = (spec.cluster_ips.iter().flatten().enumerate())
        .map(|(index, text)| (format!("spec.clusterIPs.{index}"), text.as_str()))
        .collect();
    if written.is_empty() {
        let only = non_empty(spec.cluster_ip.as_deref());
        written.extend(only.map(|text| ("spec.clusterIP".into(), text)));
    }
    match written.first() {
        None => flaws.note("spec", FlawKind::NoClusterIp),
        Some((_, "None")) => return Vec::new(),
        Some(_) => {}
    }

    let mut addresses: Vec<IpAddr> = Vec::new();
    for (field, text) in written {
        match parse_ip(text).filter(|&address| !is_special(address)) {
            None => flaws.note(field, FlawKind::BadClusterIp(text.into())),
            Some(new) if addresses.iter().any(|old| old.is_ipv4() == new.is_ipv4()) => {
                flaws.note(field, FlawKind::SecondClusterIp(new));
            }
            Some(new) => addresses.push(new),
        }
    }
    addresses
}

fn ports(spec: &core::ServiceSpec, flaws: &mut Flaws) -> Vec<ServicePort> {
    let has_node_ports = matches!(spec.type_.as_deref(), Some("NodePort" | "LoadBalancer"));
    let mut names = HashSet::new();
    let mut numbers = HashSet::new();
    let mut ports = Vec::new();
    for (index, written) in spec.ports.iter().flatten().enumerate() {
        let at = format!("spec.ports.{index}");
        let Some(port) = port(written, has_node_ports, &at, flaws) else {
            continue;
        };
        if !names.insert((port.name.clone(), port.protocol)) {
            flaws.note(at, FlawKind::RepeatedPortName(port.name.to_string()));
        } else if !numbers.insert((port.port, port.protocol)) {
            flaws.note(at, FlawKind::RepeatedPortNumber(port.port));
        } else {
            ports.push(port);
        }
    }
    ports
}

fn port(
    port: &core::ServicePort,
    has_node_ports: bool,
    at: &str,
    flaws: &mut Flaws,
) -> Option<ServicePort> {
    let protocol = protocol(port.protocol.as_deref());
    let node_port = port
        .node_port
        .filter(|&number| has_node_ports && number != 0);
    Some(ServicePort {
        name: port.name.as_deref().unwrap_or_default().into(),
        protocol: flaws.check(format_args!("{at}.protocol"), protocol)?,
        port: flaws.check(format_args!("{at}.port"), port_number(port.port))?,
        node_port: node_port
            .and_then(|number| flaws.check(format_args!("{at}.nodePort"), port_number(number))),
    })
}
