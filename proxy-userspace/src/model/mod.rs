//! The cluster as shunt sees it, stripped of everything that does not steer a packet.

mod cluster;
mod event;
mod name;
mod objects;

pub use cluster::Cluster;
pub use event::{Event, Snapshot};
pub use name::ObjectName;
pub use objects::{Endpoint, EndpointSlice, Node, Service, ServicePort, SlicePort};
