//! The Service maps: a frontend names a Service port, which names its current backend list.

use crate::{Address, Endpoint, Protocol};

/// One port of one Service in one IP family, for as long as it exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct ServiceId(pub u32);

impl ServiceId {
    pub const NONE: Self = Self(0);
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct FrontendKey<A> {
    /// Unspecified for a NodePort, which is served on every address of the node.
    pub address: A,
    pub port: u16,
    pub protocol: Protocol,
    padding: [u8; 5],
}

impl<A: Address> FrontendKey<A> {
    pub fn new(address: A, port: u16, protocol: Protocol) -> Self {
        Self {
            address,
            port,
            protocol,
            padding: [0; 5],
        }
    }

    pub fn node_port(port: u16, protocol: Protocol) -> Self {
        Self::new(A::UNSPECIFIED, port, protocol)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(u32)]
pub enum FrontendKind {
    ClusterIp,
    NodePort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Frontend {
    pub service: ServiceId,
    pub kind: FrontendKind,
}

/// Writing this switches every frontend of the Service port to another backend list at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Service {
    pub generation: u32,
    pub backends: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct BackendKey {
    pub service: ServiceId,
    pub generation: u32,
    pub slot: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Backend<A> {
    pub address: A,
    pub port: u16,
    /// Whether the endpoint is on this node.
    pub local: bool,
    padding: [u8; 5],
}

impl<A: Address> Backend<A> {
    pub fn new(address: A, port: u16, local: bool) -> Self {
        Self {
            address,
            port,
            local,
            padding: [0; 5],
        }
    }

    pub fn endpoint(&self) -> Endpoint<A> {
        Endpoint {
            address: self.address,
            port: self.port,
        }
    }
}

/// Present while UDP flows of the Service port may stay with this backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct ServingKey<A> {
    pub address: A,
    pub service: ServiceId,
    pub port: u16,
    padding: u16,
}

impl<A: Address> ServingKey<A> {
    pub fn new(service: ServiceId, backend: Endpoint<A>) -> Self {
        Self {
            address: backend.address,
            service,
            port: backend.port,
            padding: 0,
        }
    }
}

/// A Kubernetes name, ended by a zero. The build marks `i8` as a character for bpftool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Label {
    text: [i8; 64],
}

impl Label {
    /// `None` past Kubernetes' limit of 63 bytes, or if the name holds a zero.
    pub fn new(name: &str) -> Option<Self> {
        let mut text = [0; 64];
        if name.len() >= text.len() || name.contains('\0') {
            return None;
        }
        for (character, byte) in text.iter_mut().zip(name.bytes()) {
            *character = byte.cast_signed();
        }
        Some(Self { text })
    }

    pub fn bytes(&self) -> impl Iterator<Item = u8> {
        self.text
            .into_iter()
            .map(i8::cast_unsigned)
            .take_while(|&byte| byte != 0)
    }
}

/// What a [`ServiceId`] stands for. The programs never read it; people and the next agent do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct ServiceName {
    pub namespace: Label,
    pub name: Label,
    pub port_name: Label,
    pub protocol: Protocol,
    pub ipv6: bool,
}

const _: () = {
    use crate::{Ipv4, Ipv6};
    assert!(size_of::<FrontendKey<Ipv4>>() == 12 && size_of::<FrontendKey<Ipv6>>() == 24);
    assert!(size_of::<Backend<Ipv4>>() == 12 && size_of::<Backend<Ipv6>>() == 24);
    assert!(size_of::<ServingKey<Ipv4>>() == 12 && size_of::<ServingKey<Ipv6>>() == 24);
};
