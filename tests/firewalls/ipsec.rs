//! An IPsec policy covers Service traffic at once, though no agent runs to learn of it.

use std::time::Duration;

use anyhow::{Result, ensure};
use shunt_lab::counters::Arrivals;
use shunt_lab::ipsec::{protect_cluster, unencrypted};
use shunt_lab::{Network, Proxy, within};

use crate::support::{Dial, Expected, Stage};

tests!(a_policy_added_while_no_agent_runs: plain, accelerated, kube_proxy => check);

/// Without BTF the programs cannot count the policies, and assume some once the agent's lease is out.
#[test]
fn without_btf_it_takes_until_the_lease_ends() -> Result<()> {
    Stage::run(Network::Routed, Proxy::Shunt, |stage| {
        let dials = Dial::all();
        stage.hide_btf()?;
        drop(stage.serve(Proxy::Shunt, &dials)?);
        protect_cluster(stage.lab)?;
        within(Duration::from_secs(10), "nothing leaves in clear", || {
            stage.expect(&dials, |dial| {
                Expected::Blocked.only_if(dial.backend.is_remote())
            })
        })
    })
}

fn check(proxy: Proxy) -> Result<()> {
    Stage::run(Network::Routed, proxy, |stage| {
        let (lab, dials) = (stage.lab, Dial::all());
        let in_clear = Arrivals::count(&lab.nodes[1].host, &["th dport 8080"])?;
        drop(stage.serve(proxy, &dials)?);
        let flows = stage.open(&Dial::those(|dial| dial.backend.is_remote()))?;

        protect_cluster(lab)?;
        let before = in_clear.get()?;
        for (_, flow) in &flows {
            flow.send();
        }
        stage.expect(&dials, |dial| {
            Expected::Blocked.only_if(dial.backend.is_remote())
        })?;
        let crossed = in_clear.get()? - before;
        ensure!(
            before > 0 && crossed == 0,
            "{crossed} packets crossed in clear"
        );
        ensure!(
            unencrypted(&stage.node.host)? > 0,
            "the policies met no packet"
        );

        stage.node.host.run("ip xfrm policy flush")?;
        stage.expect(&dials, |_| Expected::Answered)
    })
}
