//! One Service port in the maps.

use std::{
    collections::{BTreeSet, VecDeque},
    net::SocketAddr,
};

use proxy_common::{BackendKey, Service, ServiceId};

use super::{
    Entry, FrontendAddress, Key, Store,
    frontends::{Claim, Frontends},
};
use crate::{
    model::ObjectName,
    plan::{Backend, IpFamily, PortPlan},
};

pub(super) struct Port {
    pub id: ServiceId,
    pub family: IpFamily,
    /// The list that packets see, if one has been written.
    pub current: Option<Service>,
    pub backends: Vec<Backend>,
    /// The highest that any entry may still carry.
    pub last_generation: u32,
    pub serving: BTreeSet<SocketAddr>,
    claimed: Vec<(FrontendAddress, Claim)>,
}

/// Entries that nothing leads to any more, to be deleted in order.
#[derive(Default)]
pub(super) struct Garbage(VecDeque<Key>);

impl Garbage {
    pub fn extend(&mut self, keys: impl IntoIterator<Item = Key>) {
        self.0.extend(keys);
    }

    pub fn collect(&mut self, store: &mut impl Store) -> anyhow::Result<()> {
        while let Some(&key) = self.0.front() {
            store.delete(key)?;
            self.0.pop_front();
        }
        Ok(())
    }
}

impl Port {
    pub fn new(id: ServiceId, family: IpFamily) -> Self {
        Self {
            id,
            family,
            current: None,
            backends: Vec::new(),
            last_generation: 0,
            serving: BTreeSet::new(),
            claimed: Vec::new(),
        }
    }

    pub fn backend_count(&self) -> usize {
        self.backends.len()
    }

    /// Whichever list a packet chooses from, its backends are in the serving set.
    pub fn update(
        &mut self,
        store: &mut impl Store,
        garbage: &mut Garbage,
        plan: &PortPlan,
    ) -> anyhow::Result<()> {
        for &backend in &plan.serving {
            if !self.serving.contains(&backend) {
                store.put(&Entry::Serving(self.id, backend))?;
                self.serving.insert(backend);
            }
        }
        let is_whole = self
            .current
            .is_some_and(|current| current.cluster_backends as usize == self.backends.len());
        if !is_whole || self.backends != plan.backends {
            let switched = self.switch_list(store, garbage, &plan.backends);
            // At once, so that the next Service has the room. What is left shows at the pass's end.
            _ = garbage.collect(store);
            switched?;
        }
        let gone: Vec<_> = self
            .serving
            .iter()
            .filter(|backend| plan.serving.binary_search(backend).is_err())
            .copied()
            .collect();
        for backend in gone {
            store.delete(Key::Serving(self.id, backend))?;
            self.serving.remove(&backend);
        }
        Ok(())
    }

    /// Writes the new list beside the old, and switches in one write.
    fn switch_list(
        &mut self,
        store: &mut impl Store,
        garbage: &mut Garbage,
        backends: &[Backend],
    ) -> anyhow::Result<()> {
        self.last_generation = self.last_generation.wrapping_add(1);
        let mut list = Service {
            generation: self.last_generation,
            ..Service::default()
        };
        let written = backends
            .iter()
            .try_for_each(|&backend| {
                let key = BackendKey {
                    service: self.id,
                    generation: list.generation,
                    slot: list.cluster_backends,
                };
                store
                    .put(&Entry::Backend(key, backend))
                    .inspect(|()| list.cluster_backends += 1)
            })
            .and_then(|()| store.put(&Entry::Service(self.id, list)));
        let unused = if written.is_ok() {
            self.backends = backends.to_vec();
            self.current.replace(list)
        } else {
            Some(list)
        };
        garbage.extend(self.list_keys(unused));
        written
    }

    fn list_keys(&self, list: Option<Service>) -> impl Iterator<Item = Key> {
        list.into_iter().flat_map(
            move |Service {
                      generation,
                      cluster_backends: backends,
                      ..
                  }| {
                (0..backends).map(move |slot| {
                    Key::Backend(
                        BackendKey {
                            service: self.id,
                            generation,
                            slot,
                        },
                        self.family,
                    )
                })
            },
        )
    }

    /// Asks for the plan's frontends, once there is a list for them to lead to.
    pub fn claim(
        &mut self,
        frontends: &mut Frontends,
        service: &ObjectName,
        created: i64,
        plan: &PortPlan,
    ) {
        let claims = plan
            .frontends
            .iter()
            .filter(|_| self.current.is_some())
            .map(|&frontend| {
                let (address, kind) = FrontendAddress::of(frontend, &plan.key);
                (
                    address,
                    Claim {
                        kind,
                        created,
                        service: service.clone(),
                        port: plan.key.name.clone(),
                        id: self.id,
                    },
                )
            });
        let claims: Vec<_> = claims.collect();
        if claims != self.claimed {
            frontends.withdraw(&self.claimed);
            frontends.claim(&claims);
            self.claimed = claims;
        }
    }

    /// Gives up the frontends, and returns the port's entries in the order of deleting. The name
    /// goes last, so that a person reading the maps can tell whose the others are.
    pub fn retire(self, frontends: &mut Frontends) -> (ServiceId, Vec<Key>) {
        frontends.withdraw(&self.claimed);
        let serving = self
            .serving
            .iter()
            .map(|&backend| Key::Serving(self.id, backend));
        let keys = serving
            .chain([Key::Service(self.id)])
            .chain(self.list_keys(self.current))
            .chain([Key::Name(self.id)]);
        (self.id, keys.collect())
    }
}
