//! Brings the Service maps to a plan, in an order that lets no packet see half an update.
//!
//! The writer's picture of the maps changes only after a write has succeeded. So any write may
//! fail, and the process may die after any, and the next pass finishes the work.

mod adopt;
mod cluster_ips;
mod frontends;
mod garbage;
mod port;
mod ranges;
mod report;
mod store;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    mem,
};

use ipnet::IpNet;
use proxy_common::ServiceId;

use self::{
    cluster_ips::ClusterIps, frontends::Frontends, garbage::Garbage, port::Port, ranges::Ranges,
};
pub use self::{
    report::{Conflict, Report},
    store::{Entry, FrontendAddress, Key, RangeOwner, Store},
};
use crate::{
    model::ObjectName,
    plan::{PortKey, PortPlan, ServicePlan},
};

pub struct Writer<S> {
    store: S,
    services: HashMap<ObjectName, BTreeMap<PortKey, Port>>,
    frontends: Frontends,
    cluster_ips: ClusterIps,
    ranges: Ranges,
    /// The entries of ports that are gone, kept until no frontend leads to them.
    retiring: Vec<(ServiceId, Vec<Key>)>,
    garbage: Garbage,
    /// Ids count up, so that a flow's id never comes to mean another Service.
    last_id: ServiceId,
    size: Size,
    report: Report,
}

/// How much is programmed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Size {
    pub ports: usize,
    pub backends: usize,
}

/// A pass that did not finish. Applying the plans of `services` again takes up all of it.
#[derive(Debug)]
pub struct Unfinished {
    pub services: BTreeSet<ObjectName>,
    /// The first thing that went wrong.
    pub cause: anyhow::Error,
}

impl<S: Store> Writer<S> {
    /// Every Service in the maps. After [`Self::adopt`], the first pass must cover all of them.
    pub fn services(&self) -> impl Iterator<Item = &ObjectName> {
        self.services.keys()
    }

    pub fn size(&self) -> Size {
        self.size
    }

    /// What has happened since the last call. The first also has the destinations that were adopted.
    pub fn take_report(&mut self) -> Report {
        mem::take(&mut self.report)
    }

    /// For the next pass to write. Until the first call, those that were adopted stay.
    pub fn set_service_cidrs(&mut self, ranges: BTreeSet<IpNet>) {
        self.ranges.want(RangeOwner::ServiceCidrs, ranges);
    }

    /// Backends and ranges go in before the frontends that lead to them, and come out after. A
    /// frontend that moves between the Services of one pass is never without one.
    pub fn apply(
        &mut self,
        plans: impl IntoIterator<Item = (ObjectName, ServicePlan)>,
    ) -> Result<(), Unfinished> {
        let mut services = BTreeSet::new();
        let mut result = Ok(());
        for (name, plan) in plans {
            self.cluster_ips.claim(&name, &plan.cluster_ips);
            if let Err(error) = self.apply_service(&name, &plan) {
                result = result.and(Err(error.context(format!("programming {name}"))));
                services.insert(name);
            }
        }
        let switched = self.write_addresses(&mut services);
        let cleared = self.clear_away();
        (result.and(switched).and(cleared)).map_err(|cause| Unfinished { services, cause })
    }

    /// Adds to `unfinished` the Services that are left without a frontend.
    fn write_addresses(&mut self, unfinished: &mut BTreeSet<ObjectName>) -> anyhow::Result<()> {
        let (store, report) = (&mut self.store, &mut self.report);
        let released = self.cluster_ips.release(store, report);
        let switched = (self.frontends).write(store, report, |address| {
            self.cluster_ips.awaits_release(address)
        });
        unfinished.extend(self.frontends.waiting().cloned());
        let taken = self.cluster_ips.take(store, report, unfinished);
        // Last, since they drop what goes to another proxy's address until that has its entry.
        let guarded = released.and_then(|()| self.ranges.fill(store, RangeOwner::ServiceCidrs));
        guarded.and(switched).and(taken)
    }

    /// Deletes what no frontend leads to any more.
    fn clear_away(&mut self) -> anyhow::Result<()> {
        let in_use = self.frontends.stale_targets();
        let pruned = self.ranges.prune(
            &mut self.store,
            |owner| matches!(owner, RangeOwner::LoadBalancer(id) if in_use.contains(&id)),
        );
        for (_, keys) in self.retiring.extract_if(.., |(id, _)| !in_use.contains(id)) {
            self.garbage.extend(keys);
        }
        pruned.and(self.garbage.collect(&mut self.store))
    }

    fn apply_service(&mut self, name: &ObjectName, plan: &ServicePlan) -> anyhow::Result<()> {
        let mut old = self.services.remove(name).unwrap_or_default();
        self.size.ports -= old.len();
        self.size.backends -= old.values().map(Port::backend_count).sum::<usize>();

        let mut ports = BTreeMap::new();
        let mut result = Ok(());
        for port_plan in &plan.ports {
            let known = old.remove(&port_plan.key);
            match known.map_or_else(|| self.add_port(name, port_plan), Ok) {
                Ok(mut port) => {
                    let clients = RangeOwner::LoadBalancer(port.id);
                    self.ranges.want(
                        clients,
                        port_plan.load_balancer_clients.clone().unwrap_or_default(),
                    );
                    let filled = self.ranges.fill(&mut self.store, clients);
                    let updated = port.update(&mut self.store, &mut self.garbage, port_plan);
                    port.claim(
                        &mut self.frontends,
                        name,
                        plan.created,
                        port_plan,
                        filled.is_ok(),
                    );
                    result = result.and(filled).and(updated);
                    ports.insert(port_plan.key.clone(), port);
                }
                Err(error) => result = result.and(Err(error)),
            }
        }
        for port in old.into_values() {
            self.ranges
                .want(RangeOwner::LoadBalancer(port.id), BTreeSet::new());
            self.retiring.push(port.retire(&mut self.frontends));
        }

        self.size.ports += ports.len();
        self.size.backends += ports.values().map(Port::backend_count).sum::<usize>();
        if !ports.is_empty() {
            self.services.insert(name.clone(), ports);
        }
        result
    }

    fn add_port(&mut self, name: &ObjectName, plan: &PortPlan) -> anyhow::Result<Port> {
        let id = ServiceId(
            self.last_id
                .0
                .checked_add(1)
                .ok_or_else(|| anyhow::anyhow!("every Service id has been used"))?,
        );
        self.store
            .put(&Entry::Name(id, name.clone(), plan.key.clone()))?;
        self.last_id = id;
        Ok(Port::new(id, plan.key.family))
    }
}

#[cfg(test)]
mod tests;
