//! The plans of all Services, as text.

use std::fmt::{self, Write};

use shunt::{
    model::{Cluster, Event},
    plan::{Frontend, PortKey, PortPlan, plan_service},
    source::manifests::Manifests,
};

pub fn dump(manifests: Manifests, node_name: &str) -> Result<String, fmt::Error> {
    let mut out = String::new();
    for warning in &manifests.warnings {
        writeln!(out, "warning {warning}")?;
    }
    let mut cluster = Cluster::new(node_name);
    cluster.apply(Event::Snapshot(manifests.snapshot));
    for address in cluster.node_addresses() {
        writeln!(out, "node {address}")?;
    }
    for name in cluster.take_changed() {
        let plan = plan_service(&cluster, &name);
        match plan.created {
            0 => writeln!(out, "service {name}")?,
            created => writeln!(out, "service {name} created {created}")?,
        }
        for port in &plan.ports {
            dump_port(&mut out, port)?;
        }
    }
    Ok(out)
}

fn dump_port(out: &mut String, port: &PortPlan) -> fmt::Result {
    let PortKey {
        name,
        protocol,
        family,
    } = &port.key;
    writeln!(out, "  port {name:?} {protocol} {family:?}")?;
    for frontend in &port.frontends {
        match frontend {
            Frontend::ClusterIp(address) => writeln!(out, "    cluster-ip {address}")?,
            Frontend::NodePort(number) => writeln!(out, "    node-port {number}")?,
        }
    }
    for backend in &port.backends {
        let local = if backend.local { " local" } else { "" };
        writeln!(out, "    backend {}{local}", backend.address)?;
    }
    for address in &port.serving {
        writeln!(out, "    serving {address}")?;
    }
    Ok(())
}
