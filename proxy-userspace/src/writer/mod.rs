//! Brings the Service maps to a plan, in an order that lets no packet see half an update.
//!
//! The writer's picture of the maps changes only after a write has succeeded. So any write may
//! fail, and the process may die after any, and the next pass finishes the work.

mod adopt;
mod frontends;
mod port;
mod store;

use std::collections::{BTreeMap, HashMap};

use proxy_common::ServiceId;
pub use store::{Entry, FrontendAddress, Key, Store};

use self::{
    frontends::Frontends,
    port::{Garbage, Port},
};
use crate::{
    model::ObjectName,
    plan::{PortKey, PortPlan, ServicePlan},
};

pub struct Writer<S> {
    store: S,
    services: HashMap<ObjectName, BTreeMap<PortKey, Port>>,
    frontends: Frontends,
    /// The entries of ports that are gone, kept until no frontend leads to them.
    retiring: Vec<(ServiceId, Vec<Key>)>,
    garbage: Garbage,
    /// Ids count up, so that a flow's id never comes to mean another Service.
    last_id: ServiceId,
    size: Size,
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
    pub services: Vec<ObjectName>,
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

    /// Backends go in before the frontends that lead to them, and come out after. A frontend that
    /// moves between the Services of one pass is never without one.
    pub fn apply(
        &mut self,
        plans: impl IntoIterator<Item = (ObjectName, ServicePlan)>,
    ) -> Result<(), Unfinished> {
        let mut services = Vec::new();
        let mut cause = None;
        for (name, plan) in plans {
            if let Err(error) = self.apply_service(&name, &plan) {
                cause.get_or_insert(error.context(format!("programming {name}")));
                services.push(name);
            }
        }
        let switched = self.frontends.write(&mut self.store);
        for (_, keys) in self
            .retiring
            .extract_if(.., |(id, _)| !self.frontends.still_lead_to(*id))
        {
            self.garbage.extend(keys);
        }
        let collected = self.garbage.collect(&mut self.store);
        match cause.or(switched.and(collected).err()) {
            Some(cause) => Err(Unfinished { services, cause }),
            None => Ok(()),
        }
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
                    result = result.and(port.update(&mut self.store, &mut self.garbage, port_plan));
                    port.claim(&mut self.frontends, name, plan.created, port_plan);
                    ports.insert(port_plan.key.clone(), port);
                }
                Err(error) => result = result.and(Err(error)),
            }
        }
        for port in old.into_values() {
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
