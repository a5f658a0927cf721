//! Services and EndpointSlices, described briefly and rendered as Kubernetes objects.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde_json::{Value, json};

use crate::{Dual, Family, Host, Node, Server, address};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Tcp,
    Udp,
}

impl Protocol {
    pub const ALL: [Self; 2] = [Self::Tcp, Self::Udp];
}

/// As Kubernetes spells it.
impl fmt::Display for Protocol {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "TCP",
            Self::Udp => "UDP",
        })
    }
}

/// The ways to dial a Service.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exposure {
    ClusterIp,
    NodePort,
}

impl Exposure {
    pub const ALL: [Self; 2] = [Self::ClusterIp, Self::NodePort];
}

/// A dual-stack NodePort Service whose every port carries both TCP and UDP.
#[derive(Clone, Debug)]
pub struct Service {
    pub name: String,
    pub cluster_ip: Dual<IpAddr>,
    pub slices: Vec<Slice>,
    ports: Vec<PortSpec>,
}

#[derive(Clone, Debug)]
struct PortSpec {
    name: String,
    number: u16,
    node_port: u16,
}

/// One EndpointSlice in each family.
#[derive(Clone, Debug)]
pub struct Slice {
    /// The backends' port for each named Service port.
    pub ports: Vec<(String, u16)>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub address: Dual<IpAddr>,
    pub node_name: Option<String>,
    pub ready: bool,
}

impl Slice {
    /// Serves the main port from `port` on each of `hosts`.
    pub fn at(hosts: &[&Host], port: u16) -> Self {
        let endpoints = hosts.iter().map(|host| Endpoint {
            address: host.address,
            node_name: host.node_name.clone(),
            ready: true,
        });
        Self {
            ports: vec![(Service::MAIN_PORT.into(), port)],
            endpoints: endpoints.collect(),
        }
    }

    /// Serves the main port from `servers`: at least one, all on the same port.
    pub fn of(servers: &[&Server]) -> Self {
        let hosts: Vec<_> = servers.iter().map(|server| &server.host).collect();
        Self::at(&hosts, servers[0].port)
    }
}

impl Service {
    /// The name of port 80, which every Service has.
    pub const MAIN_PORT: &str = "main";

    pub(crate) fn new(name: &str, number: u16) -> Self {
        Self {
            name: name.to_owned(),
            cluster_ip: address::service_cidr().host(10 + number),
            slices: Vec::new(),
            ports: vec![PortSpec {
                name: Self::MAIN_PORT.into(),
                number: 80,
                node_port: 30000 + number,
            }],
        }
    }

    /// Replaces all slices with one that holds `servers`.
    #[must_use]
    pub fn backed_by(&self, servers: &[&Server]) -> Self {
        Self {
            slices: vec![Slice::of(servers)],
            ..self.clone()
        }
    }

    pub fn add_port(&mut self, name: &str, number: u16, node_port: u16) {
        self.ports.push(PortSpec {
            name: name.to_owned(),
            number,
            node_port,
        });
    }

    /// Where to dial the main port. A NodePort is dialled on `node`.
    pub fn frontend(&self, exposure: Exposure, family: Family, node: &Node) -> SocketAddr {
        self.port_frontend(Self::MAIN_PORT, exposure, family, node)
    }

    pub fn port_frontend(
        &self,
        name: &str,
        exposure: Exposure,
        family: Family,
        node: &Node,
    ) -> SocketAddr {
        let port = self.ports.iter().find(|port| port.name == name);
        let port = port.expect("the Service has a port of that name");
        match exposure {
            Exposure::ClusterIp => (self.cluster_ip[family], port.number).into(),
            Exposure::NodePort => (node.host.address[family], port.node_port).into(),
        }
    }

    /// The slices, then the Service, so that it is not seen without its endpoints.
    pub fn objects(&self) -> Vec<Value> {
        let slices = self.slices.iter().enumerate();
        slices
            .flat_map(|(index, slice)| Family::ALL.map(|f| self.slice_object(index, slice, f)))
            .chain([self.service_object()])
            .collect()
    }

    fn service_object(&self) -> Value {
        let ports = self.ports.iter().flat_map(|port| {
            Protocol::ALL.map(|protocol| {
                let name = port_name(&port.name, protocol);
                json!({
                    "name": name,
                    "protocol": protocol.to_string(),
                    "port": port.number,
                    "targetPort": name,
                    "nodePort": port.node_port,
                })
            })
        });
        json!({
            "apiVersion": "v1",
            "kind": "Service",
            "metadata": {"name": self.name, "namespace": "default"},
            "spec": {
                "type": "NodePort",
                "ipFamilyPolicy": "RequireDualStack",
                "ipFamilies": Family::ALL.map(|family| family.to_string()),
                "clusterIP": self.cluster_ip.v4,
                "clusterIPs": [self.cluster_ip.v4, self.cluster_ip.v6],
                "ports": ports.collect::<Value>(),
            },
        })
    }

    fn slice_object(&self, index: usize, slice: &Slice, family: Family) -> Value {
        let ports = slice.ports.iter().flat_map(|(name, port)| {
            Protocol::ALL.map(
                |p| json!({"name": port_name(name, p), "protocol": p.to_string(), "port": port}),
            )
        });
        let endpoints = slice.endpoints.iter().map(|endpoint| {
            json!({
                "addresses": [endpoint.address[family]],
                "nodeName": endpoint.node_name,
                "conditions": {"ready": endpoint.ready, "serving": endpoint.ready},
            })
        });
        json!({
            "apiVersion": "discovery.k8s.io/v1",
            "kind": "EndpointSlice",
            "metadata": {
                "name": format!("{}-{index}-{family}", self.name).to_lowercase(),
                "namespace": "default",
                "labels": {"kubernetes.io/service-name": self.name},
            },
            "addressType": family.to_string(),
            "ports": ports.collect::<Value>(),
            "endpoints": endpoints.collect::<Value>(),
        })
    }
}

fn port_name(name: &str, protocol: Protocol) -> String {
    format!("{name}-{protocol}").to_lowercase()
}
