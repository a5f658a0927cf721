//! Every client with every backend, by every frontend, protocol and family.

use anyhow::{Result, ensure};
use shunt_lab::matrix::Matrix;
use shunt_lab::{Agent, Host, Lab, Network, Proxy, Source};

#[test]
fn routed() -> Result<()> {
    check(Network::Routed, Proxy::Shunt)
}

#[test]
fn routed_accelerated() -> Result<()> {
    check(Network::Routed, Proxy::Accelerated)
}

#[test]
fn overlay() -> Result<()> {
    check(Network::Overlay, Proxy::Shunt)
}

#[test]
fn overlay_accelerated() -> Result<()> {
    check(Network::Overlay, Proxy::Accelerated)
}

#[test]
fn kube_proxy_agrees_in_the_routed_network() -> Result<()> {
    check(Network::Routed, Proxy::Nftables)?;
    check(Network::Routed, Proxy::Iptables)
}

#[test]
fn kube_proxy_agrees_in_the_overlay_network() -> Result<()> {
    check(Network::Overlay, Proxy::Nftables)?;
    check(Network::Overlay, Proxy::Iptables)
}

fn check(network: Network, proxy: Proxy) -> Result<()> {
    Lab::run(network, Source::ApiServer, |lab| {
        let matrix = Matrix::new(lab)?;
        let agents = lab.start_proxies(proxy)?;
        matrix
            .check()
            .inspect_err(|_| agents.iter().for_each(Agent::print_counters))?;

        if network == Network::Routed && proxy.is_shunt() {
            for node in &lab.nodes {
                expect_no_netfilter_rule(&node.host)?;
            }
        }
        Ok(())
    })
}

fn expect_no_netfilter_rule(node: &Host) -> Result<()> {
    let nftables = node.run("nft list ruleset")?;
    // Read from /proc, because running the legacy tools can load their modules.
    let legacy = node.run("find /proc/net/ -name ip*_tables_names -exec cat {} +")?;
    ensure!(
        nftables.is_empty() && legacy.is_empty(),
        "{} has netfilter rules:\n{nftables}{legacy}",
        node.name
    );
    Ok(())
}
