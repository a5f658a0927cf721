//! What passes between the Services' side of the agent and the node's.

use std::{
    collections::BTreeSet,
    net::{IpAddr, SocketAddr},
};

use ipnet::IpNet;
use proxy_common::Protocol;
use tokio::sync::{mpsc, watch};

/// What the Node object says.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct NodeObject {
    /// The primary address of each family.
    pub addresses: Vec<IpAddr>,
    pub pod_cidrs: Vec<IpNet>,
}

/// Something that the node's own sockets must be able to send to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Destination {
    /// One that shunt serves.
    ClusterIp(IpAddr),
    /// An externalIP or a load balancer's address, with one of its ports.
    External(SocketAddr, Protocol),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DestinationChange {
    Added(Destination),
    Removed(Destination),
    /// Every destination has been added. Until then, no route of an earlier agent is removed.
    Complete,
}

/// The Services' end.
pub struct NodeHandle {
    /// `None` until the source has said whether there is a Node object.
    pub object: watch::Sender<Option<NodeObject>>,
    /// The last `object` that the maps follow.
    applied: watch::Receiver<Option<NodeObject>>,
    pub destinations: mpsc::UnboundedSender<DestinationChange>,
    /// Where NodePorts are served. A family's unspecified address stands for all of its addresses.
    pub node_port_addresses: watch::Receiver<BTreeSet<IpAddr>>,
}

/// The node's end.
pub struct NodeInbox {
    pub(super) object: watch::Receiver<Option<NodeObject>>,
    pub(super) applied: watch::Sender<Option<NodeObject>>,
    pub(super) destinations: mpsc::UnboundedReceiver<DestinationChange>,
    pub(super) node_port_addresses: watch::Sender<BTreeSet<IpAddr>>,
}

pub fn channels() -> (NodeHandle, NodeInbox) {
    let (object, applied) = (watch::channel(None), watch::channel(None));
    let (destinations, addresses) = (mpsc::unbounded_channel(), watch::channel(BTreeSet::new()));
    (
        NodeHandle {
            object: object.0,
            applied: applied.1,
            destinations: destinations.0,
            node_port_addresses: addresses.1,
        },
        NodeInbox {
            object: object.1,
            applied: applied.0,
            destinations: destinations.1,
            node_port_addresses: addresses.0,
        },
    )
}

impl NodeHandle {
    /// Waits until the maps follow the Node object that was last sent, or the node's side has stopped.
    pub async fn catch_up(&mut self) {
        let sent = self.object.borrow().clone();
        _ = self.applied.wait_for(|applied| *applied == sent).await;
    }
}
