//! The compact forms of Service, EndpointSlice and Node, with every default filled in.

use std::{net::IpAddr, sync::Arc};

use proxy_common::Protocol;

use super::ObjectName;

/// A Service that shunt serves. Headless and ExternalName Services, and those of another proxy,
/// never get this far.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Service {
    pub name: ObjectName,
    /// Creation time in Unix seconds.
    pub created: i64,
    /// At most one per family.
    pub cluster_ips: Vec<IpAddr>,
    /// Each pair of name and protocol once.
    pub ports: Vec<ServicePort>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ServicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
    pub node_port: Option<u16>,
}

/// Some endpoints of one Service, each listening on every one of `ports`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct EndpointSlice {
    pub name: ObjectName,
    /// The Service that the slice's label names. It need not exist.
    pub service: ObjectName,
    pub ports: Vec<SlicePort>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlicePort {
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub port: u16,
}

impl SlicePort {
    /// Whether traffic for `port` goes here. Port numbers play no part in that.
    pub fn serves(&self, port: &ServicePort) -> bool {
        self.name == port.name && self.protocol == port.protocol
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Endpoint {
    pub address: IpAddr,
    pub node_name: Option<Arc<str>>,
    pub ready: bool,
    pub serving: bool,
    pub terminating: bool,
}

/// The Node that shunt runs on.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// The primary address, then the first of the other family.
    pub addresses: Vec<IpAddr>,
}
