//! Calico's iptables data plane over BGP routes, with `natOutgoing`.
//!
//! The chains are Felix's, without those for host endpoints. A pod's policies are the chains
//! `cali-po-DEVICE`, outbound, and `cali-pi-DEVICE`, inbound. They start out empty, which allows all.

use std::net::IpAddr;

use anyhow::Result;

use super::link::{self, ETHERNET_MTU, STRICT};
use super::{Shape, UPLINK, routed};
use crate::{Dual, Family, Host, Node, address};

/// The node's end of every pod's link has this address.
const MAC: &str = "ee:ee:ee:ee:ee:ee";
/// Nobody holds the first, so proxy ARP answers for it. The second follows from [`MAC`].
const GATEWAY: Dual<&str> = Dual {
    v4: "169.254.1.1",
    v6: "fe80::ecee:eeff:feee:eeee",
};
const ACCEPTED: &str = "0x10000/0x10000";
const FROM_POD: &str = "0x40000/0x40000";

pub struct Calico;

impl Shape for Calico {
    fn set_up_node(&self, node: &Node, peer: &Node, _router: &Host) -> Result<()> {
        let host = &node.host;
        link::set_reverse_path_filter(host, STRICT)?;
        routed::route_to_pods(host, peer)?;
        link::add_route(host, |f| format!("blackhole {}", node.pod_cidr[f]))?;
        host.add_iptables_rules(node_rules)
    }

    fn plug_pod(&self, node: &Node, number: u16, pod: &Host) -> Result<String> {
        let (host, device) = (&node.host, format!("cali{number}"));
        let options = format!("address {MAC}");
        link::join((host, &device), &options, (pod, UPLINK), ETHERNET_MTU)?;
        host.sysctl(&format!("ipv4/conf/{device}/route_localnet"), "1")?;
        host.sysctl(&format!("ipv4/neigh/{device}/proxy_delay"), "0")?;
        host.sysctl(&format!("ipv4/conf/{device}/proxy_arp"), "1")?;
        host.sysctl(&format!("ipv6/conf/{device}/proxy_ndp"), "1")?;
        link::add_route(host, |f| format!("{} dev {device}", pod.address[f]))?;
        host.add_iptables_rules(|_| pod_rules(&device))?;

        link::add_address(pod, UPLINK, pod.address, None)?;
        pod.run(&format!("ip route add {} dev {UPLINK}", GATEWAY.v4))?;
        link::add_route(pod, |f| format!("default via {} dev {UPLINK}", GATEWAY[f]))?;
        Ok(device)
    }

    /// The pods' devices have no address.
    fn address_toward_local_pods(&self, node: &Node) -> Dual<IpAddr> {
        node.host.address
    }
}

fn node_rules(family: Family) -> String {
    let pool = address::cluster_cidr()[family];
    let discovery = [130, 131, 132, 133, 135, 136]
        .map(|kind| format!("-A cali-wl-to-host -p ipv6-icmp --icmpv6-type {kind} -j ACCEPT\n"));
    let discovery = match family {
        Family::V4 => String::new(),
        Family::V6 => discovery.concat(),
    };
    format!(
        "*raw
:cali-PREROUTING - [0:0]
-A PREROUTING -j cali-PREROUTING
-A cali-PREROUTING -j MARK --set-xmark 0x0/0xf0000
-A cali-PREROUTING -i cali+ -j MARK --set-xmark {FROM_POD}
-A cali-PREROUTING -m mark --mark {FROM_POD} -m rpfilter --validmark --invert -j DROP
COMMIT
*nat
:cali-nat-outgoing - [0:0]
-A POSTROUTING -j cali-nat-outgoing
-A cali-nat-outgoing -s {pool} ! -d {pool} -j MASQUERADE --random-fully
COMMIT
*filter
:cali-FORWARD - [0:0]
:cali-wl-to-host - [0:0]
:cali-from-wl-dispatch - [0:0]
:cali-to-wl-dispatch - [0:0]
-A INPUT -i cali+ -g cali-wl-to-host
-A FORWARD -j cali-FORWARD
-A FORWARD -m mark --mark {ACCEPTED} -j ACCEPT
-A cali-FORWARD -j MARK --set-xmark 0x0/0xe0000
-A cali-FORWARD -i cali+ -j cali-from-wl-dispatch
-A cali-FORWARD -o cali+ -j cali-to-wl-dispatch
{discovery}-A cali-wl-to-host -j cali-from-wl-dispatch
-A cali-wl-to-host -j ACCEPT
-A cali-from-wl-dispatch -j DROP
-A cali-to-wl-dispatch -j DROP
COMMIT
"
    )
}

fn pod_rules(device: &str) -> String {
    let directions = [("from", "-i", "fw", "po"), ("to", "-o", "tw", "pi")];
    let chains = directions.map(|(direction, side, filter, policy)| {
        let (filter, policy) = (
            format!("cali-{filter}-{device}"),
            format!("cali-{policy}-{device}"),
        );
        format!(
            ":{filter} - [0:0]
:{policy} - [0:0]
-I cali-{direction}-wl-dispatch {side} {device} -g {filter}
-A {filter} -m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT
-A {filter} -m conntrack --ctstate INVALID -j DROP
-A {filter} -j {policy}
-A {filter} -j MARK --set-xmark {ACCEPTED}
"
        )
    });
    format!("*filter\n{}COMMIT\n", chains.concat())
}
