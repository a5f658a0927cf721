//! Turns the watch of one kind into model events.

use std::{
    fmt::Debug,
    mem,
    pin::pin,
    time::{Duration, Instant},
};

use futures::StreamExt;
use kube::{
    Api, Resource,
    runtime::{utils::Backoff, watcher},
};
use serde::de::DeserializeOwned;
use tokio::{sync::mpsc::Sender, time};
use tracing::{debug, info, warn};

use super::error_log::ErrorLog;
use crate::{
    model::{Event, ObjectName},
    source::{
        strip::{self, Flaws},
        text::OneLine,
    },
};

/// The status by which the API server asks for a fresh list, which is routine.
const GONE: u16 = 410;
const FORBIDDEN: u16 = 403;
const NOT_FOUND: u16 = 404;
/// How often to ask again for an optional kind that is not offered.
const ASK_AGAIN_AFTER: Duration = Duration::from_mins(1);

/// A Kubernetes kind, and how the model hears of it.
pub(super) trait Watched:
    Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static
{
    type Stripped: Send;
    /// Whether a cluster may lack the kind, or keep it from shunt.
    const IS_OPTIONAL: bool = false;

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
    let (mut has_reported, mut is_withheld) = (false, false);
    while let Some(next) = stream.next().await {
        match next {
            Ok(change) => {
                if let Some(event) = translate(change, &mut listing) {
                    (has_reported, is_withheld) = (true, false);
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
            Err(error)
                if K::IS_OPTIONAL && matches!(status_of(&error), Some(FORBIDDEN | NOT_FOUND)) =>
            {
                if !mem::replace(&mut is_withheld, true) {
                    info!(%kind, error = %OneLine(&error), "the API server does not offer this kind; going without");
                }
                // An earlier list stands, since a restarting API server forbids everything at first.
                if !mem::replace(&mut has_reported, true) {
                    _ = events.send(K::listed(Vec::new())).await;
                }
                time::sleep(ASK_AGAIN_AFTER).await;
            }
            Err(error) => errors.failed(&error, Instant::now()),
        }
        time::sleep(backoff.next().expect("the backoff has no end")).await;
    }
}

fn status_of(error: &watcher::Error) -> Option<u16> {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchFailed(kube::Error::Api(status))
        | watcher::Error::WatchError(status) => Some(status.code),
        _ => None,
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

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1 as core;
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
