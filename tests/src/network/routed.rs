//! A veth and a host route per pod. The whole lab can route to pods, so nothing is masqueraded.

use anyhow::Result;

use super::link::{self, ETHERNET_MTU, STRICT};
use super::{Shape, UPLINK};
use crate::{Host, Node};

pub struct Routed;

impl Shape for Routed {
    fn set_up_node(&self, node: &Node, peer: &Node, router: &Host) -> Result<()> {
        link::set_reverse_path_filter(&node.host, STRICT)?;
        route_to_pods(&node.host, peer)?;
        route_to_pods(router, node)
    }

    fn plug_pod(&self, node: &Node, number: u16, pod: &Host) -> Result<String> {
        plug_veth(node, number, pod, ETHERNET_MTU)
    }
}

pub fn plug_veth(node: &Node, number: u16, pod: &Host, mtu: u16) -> Result<String> {
    let device = format!("veth{number}");
    link::connect(&node.host, &device, pod, mtu)?;
    route_over(node, &device, pod)?;
    Ok(device)
}

/// Gives addresses and routes to both ends of the link between `device` and `pod`.
pub fn route_over(node: &Node, device: &str, pod: &Host) -> Result<()> {
    let gateway = node.gateway();
    link::add_address(&node.host, device, gateway, None)?;
    link::add_route(&node.host, |f| format!("{} dev {device}", pod.address[f]))?;
    link::add_address(pod, UPLINK, pod.address, None)?;
    link::add_route(pod, |f| format!("{} dev {UPLINK}", gateway[f]))?;
    link::add_route(pod, |f| format!("default via {}", gateway[f]))
}

pub fn route_to_pods(from: &Host, to: &Node) -> Result<()> {
    link::add_route(from, |f| {
        format!("{} via {}", to.pod_cidr[f], to.host.address[f])
    })
}
