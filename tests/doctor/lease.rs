//! What the agent vouches for in the map `lease`, as rules come and go.

use anyhow::{Context, Result, ensure};
use nix::time::ClockId;
use serde_json::Value;
use shunt_lab::cases::check_each;
use shunt_lab::{Host, Lab, Network, Proxy, Source, eventually, maps};

use crate::rules::Rules::{Iptables, Nft};
use crate::support::{spawn_agent, succeed};

fn lease(host: &Host) -> Result<Value> {
    Ok(maps::dump(host, "lease")?[0]["value"].take())
}

fn field(host: &Host, name: &str) -> Result<u64> {
    lease(host)?[name].as_u64().with_context(|| name.to_owned())
}

fn now() -> Result<u64> {
    Ok(ClockId::CLOCK_MONOTONIC.now()?.tv_sec().try_into()?)
}

/// Whether probes may be skipped, and whether the stack may.
fn expect_skips(host: &Host, expected: [bool; 2]) -> Result<()> {
    eventually(&format!("the lease says {expected:?}"), || {
        let (lease, now) = (lease(host)?, now()?);
        let ends = ["skip_probes_until", "skip_stack_until"].map(|it| lease[it].as_u64());
        ensure!(ends.map(|end| end > Some(now)) == expected, "{lease}");
        ensure!(ends.iter().all(|&end| end <= Some(now + 8)), "{lease}");
        Ok(())
    })
}

#[test]
fn checks_are_skipped_only_where_no_rule_needs_them() -> Result<()> {
    Lab::run(Network::Overlay, Source::Manifests, |lab| {
        let host = &lab.nodes[0].host;
        let _agent = spawn_agent(lab, &lab.nodes[0], "")?.ready()?;
        let nft = |line| Iptables("iptables-nft", line);
        let cases = [
            (
                nft("-t raw -A PREROUTING -p tcp --dport 30000 -j DROP"),
                [false, false],
            ),
            (
                nft("-t raw -A PREROUTING -s 203.0.113.9 -j DROP"),
                [true, false],
            ),
            (
                nft("-t mangle -A FORWARD -j MARK --set-mark 1"),
                [true, false],
            ),
            (nft("-A INPUT -p tcp --dport 22 -j DROP"), [true, true]),
            (
                Nft(
                    "netdev",
                    "chain out { type filter hook egress device eth0 priority 0; udp dport 9 drop; }",
                ),
                [true, false],
            ),
            (
                Nft(
                    "bridge",
                    "chain in { type filter hook prerouting priority 0; udp dport 9 drop; }",
                ),
                [false, false],
            ),
        ];
        check_each(cases, |&(rules, expected)| {
            expect_skips(host, [true, true])?;
            rules.during(host, || expect_skips(host, expected))
        })?;
        expect_skips(host, [true, true])?;
        host.run("ip6tables-legacy -t raw -L")?;
        expect_skips(host, [false, false]).context("with a legacy table")
    })
}

#[test]
fn steering_moves_with_its_rules_and_not_with_a_restart() -> Result<()> {
    Lab::run(Network::Routed, Source::Manifests, |lab| {
        let (node, host) = (&lab.nodes[0], &lab.nodes[0].host);
        let agent = spawn_agent(lab, node, "")?.ready()?;
        host.add_nftables_rules(
            "table ip span {
                set peers { type ipv4_addr; }
                chain in { type filter hook prerouting priority 0; ip daddr @peers meta mark set 0x40; }
            }",
        )?;
        expect_skips(host, [true, false])?;
        ensure!(field(host, "steering_changed_at")? == 0);
        for change in [
            "ip rule add fwmark 0x40/0x60 table 180",
            "nft add element ip span peers { 10.244.2.9 }",
        ] {
            let (digest, start) = (field(host, "steering_digest")?, now()?);
            succeed(host, change)?;
            eventually(change, || {
                ensure!(field(host, "steering_digest")? != digest);
                ensure!(field(host, "steering_changed_at")? >= start);
                Ok(())
            })?;
        }
        let changed_at = field(host, "steering_changed_at")?;
        drop(agent);
        eventually("that second is over", || {
            ensure!(now()? > changed_at);
            Ok(())
        })?;
        let _agent = spawn_agent(lab, node, "")?.ready()?;
        ensure!(field(host, "steering_changed_at")? == changed_at);
        Ok(())
    })
}

#[test]
fn flows_are_to_be_yielded_only_while_kube_proxy_has_rules() -> Result<()> {
    Lab::run(Network::Routed, Source::ApiServer, |lab| {
        let (node, host) = (&lab.nodes[0], &lab.nodes[0].host);
        drop(lab.start_proxy(node, Proxy::Nftables)?);
        let flags = "--metrics-bind-address=127.0.0.1:10250";
        let _agent = spawn_agent(lab, node, flags)?.ready()?;
        eventually("the time to yield is ahead", || {
            let (lease, now) = (lease(host)?, now()?);
            let ahead = field(host, "yield_from")?.saturating_sub(now);
            ensure!((15..=21).contains(&ahead), "{lease}");
            ensure!(lease["kube_proxy_ports"] == Value::from([10256, 10250, 10256, 10249]));
            Ok(())
        })?;
        succeed(host, "nft flush ruleset")?;
        eventually("nothing is to be yielded", || {
            ensure!(field(host, "yield_from")? == 0);
            Ok(())
        })
    })
}
