//! A veth and a host route per pod. The whole lab can route to pods, so nothing is masqueraded.

use std::net::IpAddr;

use anyhow::Result;

use super::link::{self, ETHERNET_MTU};
use super::{Shape, UPLINK};
use crate::{Dual, Host, Node};

const STRICT: &str = "1";

pub struct Routed;

impl Shape for Routed {
    fn set_up_node(&self, node: &Node, peers: &[&Node], router: &Host) -> Result<()> {
        link::set_reverse_path_filter(&node.host, STRICT)?;
        for peer in peers {
            route_to_pods(&node.host, peer)?;
        }
        route_to_pods(router, node)
    }

    fn plug_pod(&self, node: &Node, device: &str, pod: &Host) -> Result<()> {
        let gateway = node.gateway();
        link::connect(&node.host, device, pod, ETHERNET_MTU)?;
        link::add_address(&node.host, device, gateway, None)?;
        link::add_route(&node.host, |f| format!("{} dev {device}", pod.address[f]))?;
        link::add_address(pod, UPLINK, pod.address, None)?;
        link::add_route(pod, |f| format!("{} dev {UPLINK}", gateway[f]))?;
        link::add_route(pod, |f| format!("default via {}", gateway[f]))
    }

    fn address_toward_remote_pods(&self, node: &Node) -> Dual<IpAddr> {
        node.host.address
    }
}

fn route_to_pods(from: &Host, to: &Node) -> Result<()> {
    link::add_route(from, |f| {
        format!("{} via {}", to.pod_cidr[f], to.host.address[f])
    })
}
