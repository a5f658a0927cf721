//! The loop from events to map writes.

use std::{
    collections::BTreeSet,
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use tokio::{
    sync::{mpsc, oneshot, watch},
    time::sleep_until,
};
use tracing::{debug, error, info, warn};

use super::{Health, Metrics, Prerequisites, health_checks::CheckUpdate};
use crate::{
    dataplane::{Pins, ServiceMaps},
    model::{Cluster, Event, Notice, ObjectName, Reason},
    node::NodeHandle,
    plan::plan_service,
    writer::{Conflict, Writer},
};

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(10);

pub struct Services {
    pub cluster: Cluster,
    pub prerequisites: Prerequisites,
    pub writer: Writer<ServiceMaps>,
    pub pins: Arc<Pins>,
    pub metrics: Arc<Metrics>,
    pub health: watch::Sender<Health>,
    pub health_checks: mpsc::UnboundedSender<Vec<CheckUpdate>>,
    pub notices: mpsc::Sender<Notice>,
    pub node: NodeHandle,
}

impl Services {
    /// Writes each change at once. Events that arrive during a write make up the next one.
    ///
    /// Nothing is written before `attached`: a request must not be translated before every device
    /// can restore its reply.
    pub async fn follow(
        mut self,
        mut events: mpsc::Receiver<Event>,
        mut attached: oneshot::Receiver<()>,
    ) -> anyhow::Result<()> {
        self.report();
        // What was adopted may have been deleted while no agent ran.
        let mut due: BTreeSet<ObjectName> = self.writer.services().cloned().collect();
        let (mut is_attached, mut is_synced) = (false, false);
        let mut retry: Option<(Instant, Duration)> = None;
        let mut batch = Vec::new();
        loop {
            tokio::select! {
                count = events.recv_many(&mut batch, usize::MAX) => if count == 0 { return Ok(()) },
                outcome = &mut attached, if !is_attached => {
                    if outcome.is_err() {
                        // The thread that failed gives the reason.
                        return std::future::pending().await;
                    }
                    is_attached = true;
                    self.serve_adopted();
                }
                () = sleep_until(retry.map_or_else(Instant::now, |(at, _)| at).into()), if retry.is_some() => {}
            }
            for event in batch.drain(..) {
                self.cluster.apply(event);
            }
            self.send_node_object();
            if !is_attached || !self.prerequisites.are_met(&self.cluster) {
                continue;
            }

            if !is_synced {
                // Who counts as a pod, and where NodePorts are, may depend on it.
                self.node.catch_up().await;
            }
            due.extend(self.cluster.take_changed());
            let is_finished = self.write(&mut due);
            retry = (!is_finished).then(|| {
                let delay = retry.map_or(FIRST_RETRY, |(_, delay)| LAST_RETRY.min(delay * 2));
                (Instant::now() + delay, delay)
            });
            if !mem::replace(&mut is_synced, true) {
                self.finish_first_pass().await?;
            }
            self.health
                .send_modify(|health| *health = health.after_pass(is_finished, Instant::now()));
        }
    }

    fn serve_adopted(&self) {
        if self.pins.is_synced() {
            info!(
                ports = self.writer.size().ports,
                "adopted the Services that were being served"
            );
            self.health.send_replace(Health::Current);
        }
    }

    fn send_node_object(&self) {
        let object = self.prerequisites.node_object(&self.cluster);
        if object.is_some() && *self.node.object.borrow() != object {
            self.node.object.send_replace(object);
        }
    }

    async fn finish_first_pass(&mut self) -> anyhow::Result<()> {
        self.pins.mark_synced()?;
        self.node.complete_destinations().await;
        let size = self.writer.size();
        info!(ports = size.ports, backends = size.backends, "serving");
        Ok(())
    }

    /// Leaves in `due` the Services that must be tried again, and says whether all was written.
    fn write(&mut self, due: &mut BTreeSet<ObjectName>) -> bool {
        if let Some(ranges) = self.cluster.guarded_ranges() {
            self.writer.set_service_cidrs(ranges);
        }
        let mut checks = Vec::new();
        let result = self.writer.apply(mem::take(due).into_iter().map(|name| {
            let mut plan = plan_service(&self.cluster, &name);
            debug!(service = %name, ports = plan.ports.len(), "writing");
            checks.push(CheckUpdate {
                service: name.clone(),
                uid: uid(&self.cluster, &name),
                check: plan.health_check.take(),
            });
            (name, plan)
        }));
        self.report();
        let is_finished = result.is_ok();
        if let Err(unfinished) = result {
            error!(
                services = unfinished.services.len(),
                "{:#}; trying again", unfinished.cause
            );
            self.metrics.count_failed_write();
            *due = unfinished.services;
        }
        // A load balancer must not hear of endpoints that the maps do not lead to yet.
        checks.retain(|update| !due.contains(&update.service));
        _ = self.health_checks.send(checks);
        is_finished
    }

    /// Passes on what the writer has done. No receiver can hold it up.
    fn report(&mut self) {
        self.metrics.set_size(self.writer.size());
        let report = self.writer.take_report();
        for change in report.destinations {
            _ = self.node.destinations.send(change);
        }
        for Conflict {
            frontend,
            winner,
            loser,
        } in report.conflicts
        {
            warn!(%frontend, served = %winner, unserved = %loser, "two Services claim one frontend");
            _ = self.notices.try_send(Notice {
                uid: uid(&self.cluster, &loser),
                service: loser,
                reason: Reason::FrontendConflict,
                note: format!(
                    "{frontend} leads to Service {winner}, which claims it too and takes precedence"
                ),
            });
        }
    }
}

fn uid(cluster: &Cluster, name: &ObjectName) -> Option<Arc<str>> {
    cluster.service(name)?.uid.clone()
}
