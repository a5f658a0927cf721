//! A Kubernetes node without a kubelet: a host that pods can be plugged into.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use ipnet::IpNet;

use crate::sandbox::Sandbox;
use crate::{Dual, Host, Network, address};

pub struct Node {
    pub host: Host,
    pub pod_cidr: Dual<IpNet>,
    pub(crate) number: u8,
    network: Network,
    next_pod: AtomicU16,
    /// The node's end of each pod's link, by the pod's name.
    devices: Mutex<HashMap<String, String>>,
    helpers: Mutex<Vec<Box<dyn Send>>>,
}

impl Node {
    /// In [`Network::Kind`], this leads to port 8080 of the first pod, and so on upward.
    pub const FIRST_HOST_PORT: u16 = 9000;
    pub(crate) const FIRST_POD: u16 = 2;

    pub(crate) fn new(sandbox: &Arc<Sandbox>, number: u8, network: Network) -> Result<Self> {
        let address = address::lan().host(10 + u16::from(number));
        let mut host = Host::new(sandbox, &format!("node-{number}"), address)?;
        host.node_name = Some(host.name.clone());
        Ok(Self {
            host,
            pod_cidr: address::pod_cidr(number),
            number,
            network,
            next_pod: AtomicU16::new(Self::FIRST_POD),
            devices: Mutex::default(),
            helpers: Mutex::default(),
        })
    }

    pub fn add_pod(&self, name: &str) -> Result<Host> {
        self.plug_pod(name, self.next_pod.fetch_add(1, Ordering::Relaxed))
    }

    /// Deletes `pod` with its link, and makes another with its name and address.
    pub fn replace_pod(&self, pod: &Host) -> Result<Host> {
        self.host
            .run(&format!("ip link delete {}", self.device_of(pod)?))?;
        self.host
            .sandbox
            .run(&["ip", "netns", "delete", &pod.name])?;
        let has_its_address = |&number: &u16| self.pod_cidr.host(number) == pod.address;
        let number = (Self::FIRST_POD..256).find(has_its_address);
        self.plug_pod(
            &pod.name,
            number.context("its address is not of this node")?,
        )
    }

    fn plug_pod(&self, name: &str, number: u16) -> Result<Host> {
        let mut pod = Host::new(&self.host.sandbox, name, self.pod_cidr.host(number))?;
        pod.node_name.clone_from(&self.host.node_name);
        let device = self.network.shape().plug_pod(self, number, &pod)?;
        self.devices.lock().unwrap().insert(name.into(), device);
        Ok(pod)
    }

    /// The node's end of the link to `pod`.
    pub fn device_of(&self, pod: &Host) -> Result<String> {
        let device = self.devices.lock().unwrap().get(&pod.name).cloned();
        device.with_context(|| format!("{} is not on {}", pod.name, self.host.name))
    }

    /// Lets a relay or a daemon run for as long as the node exists.
    pub(crate) fn keep(&self, helper: impl Send + 'static) {
        self.helpers.lock().unwrap().push(Box::new(helper));
    }

    /// The pods' gateway, in the networks that take it from the node's range.
    pub fn gateway(&self) -> Dual<IpAddr> {
        self.pod_cidr.host(1)
    }

    /// The address of the second uplink, in [`Network::Vpc`].
    pub fn second_address(&self) -> IpAddr {
        address::lan().host(20 + u16::from(self.number)).v4
    }

    /// The address from which the node reaches its own pods.
    pub fn address_toward_local_pods(&self) -> Dual<IpAddr> {
        self.network.shape().address_toward_local_pods(self)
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
