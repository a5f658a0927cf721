//! An agent in a container, whose own cgroup is not the node's and does not last.

use anyhow::Result;
use shunt_lab::cases::{Client, Dial, check_all};
use shunt_lab::{Exposure, Network, eventually};

use super::stage::Stage;

#[test]
fn the_nodes_sockets_are_translated_after_the_agents_cgroup_has_gone() -> Result<()> {
    const CGROUP: &str = "/sys/fs/cgroup/agent";
    Stage::run(Network::Routed, |stage| {
        let node = &stage.node.host;
        // As a runtime leaves it, with the chart's mount and capabilities.
        let script = format!(
            "mkdir {CGROUP} && echo $$ > {CGROUP}/cgroup.procs \
             && mount -o remount,bind,ro /sys/fs/cgroup \
             && exec unshare --cgroup setpriv --bounding-set=-all,+bpf,+net_admin,+perfmon \"$@\""
        );
        let container = ["unshare", "--mount", "sh", "-c", &script, "-"];
        drop(
            stage
                .spawn(&mut stage.wrapped(&container, &[])?)?
                .serving()?,
        );
        eventually("its cgroup is empty", || {
            node.run(&format!("rmdir {CGROUP}"))
        })?;
        let mut dials = Dial::to(Exposure::ClusterIp);
        dials.retain(|dial| dial.client == Client::Node);
        check_all(dials, |&dial| {
            let flow = stage.clients.open(dial, &stage.service)?;
            flow.connected()?.expect_translation_at_socket(node)
        })
    })
}
