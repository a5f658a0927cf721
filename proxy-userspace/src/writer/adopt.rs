//! Taking over the maps as an earlier agent left them, at whatever point it stopped.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
};

use proxy_common::{BackendKey, Service, ServiceId, Serving};

use super::{
    ClusterIps, Entry, Frontends, Garbage, Key, Port, RangeOwner, Ranges, Report, Size, Store,
    Writer, port::list_length,
};
use crate::{
    model::ObjectName,
    plan::{Backend, PortKey},
};

/// All entries that carry one id.
#[derive(Default)]
struct Found {
    name: Option<(ObjectName, PortKey)>,
    current: Option<Service>,
    backends: Vec<(BackendKey, Backend)>,
    serving: BTreeMap<SocketAddr, Serving>,
}

impl<S: Store> Writer<S> {
    /// Reads the maps, and changes nothing in them.
    pub fn adopt(store: S) -> anyhow::Result<Self> {
        let mut frontends = Frontends::default();
        let (mut cluster_ips, mut ranges) = (ClusterIps::default(), Ranges::default());
        let mut report = Report::default();
        let mut by_id = BTreeMap::<ServiceId, Found>::new();
        for entry in store.entries()? {
            match entry {
                Entry::Name(id, service, port) => {
                    by_id.entry(id).or_default().name = Some((service, port));
                }
                Entry::Service(id, service) => by_id.entry(id).or_default().current = Some(service),
                Entry::Backend(key, backend) => by_id
                    .entry(key.service)
                    .or_default()
                    .backends
                    .push((key, backend)),
                Entry::Serving(id, backend, serving) => {
                    by_id
                        .entry(id)
                        .or_default()
                        .serving
                        .insert(backend, serving);
                }
                Entry::Frontend(address, frontend) => {
                    frontends.adopt(address, frontend, &mut report);
                }
                Entry::ClusterIp(address, owner) => cluster_ips.adopt(address, owner, &mut report),
                Entry::Range(owner, range) => {
                    if let RangeOwner::LoadBalancer(id) = owner {
                        // Its id must not be given out again, even if nothing else is left of it.
                        by_id.entry(id).or_default();
                    }
                    ranges.adopt(owner, range);
                }
            }
        }
        let mut writer = Self {
            store,
            services: HashMap::new(),
            frontends,
            cluster_ips,
            ranges,
            report,
            retiring: Vec::new(),
            garbage: Garbage::default(),
            last_id: by_id.keys().next_back().copied().unwrap_or(ServiceId::NONE),
            size: Size::default(),
        };
        // Newest first: a port that came back while it was being retired has two ids.
        for (id, found) in by_id.into_iter().rev() {
            writer.adopt_port(id, found);
        }
        Ok(writer)
    }

    fn adopt_port(&mut self, id: ServiceId, mut found: Found) {
        let backend_key =
            |&(key, backend): &(BackendKey, Backend)| Entry::Backend(key, backend).key();
        let is_taken = |(service, key): &(ObjectName, PortKey)| {
            self.services
                .get(service)
                .is_some_and(|ports| ports.contains_key(key))
        };
        let Some((service, key)) = found.name.filter(|name| !is_taken(name)) else {
            let serving = found
                .serving
                .into_keys()
                .map(|backend| Key::Serving(id, backend));
            let keys = serving
                .chain([Key::Service(id)])
                .chain(found.backends.iter().map(backend_key))
                .chain([Key::Name(id)]);
            self.retiring.push((id, keys.collect()));
            return;
        };

        let mut port = Port::new(id, key.family);
        port.current = found.current;
        port.serving = found.serving;
        let generations = found.backends.iter().map(|(key, _)| key.generation);
        port.last_generation = generations
            .chain(found.current.map(|list| list.generation))
            .max()
            .unwrap_or(0);
        found.backends.sort_by_key(|(key, _)| key.slot);
        for entry @ (key, backend) in &found.backends {
            if found.current.is_some_and(|list| {
                list.generation == key.generation && key.slot < list_length(list)
            }) {
                port.backends.push(*backend);
            } else {
                self.garbage.extend([backend_key(entry)]);
            }
        }
        self.size.ports += 1;
        self.size.backends += port.backend_count();
        self.services.entry(service).or_default().insert(key, port);
    }
}
