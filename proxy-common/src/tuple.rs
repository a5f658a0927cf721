//! The addresses and ports of a packet, and the keys that flows are found by.

use crate::{Address, Protocol};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Endpoint<A> {
    pub address: A,
    pub port: u16,
}

impl<A: Address> Endpoint<A> {
    pub fn precedes(self, other: Self) -> bool {
        if self.address == other.address {
            self.port < other.port
        } else {
            self.address.precedes(other.address)
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Tuple<A> {
    pub source: Endpoint<A>,
    pub destination: Endpoint<A>,
}

impl<A: Address> Tuple<A> {
    #[must_use]
    pub fn reversed(self) -> Self {
        Self {
            source: self.destination,
            destination: self.source,
        }
    }
}

/// Where a tuple is seen. One tuple can belong to one flow on the wire and to another in the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(u8)]
pub enum Side {
    /// As a packet arrives from a device, before ingress has changed it.
    Wire,
    /// As the node's stack sees it, and so as it reaches egress.
    Stack,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct FlowKey<A> {
    pub source: A,
    pub destination: A,
    pub source_port: u16,
    pub destination_port: u16,
    pub protocol: Protocol,
    pub side: Side,
    padding: u16,
}

impl<A: Address> FlowKey<A> {
    /// A stack key serves both directions, so its ends are put in order.
    pub fn new(side: Side, protocol: Protocol, tuple: Tuple<A>) -> Self {
        let swap = side == Side::Stack && tuple.destination.precedes(tuple.source);
        let Tuple {
            source,
            destination,
        } = if swap { tuple.reversed() } else { tuple };
        Self {
            source: source.address,
            destination: destination.address,
            source_port: source.port,
            destination_port: destination.port,
            protocol,
            side,
            padding: 0,
        }
    }
}

const _: () =
    assert!(size_of::<FlowKey<crate::Ipv4>>() == 16 && size_of::<FlowKey<crate::Ipv6>>() == 40);
