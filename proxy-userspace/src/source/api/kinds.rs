//! The kinds that are watched, and the events of each.

use k8s_openapi::api::{
    core::v1 as core, discovery::v1 as discovery, networking::v1 as networking,
};
use tracing::warn;

use super::watch::Watched;
use crate::{
    model::{self, Event, ObjectName},
    source::strip::{self, Flaws},
};

impl Watched for core::Service {
    type Stripped = model::Service;

    fn strip(&self, flaws: &mut Flaws) -> Option<model::Service> {
        strip::service(self, flaws)
    }

    fn upserted(service: model::Service) -> Event {
        Event::ServiceUpserted(service)
    }

    fn deleted(name: ObjectName) -> Event {
        Event::ServiceDeleted(name)
    }

    fn listed(services: Vec<model::Service>) -> Event {
        Event::ServicesListed(services)
    }
}

impl Watched for discovery::EndpointSlice {
    type Stripped = model::EndpointSlice;

    fn strip(&self, flaws: &mut Flaws) -> Option<model::EndpointSlice> {
        strip::slice(self, flaws)
    }

    fn upserted(slice: model::EndpointSlice) -> Event {
        Event::SliceUpserted(slice)
    }

    fn deleted(name: ObjectName) -> Event {
        Event::SliceDeleted(name)
    }

    fn listed(slices: Vec<model::EndpointSlice>) -> Event {
        Event::SlicesListed(slices)
    }
}

/// The field selector lets only this node's Node through.
impl Watched for core::Node {
    type Stripped = model::Node;

    fn strip(&self, flaws: &mut Flaws) -> Option<model::Node> {
        Some(strip::node(self, flaws))
    }

    fn upserted(node: model::Node) -> Event {
        Event::Node(Some(node))
    }

    fn deleted(_: ObjectName) -> Event {
        warn!("this node's Node was deleted");
        Event::Node(None)
    }

    fn listed(mut nodes: Vec<model::Node>) -> Event {
        if nodes.is_empty() {
            warn!("no Node has this node's name; check --hostname-override");
        }
        Event::Node(nodes.pop())
    }
}

impl Watched for networking::ServiceCIDR {
    type Stripped = model::ServiceCidr;
    const IS_OPTIONAL: bool = true;

    fn strip(&self, flaws: &mut Flaws) -> Option<model::ServiceCidr> {
        Some(strip::service_cidr(self, flaws))
    }

    fn upserted(service_cidr: model::ServiceCidr) -> Event {
        Event::ServiceCidrUpserted(service_cidr)
    }

    fn deleted(name: ObjectName) -> Event {
        Event::ServiceCidrDeleted(name)
    }

    fn listed(service_cidrs: Vec<model::ServiceCidr>) -> Event {
        Event::ServiceCidrsListed(service_cidrs)
    }
}
