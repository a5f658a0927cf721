//! What a source tells the model.

use super::{EndpointSlice, Node, ObjectName, Service};

/// One step from one consistent view of the cluster to the next.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    ServiceUpserted(Service),
    /// The Service is gone, or is no longer one that shunt serves.
    ServiceDeleted(ObjectName),
    /// Every Service there is. Any other is gone.
    ServicesListed(Vec<Service>),
    SliceUpserted(EndpointSlice),
    /// The slice is gone, or is no longer one that shunt reads.
    SliceDeleted(ObjectName),
    /// Every slice there is. Any other is gone.
    SlicesListed(Vec<EndpointSlice>),
    /// This node's Node, or `None` where there is no such object.
    Node(Option<Node>),
    /// All kinds at once, so that no plan pairs new Services with old slices.
    Snapshot(Snapshot),
}

/// The whole cluster at one moment.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Snapshot {
    pub services: Vec<Service>,
    pub slices: Vec<EndpointSlice>,
    pub node: Option<Node>,
}
