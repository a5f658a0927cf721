//! A Kubernetes node without a kubelet: a host that pods can be plugged into.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering};

use anyhow::Result;
use ipnet::IpNet;

use crate::sandbox::Sandbox;
use crate::{Dual, Host, Network, address};

pub struct Node {
    pub host: Host,
    pub pod_cidr: Dual<IpNet>,
    pub(crate) number: u8,
    network: Network,
    next_pod: AtomicU16,
}

impl Node {
    pub(crate) fn new(sandbox: &Arc<Sandbox>, number: u8, network: Network) -> Result<Self> {
        let address = address::lan().host(10 + u16::from(number));
        let mut host = Host::new(sandbox, &format!("node-{number}"), address)?;
        host.node_name = Some(host.name.clone());
        Ok(Self {
            host,
            pod_cidr: address::pod_cidr(number),
            number,
            network,
            next_pod: AtomicU16::new(2),
        })
    }

    pub fn add_pod(&self, name: &str) -> Result<Host> {
        let number = self.next_pod.fetch_add(1, Ordering::Relaxed);
        let mut pod = Host::new(&self.host.sandbox, name, self.pod_cidr.host(number))?;
        pod.node_name.clone_from(&self.host.node_name);
        let device = format!("veth{number}");
        self.network.shape().plug_pod(self, &device, &pod)?;
        Ok(pod)
    }

    /// The node's address on the devices that face its pods.
    pub fn gateway(&self) -> Dual<IpAddr> {
        self.pod_cidr.host(1)
    }

    /// The node's address on the device that leads to other nodes' pods.
    pub fn address_toward_remote_pods(&self) -> Dual<IpAddr> {
        self.network.shape().address_toward_remote_pods(self)
    }

    /// The router's end of this node's uplink.
    pub fn router_port(&self) -> &str {
        &self.host.name
    }
}
