//! The loop from events to map writes.

use std::{collections::BTreeSet, mem, sync::Arc, time::Duration};

use tokio::{
    sync::{mpsc, watch},
    time::{Instant, sleep_until},
};
use tracing::{debug, error, info};

use super::Metrics;
use crate::{
    dataplane::{Pins, ServiceMaps},
    model::{Cluster, Event, ObjectName},
    plan::plan_service,
    writer::Writer,
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub struct Services {
    pub cluster: Cluster,
    pub writer: Writer<ServiceMaps>,
    pub pins: Arc<Pins>,
    pub metrics: Arc<Metrics>,
    pub serving: watch::Sender<bool>,
    pub node: crate::node::NodeHandle,
}

impl Services {
    /// Writes each change at once. Events that arrive during a write make up the next one.
    pub async fn follow(mut self, mut events: mpsc::Receiver<Event>) -> anyhow::Result<()> {
        self.metrics.set_size(self.writer.size());
        if self.pins.is_synced() {
            info!(
                ports = self.writer.size().ports,
                "adopted the Services that were being served"
            );
            self.serving.send_replace(true);
        }
        // What was adopted may have been deleted while no agent ran.
        let mut due: BTreeSet<ObjectName> = self.writer.services().cloned().collect();
        let mut is_synced = false;
        let mut retry: Option<(Instant, Duration)> = None;
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                count = events.recv_many(&mut batch, usize::MAX) => if count == 0 { return Ok(()) },
                () = sleep_until(retry.map_or_else(Instant::now, |(at, _)| at)), if retry.is_some() => {}
            }
            batch.drain(..).for_each(|event| self.cluster.apply(event));
            let object = Some(crate::node::NodeObject {
                addresses: self.cluster.node_addresses().to_vec(),
                pod_cidrs: Vec::new(),
            });
            if *self.node.object.borrow() != object {
                self.node.object.send_replace(object);
            }
            if !self.cluster.is_complete() {
                continue;
            }

            due.extend(self.cluster.take_changed());
            retry = if self.write(&mut due) {
                None
            } else {
                let delay = retry.map_or(FIRST_RETRY, |(_, delay)| LAST_RETRY.min(delay * 2));
                Some((Instant::now() + delay, delay))
            };
            if !mem::replace(&mut is_synced, true) {
                self.pins.mark_synced()?;
                self.serving.send_replace(true);
                info!(
                    ports = self.writer.size().ports,
                    backends = self.writer.size().backends,
                    "serving"
                );
            }
        }
    }

    /// Leaves in `due` the Services that must be tried again, and says whether all was written.
    fn write(&mut self, due: &mut BTreeSet<ObjectName>) -> bool {
        let result = self.writer.apply(mem::take(due).into_iter().map(|name| {
            let plan = plan_service(&self.cluster, &name);
            debug!(service = %name, ports = plan.ports.len(), "writing");
            (name, plan)
        }));
        self.metrics.set_size(self.writer.size());
        let Err(unfinished) = result else { return true };
        error!(
            services = unfinished.services.len(),
            "{:#}; trying again", unfinished.cause
        );
        self.metrics.count_failed_write();
        due.extend(unfinished.services);
        false
    }
}
