//! What the data path should do for one Service.

use std::{
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use proxy_common::Protocol;

/// A Service that is gone or skipped has the default plan, without ports.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ServicePlan {
    /// Creation time in Unix seconds. Of two Services that claim one frontend, the older wins.
    pub created: i64,
    /// Sorted by key, each key once.
    pub ports: Vec<PortPlan>,
}

/// One port of a Service in one IP family. All its addresses are of that family.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PortPlan {
    pub key: PortKey,
    pub frontends: Vec<Frontend>,
    /// What new flows choose from. Sorted, each address once.
    pub backends: Vec<Backend>,
    /// Where open UDP flows may stay: `backends`, and every other endpoint that still serves.
    /// Sorted, each address once. Empty for TCP, whose connections always stay.
    pub serving: Vec<SocketAddr>,
}

/// Tells the ports of one Service apart.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PortKey {
    /// Empty for a Service's only port, where it has no name.
    pub name: Arc<str>,
    pub protocol: Protocol,
    pub family: IpFamily,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum IpFamily {
    V4,
    V6,
}

impl IpFamily {
    pub fn of(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }
}

/// What a client dials.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Frontend {
    ClusterIp(SocketAddr),
    /// This port on every address of the node.
    NodePort(u16),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Backend {
    pub address: SocketAddr,
    /// Whether the endpoint's `nodeName` is this node's.
    pub local: bool,
}
