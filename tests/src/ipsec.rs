//! IPsec policies without keys, so that the stack drops and counts whatever it would have encrypted.

use anyhow::{Context, Result};

use crate::{Family, Host, Lab};

/// Covers the first node and its pods toward the second and its pods. An outside client's packet
/// falls under these only after its masquerade.
pub fn protect_cluster(lab: &Lab) -> Result<()> {
    let [node, peer] = &lab.nodes;
    for family in Family::ALL {
        for from in [node.host.address[family].into(), node.pod_cidr[family]] {
            for to in [peer.host.address[family].into(), peer.pod_cidr[family]] {
                require_esp(
                    &node.host,
                    &peer.host,
                    family,
                    &format!("src {from} dst {to}"),
                )?;
            }
        }
    }
    Ok(())
}

pub fn require_esp(node: &Host, peer: &Host, family: Family, selector: &str) -> Result<()> {
    let (from, to) = (node.address[family], peer.address[family]);
    // As in a real setup, neighbour discovery stays in clear.
    for protocol in ["tcp", "udp"] {
        node.run(&format!(
            "ip xfrm policy add {selector} proto {protocol} dir out \
             tmpl src {from} dst {to} proto esp mode tunnel"
        ))?;
    }
    Ok(())
}

/// The packets that the stack dropped for want of a key.
pub fn unencrypted(node: &Host) -> Result<u64> {
    let table = node.run("cat /proc/net/xfrm_stat")?;
    let count = table
        .lines()
        .find_map(|line| line.strip_prefix("XfrmOutNoStates"));
    Ok(count.context("no XfrmOutNoStates")?.trim().parse()?)
}
