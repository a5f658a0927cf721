//! Pods that the real bandwidth plugin limits.
//!
//! It gives a pod's device an `ingress` qdisc, whose filter of priority 1 diverts every packet to an
//! `ifb` device. So no classic filter of shunt's on the pod's device ever runs.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use shunt_lab::cases::{
    Clients, Dial, bulk_payload, check_by_protocol, expect_backend, pod_server,
};
use shunt_lab::{
    Exposure, Family, Flow, Host, Network, Node, Outcome, Probe, Protocol, Proxy, Server, Service,
    UPLINK, cni, eventually, probe_all,
};

use crate::support::proxies::{in_lab, wait_for_detour};

tests!(routed: plain, classic => |proxy| check(Network::Routed, proxy));
tests!(bridged: classic => |proxy| check(Network::Overlay, proxy));
tests!(a_large_policy_holds_for_a_limited_pod: plain, classic => check_policy);

/// What each TCP connection carries both ways.
const TRANSFER: usize = 32 << 10;

fn check(network: Network, proxy: Proxy) -> Result<()> {
    in_lab(network, proxy, |lab| {
        let (node, clients) = (&lab.nodes[0], Clients::new(lab)?);
        let clients_limiter = limit(node, &clients.pod)?;
        let agent = lab.start_proxy(node, proxy)?;
        // However slow the plugin is here, it comes before the agent's qdisc.
        let (limited, backends_limiter) = agent.process.while_stopped(|| {
            let server = pod_server(lab, 0, "limited")?;
            limit(node, &server.host).map(|limiter| (server, limiter))
        })?;
        let servers = [
            limited,
            pod_server(lab, 1, "remote")?,
            Server::start(&clients.pod, 8080)?,
            Server::start(&node.host, 8080)?,
        ];
        let services =
            (servers.each_ref()).map(|server| lab.service(&server.host.name).backed_by(&[server]));
        lab.apply(&services)?;
        if proxy == Proxy::Classic {
            wait_for_detour(node)?;
        }
        let transfer = |client: &Host, service: &Service| {
            let frontend = service.frontend(Exposure::ClusterIp, Family::V4, node);
            Flow::open(client, Protocol::Tcp, frontend)?.echo(&bulk_payload()[..TRANSFER])
        };
        for service in &services {
            eventually("the node reaches it", || transfer(&node.host, service))?;
        }

        let targets = servers.iter().map(|server| &server.name).enumerate();
        let cases = targets.flat_map(|to| Dial::all().into_iter().map(move |dial| (to, dial)));
        let payload = &bulk_payload()[..TRANSFER];
        check_by_protocol(
            cases,
            |(_, dial)| dial.protocol,
            |&((index, _), dial)| {
                let flow = clients.open(dial, &services[index])?;
                (0..3).try_for_each(|_| expect_backend(&flow, &servers[index]))?;
                match dial.protocol {
                    Protocol::Tcp => flow.echo(payload),
                    Protocol::Udp => Ok(()),
                }
            },
        )
        .inspect_err(|_| agent.print_counters())?;

        // Requests and replies still pass their pods' limits.
        let limiters = [clients_limiter, backends_limiter];
        let before = limiters.each_ref().map(|limiter| shaped(node, limiter));
        transfer(&clients.pod, &services[0])?;
        for (limiter, before) in limiters.iter().zip(before) {
            let bytes = shaped(node, limiter)? - before?;
            ensure!(bytes > TRANSFER as u64, "{limiter} shaped {bytes} bytes");
        }
        Ok(())
    })
}

/// The policy names backends, and has too many rules to be walked for every pod.
fn check_policy(proxy: Proxy) -> Result<()> {
    in_lab(Network::Routed, proxy, |lab| {
        let (node, clients) = (&lab.nodes[0], Clients::new(lab)?);
        let servers = [pod_server(lab, 1, "open")?, pod_server(lab, 1, "closed")?];
        let services = (servers.each_ref()).map(|it| lab.service(&it.host.name).backed_by(&[it]));
        lab.apply(&services)?;
        let others = (1000..1300).map(|port| format!("tcp dport {port} drop\n"));
        node.host.add_nftables_rules(&format!(
            "table ip guard {{ chain pods {{ type filter hook forward priority 0\n{} ip daddr {} drop; }}; }}",
            others.collect::<String>(),
            servers[1].host.address.v4
        ))?;
        limit(node, &clients.pod)?;
        let _agent = lab.start_proxy(node, proxy)?;
        let probes = services.each_ref().map(|service| Probe {
            client: &clients.pod,
            protocol: Protocol::Tcp,
            destination: service.frontend(Exposure::ClusterIp, Family::V4, node),
        });
        let outcomes = probe_all(&probes)?;
        ensure!(
            matches!(outcomes[..], [Outcome::Answered { .. }, Outcome::Silence]),
            "{outcomes:?}"
        );
        Ok(())
    })
}

/// Limits both directions, generously. Returns the name of the `ifb` device.
fn limit(node: &Node, pod: &Host) -> Result<String> {
    let (rate, burst) = (10_000_000_000_u64, 100_000_000);
    let sandbox = format!("/run/netns/{}", pod.name);
    let config = json!({
        "name": "limited",
        "type": "bandwidth",
        "ingressRate": rate,
        "ingressBurst": burst,
        "egressRate": rate,
        "egressBurst": burst,
        "prevResult": {
            "cniVersion": "0.3.1",
            "interfaces": [{"name": node.device_of(pod)?}, {"name": UPLINK, "sandbox": sandbox}],
        },
    });
    let result = cni::add(node, pod, config)?;
    let name = result["interfaces"][2]["name"].as_str();
    Ok(name.context("the plugin made no device")?.to_owned())
}

/// The bytes that have passed the limit on an `ifb` device.
fn shaped(node: &Node, device: &str) -> Result<u64> {
    let show = format!("tc -json -statistics qdisc show dev {device} root");
    let qdiscs: Value = serde_json::from_str(&node.host.run(&show)?)?;
    ensure!(qdiscs[0]["kind"] == "tbf", "{qdiscs}");
    qdiscs[0]["bytes"].as_u64().context("no count of bytes")
}
