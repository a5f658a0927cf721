//! The routed network with pods that are virtual machines.
//!
//! A pod's frames reach the node through a file descriptor, so no trace of its sockets does.

use anyhow::Result;

use super::link::{self, ETHERNET_MTU};
use super::relay::{self, Framing};
use super::routed::{self, Routed};
use super::{Relay, Shape, UPLINK};
use crate::{Host, Node};

pub struct Tap;

impl Shape for Tap {
    fn set_up_node(&self, node: &Node, peer: &Node, router: &Host) -> Result<()> {
        Routed.set_up_node(node, peer, router)
    }

    fn plug_pod(&self, node: &Node, number: u16, pod: &Host) -> Result<String> {
        let device = format!("tap{number}");
        node.keep(connect_guest(&node.host, &device, pod)?);
        routed::route_over(node, &device, pod)?;
        Ok(device)
    }
}

/// Kata's `tcfilter` model: the guest takes the veth's address, and tc joins the two devices.
pub struct Kata;

impl Shape for Kata {
    fn set_up_node(&self, node: &Node, peer: &Node, router: &Host) -> Result<()> {
        Routed.set_up_node(node, peer, router)
    }

    fn plug_pod(&self, node: &Node, number: u16, pod: &Host) -> Result<String> {
        const TAP: &str = "tap0_kata";
        let device = format!("veth{number}");
        let shell = Host::new(&pod.sandbox, &format!("{}-shell", pod.name), pod.address)?;
        link::connect(&node.host, &device, &shell, ETHERNET_MTU)?;
        node.keep(connect_guest(&shell, TAP, pod)?);
        let mac = link::mac(&shell, UPLINK)?;
        pod.run(&format!("ip link set {UPLINK} address {mac}"))?;
        for (from, to) in [(UPLINK, TAP), (TAP, UPLINK)] {
            shell.run(&format!("tc qdisc add dev {from} ingress"))?;
            shell.run(&format!(
                "tc filter add dev {from} parent ffff: protocol all \
                 u32 match u8 0 0 action mirred egress redirect dev {to}"
            ))?;
        }
        routed::route_over(node, &device, pod)?;
        Ok(device)
    }
}

/// Plays the hypervisor between the tap `device` on `host` and the uplink of `guest`.
fn connect_guest(host: &Host, device: &str, guest: &Host) -> Result<Relay> {
    let relay = Relay::start(
        relay::open_device(host, device, Framing::Ethernet)?,
        relay::open_device(guest, UPLINK, Framing::Ethernet)?,
    )?;
    for (host, device) in [(host, device), (guest, UPLINK)] {
        host.run(&format!("ip link set {device} up"))?;
        link::wait_until_usable(host, device)?;
    }
    Ok(relay)
}
