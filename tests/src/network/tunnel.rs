//! flannel's WireGuard backend over a veth per pod, with a tun device and no cipher.

use std::net::{IpAddr, UdpSocket};

use anyhow::Result;
use nix::sys::socket::{setsockopt, sockopt};

use super::link::{self, LOOSE};
use super::relay::{self, Framing};
use super::{Relay, Shape, flannel, routed};
use crate::{Dual, Host, Node, address};

const DEVICE: &str = "flannel-wg";
const PORT: u16 = 51820;
const MTU: u16 = 1420;
/// Holds the windows of all the connections of a test, so that the tunnel loses nothing.
const BUFFER_BYTES: usize = 64 << 20;

pub struct Tunnel;

impl Shape for Tunnel {
    fn set_up_node(&self, node: &Node, peer: &Node, _router: &Host) -> Result<()> {
        let host = &node.host;
        link::set_reverse_path_filter(host, LOOSE)?;
        let socket = host.enter(|| Ok(UdpSocket::bind((host.address.v4, PORT))?))?;
        socket.connect((peer.host.address.v4, PORT))?;
        setsockopt(&socket, sockopt::RcvBufForce, &BUFFER_BYTES)?;
        let device = relay::open_device(host, DEVICE, Framing::Ip)?;
        node.keep(Relay::start(device, socket.into())?);

        host.run(&format!("ip link set {DEVICE} up mtu {MTU}"))?;
        link::add_address(host, DEVICE, flannel::tunnel_address(node), None)?;
        let cluster = address::cluster_cidr();
        link::add_route(host, |f| format!("{} dev {DEVICE}", cluster[f]))?;
        host.add_iptables_rules(|family| flannel::netfilter_rules(node, family))
    }

    fn plug_pod(&self, node: &Node, number: u16, pod: &Host) -> Result<String> {
        routed::plug_veth(node, number, pod, MTU)
    }

    fn address_toward_remote_pods(&self, node: &Node) -> Dual<IpAddr> {
        flannel::tunnel_address(node)
    }
}
