//! Turns the watch of one kind into model events.

use std::{fmt::Debug, mem, pin::pin, time::Instant};

use futures::StreamExt;
use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};
use kube::{
    Api, Resource,
    runtime::{utils::Backoff, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc::Sender, time};
use tracing::{debug, info, warn};

use super::error_log::ErrorLog;
use crate::{
    model::{self, Event, ObjectName},
    source::{
        strip::{self, Flaws},
        text::OneLine,
    },
};

/// The status by which the API server asks for a fresh list, which is routine.
const GONE: u16 = 410;

/// A Kubernetes kind, and how the model hears of it.
pub(super) trait Watched:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
    type Stripped: Send;

    fn strip(&self, flaws: &mut Flaws) -> Option<Self::Stripped>;
    fn upserted(object: Self::Stripped) -> Event;
    fn deleted(name: ObjectName) -> Event;
    fn listed(objects: Vec<Self::Stripped>) -> Event;
}

/// Lists and watches with backoff, until `events` is closed.
pub(super) async fn follow<K: Watched>(
    api: Api<K>,
    config: watcher::Config,
    events: &Sender<Event>,
) {
    let kind = K::kind(&());
    let mut stream = pin!(watcher(api, config));
    // Not the stream's own `default_backoff`: that starts over with each attempt to list, and so
    // never slows down while listing fails.
    let mut backoff = watcher::DefaultBackoff::default();
    let mut errors = ErrorLog::new(&kind);
    let mut listing = Vec::new();
    while let Some(next) = stream.next().await {
        match next {
            Ok(change) => {
                if let Some(event) = translate(change, &mut listing) {
                    errors.succeeded();
                    backoff.reset();
                    if events.send(event).await.is_err() {
                        return;
                    }
                }
                continue;
            }
            Err(watcher::Error::WatchError(status)) if status.code == GONE => {
                debug!(%kind, "the watch expired; listing again");
                backoff.reset();
            }
            Err(error) => errors.failed(&error, Instant::now()),
        }
        time::sleep(backoff.next().expect("the backoff has no end")).await;
    }
}

/// Holds a list back in `listing` until it is whole, so that one that breaks off removes nothing.
fn translate<K: Watched>(
    change: watcher::Event<K>,
    listing: &mut Vec<K::Stripped>,
) -> Option<Event> {
    let deleted = |object: &K| K::deleted(strip::object_name(object.meta()));
    match change {
        watcher::Event::Init => listing.clear(),
        watcher::Event::InitApply(object) => listing.extend(strip_and_warn(&object)),
        watcher::Event::InitDone => {
            info!(kind = %K::kind(&()), count = listing.len(), "listed");
            return Some(K::listed(mem::take(listing)));
        }
        watcher::Event::Apply(object) => {
            return Some(strip_and_warn(&object).map_or_else(|| deleted(&object), K::upserted));
        }
        watcher::Event::Delete(object) => return Some(deleted(&object)),
    }
    None
}

/// Logs one line per object, however many flaws it has.
fn strip_and_warn<K: Watched>(object: &K) -> Option<K::Stripped> {
    let mut flaws = Flaws::default();
    let stripped = object.strip(&mut flaws);
    if let Some(first) = flaws.0.first() {
        warn!(
            kind = %K::kind(&()),
            name = %OneLine(strip::object_name(object.meta())),
            field = first.field,
            cause = %OneLine(&first.kind),
            parts = flaws.0.len(),
            "part of an object cannot be served"
        );
    }
    stripped
}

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

#[cfg(test)]
mod tests {
    use serde_json::json;
    use watcher::Event::{Apply, Init, InitApply, InitDone};

    use super::*;

    fn service(name: &str, cluster_ip: &str) -> core::Service {
        let object = json!({"metadata": {"name": name}, "spec": {"clusterIP": cluster_ip}});
        serde_json::from_value(object).unwrap()
    }

    #[test]
    fn a_list_that_breaks_off_is_never_reported() {
        let changes = [
            Init,
            InitApply(service("stale", "10.96.0.1")),
            Init,
            InitApply(service("fresh", "10.96.0.2")),
            InitDone,
        ];
        let mut listing = Vec::new();
        let events: Vec<_> = (changes.into_iter())
            .filter_map(|change| translate(change, &mut listing))
            .collect();

        let [Event::ServicesListed(services)] = events.as_slice() else {
            panic!("expected one list, got {events:?}");
        };
        let names: Vec<_> = services.iter().map(|service| &*service.name.name).collect();
        assert_eq!(names, ["fresh"]);
    }

    #[test]
    fn a_service_that_stops_being_served_is_deleted() {
        assert_eq!(
            translate(Apply(service("web", "None")), &mut Vec::new()),
            Some(Event::ServiceDeleted(ObjectName::new("default", "web")))
        );
    }
}
