//! What the programs know of the node: its devices and its settings.

use crate::{Address, Ipv4, Ipv6, PortPool};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C, align(2))]
pub struct Mac {
    pub octets: [u8; 6],
}

impl Mac {
    pub const NONE: Self = Self { octets: [0; 6] };
}

/// What is behind a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(u8)]
pub enum Facing {
    /// A veth whose other end is in a pod.
    Pod,
    /// An uplink or a tunnel: whatever it leads to is not on this node.
    Network,
    /// Anything else, which may lead to pods on this node.
    Other,
}

/// Stored under the device's index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Device {
    /// The source for IPv6 flows that are masqueraded out of this device.
    pub source_v6: Ipv6,
    /// The same for IPv4.
    pub source_v4: Ipv4,
    /// The device that routes name for this one: its bridge, or else itself.
    pub routed_as: u32,
    /// Of the `routed_as` device.
    pub mac: Mac,
    pub facing: Facing,
    /// Whether XDP may send from this device.
    pub xdp: bool,
}

/// One per IP family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Settings<A> {
    pub pod_network: A,
    pub pod_mask: A,
    pub source_ports: PortPool,
    /// Whether `pod_network` is known. Without it, no ClusterIP flow is masqueraded for its origin.
    pub detects_pods: bool,
    pub padding: [u8; 7],
}

impl<A: Address> Settings<A> {
    /// Whether a ClusterIP's reply to this client might not come back through the node by itself.
    pub fn is_outsider(&self, client: A) -> bool {
        self.detects_pods && client.masked(self.pod_mask) != self.pod_network
    }
}

const _: () = assert!(size_of::<Device>() == 32 && size_of::<Settings<Ipv6>>() == 48);
