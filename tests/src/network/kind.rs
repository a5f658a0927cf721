//! kindnet: the ptp and portmap plugins, plain routes between nodes, and its masquerade agent.

use anyhow::Result;
use serde_json::json;

use super::link::ETHERNET_MTU;
use super::{Shape, cni, routed};
use crate::{Host, Node, Protocol, address};

pub struct Kind;

impl Shape for Kind {
    fn set_up_node(&self, node: &Node, peer: &Node, _router: &Host) -> Result<()> {
        routed::route_to_pods(&node.host, peer)?;
        node.host.add_iptables_rules(|family| {
            let cluster = address::cluster_cidr()[family];
            format!(
                "*nat
:KIND-MASQ-AGENT - [0:0]
-A POSTROUTING -m addrtype ! --dst-type LOCAL -j KIND-MASQ-AGENT
-A KIND-MASQ-AGENT -d {cluster} -j RETURN
-A KIND-MASQ-AGENT -j MASQUERADE
COMMIT
"
            )
        })
    }

    fn plug_pod(&self, node: &Node, number: u16, pod: &Host) -> Result<String> {
        let everywhere = ["0.0.0.0/0".parse()?, "::/0".parse()?];
        let ptp = json!({
            "name": "kindnet",
            "type": "ptp",
            "ipMasq": false,
            "mtu": ETHERNET_MTU,
            "ipam": cni::ipam(node, pod, &everywhere),
        });
        let result = cni::add(node, pod, ptp)?;
        let mappings = Protocol::ALL.map(|protocol| {
            json!({
                "hostPort": Node::FIRST_HOST_PORT + number - Node::FIRST_POD,
                "containerPort": 8080,
                "protocol": protocol.to_string().to_lowercase(),
            })
        });
        let portmap = json!({
            "name": "kindnet",
            "type": "portmap",
            "runtimeConfig": {"portMappings": mappings},
            "prevResult": result,
        });
        cni::add(node, pod, portmap)?;
        cni::usable_veth(node, pod, &result)
    }
}
