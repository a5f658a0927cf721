//! The lab's wiring: the underlay, and one module for each shape of pod network.

mod link;
mod overlay;
mod routed;
pub(crate) mod underlay;

use std::net::IpAddr;

use anyhow::Result;

use crate::{Dual, Host, Node};

/// The device by which a node, a pod or the outside host reaches everything else.
pub const UPLINK: &str = "eth0";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Network {
    /// A veth per pod, plain routes between nodes, strict `rp_filter` and no netfilter rule.
    Routed,
    /// flannel: a bridge per node, VXLAN between nodes, and masquerade out of the cluster.
    Overlay,
}

impl Network {
    pub(crate) fn shape(self) -> &'static dyn Shape {
        match self {
            Self::Routed => &routed::Routed,
            Self::Overlay => &overlay::Overlay,
        }
    }
}

/// What a CNI does to a cluster.
pub(crate) trait Shape {
    /// Prepares `node` for pods, and connects it to the pods of its `peers`.
    fn set_up_node(&self, node: &Node, peers: &[&Node], router: &Host) -> Result<()>;

    /// Connects `pod`, naming the node's end of its link `device`.
    fn plug_pod(&self, node: &Node, device: &str, pod: &Host) -> Result<()>;

    fn address_toward_remote_pods(&self, node: &Node) -> Dual<IpAddr>;
}
