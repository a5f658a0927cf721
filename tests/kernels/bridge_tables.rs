//! Conntrack matches in tables of the `bridge` family, which need `nf_conntrack_bridge`.

use std::time::Duration;

use anyhow::{Result, ensure};
use shunt_lab::cases::{Client, check_each};
use shunt_lab::matrix::{Backend, Matrix};
use shunt_lab::proxies::in_lab;
use shunt_lab::{Exposure, Network, Outcome, Probe, Proxy, probe_all, within};

#[test]
fn shunt() -> Result<()> {
    check(Proxy::Shunt)
}

#[test]
fn kube_proxy() -> Result<()> {
    check(Proxy::Iptables)
}

/// Between two pods of one bridge, a ClusterIP's flow is bridged. To the other node it is routed.
fn check(proxy: Proxy) -> Result<()> {
    in_lab(Network::Overlay, proxy, |lab| {
        let (matrix, node) = (Matrix::new(lab)?, &lab.nodes[0]);
        let _agent = lab.start_proxy(node, proxy)?;
        let cases = matrix.cases().filter(|case| {
            (case.dial.client, case.dial.exposure) == (Client::Pod, Exposure::ClusterIp)
                && matches!(case.backend, Backend::LocalPod | Backend::RemotePod)
        });
        let cases: Vec<_> = cases.collect();
        let probes = cases.iter().map(|case| Probe {
            client: &matrix.clients.pod,
            protocol: case.dial.protocol,
            destination: (matrix.clients).frontend(case.dial, &matrix.target(case.backend).service),
        });
        let probes: Vec<_> = probes.collect();
        let hooks = [
            ("forward", Backend::LocalPod),
            ("input", Backend::RemotePod),
        ];
        check_each(hooks, |&(hook, closed)| {
            node.host.add_nftables_rules(&format!(
                "table bridge guard {{ chain ports {{
                    type filter hook {hook} priority filter; ct direction original ct status dnat drop
                }}; }}"
            ))?;
            within(
                Duration::from_secs(2),
                "just what crosses that hook is blocked",
                || {
                    for (case, outcome) in cases.iter().zip(probe_all(&probes)?) {
                        let is_answered = matches!(outcome, Outcome::Answered { .. });
                        ensure!(
                            is_answered == (case.backend != closed),
                            "{case:?}: {outcome:?}"
                        );
                    }
                    Ok(())
                },
            )?;
            node.host.run("nft delete table bridge guard").map(drop)
        })
    })
}
