//! Every client with every backend, by every frontend, protocol and family.

use std::net::IpAddr;

use anyhow::{Result, ensure};
use shunt_lab::cases::{Client, Clients, Dial, bulk_payload, check_all};
use shunt_lab::{
    Agent, Dual, Exposure, Host, Lab, Network, Protocol, Proxy, Server, Service, Source,
};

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

/// Where a backend is, as seen from the first node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Backend {
    LocalPod,
    RemotePod,
    /// The pod that is also a client.
    ClientPod,
    /// A host-network process; for the node as a client, itself.
    LocalHost,
    RemoteHost,
    /// The outside host, which is also a client.
    Outside,
}

struct Target {
    backend: Backend,
    server: Server,
    service: Service,
}

fn check(network: Network, proxy: Proxy) -> Result<()> {
    Lab::run(network, Source::ApiServer, |lab| {
        let clients = Clients::new(lab)?;
        let targets = targets(&clients)?;
        lab.apply(targets.iter().map(|target| &target.service))?;
        let agents = lab.start_proxies(proxy)?;

        let payload = bulk_payload();
        let cases = Dial::all().into_iter().flat_map(|dial| {
            let backends = targets.iter().map(|target| target.backend);
            backends.map(move |backend| (backend, dial))
        });
        check_all(cases, |&(backend, dial)| {
            let target = targets.iter().find(|t| t.backend == backend).unwrap();
            check_case(&clients, dial, target, &payload)
        })
        .inspect_err(|_| agents.iter().for_each(Agent::print_counters))?;

        if network == Network::Routed && proxy.is_shunt() {
            for node in &lab.nodes {
                expect_no_netfilter_rule(&node.host)?;
            }
        }
        Ok(())
    })
}

fn targets(clients: &Clients) -> Result<Vec<Target>> {
    let lab = clients.lab;
    let [local, remote] = &lab.nodes;
    let hosts = [
        (Backend::LocalPod, &local.add_pod("local-pod")?),
        (Backend::RemotePod, &remote.add_pod("remote-pod")?),
        (Backend::ClientPod, &clients.pod),
        (Backend::LocalHost, &local.host),
        (Backend::RemoteHost, &remote.host),
        (Backend::Outside, &lab.outside),
    ];
    let target = |(backend, host): (Backend, &Host)| {
        let server = Server::start(host, 8080)?;
        let service = lab.service(&host.name).backed_by(&[&server]);
        Ok(Target {
            backend,
            server,
            service,
        })
    };
    hosts.into_iter().map(target).collect()
}

fn check_case(clients: &Clients, dial: Dial, target: &Target, payload: &[u8]) -> Result<()> {
    let flow = clients.open(dial, &target.service)?;
    let first = flow.ask()?;
    ensure!(first.backend == target.server.name, "reached {first:?}");
    let seen = first.source.ip();
    let expected = expected_source(clients, dial, target.backend)[dial.family];
    ensure!(seen == expected, "the backend saw {seen}, not {expected}");

    if dial.protocol == Protocol::Tcp {
        flow.echo(payload)?;
    }
    // An established flow may take another path than its first packets did.
    for _ in 0..3 {
        let later = flow.ask()?;
        ensure!(later == first, "{first:?} became {later:?}");
    }
    Ok(())
}

/// kube-proxy's rule: only a pod that dials a ClusterIP keeps its address, unless it reaches
/// itself. All others get the address of the device by which they leave the node, if they do.
fn expected_source(clients: &Clients, dial: Dial, backend: Backend) -> Dual<IpAddr> {
    let node = &clients.lab.nodes[0];
    let own = clients.host(dial.client).address;
    let keeps_address = dial.client == Client::Pod && dial.exposure == Exposure::ClusterIp;
    // flannel masquerades what leaves the pod network.
    let routed = clients.lab.network == Network::Routed;
    match backend {
        Backend::LocalHost => own,
        Backend::LocalPod | Backend::RemotePod if keeps_address => own,
        Backend::RemoteHost | Backend::Outside if keeps_address && routed => own,
        Backend::LocalPod | Backend::ClientPod => node.gateway(),
        Backend::RemotePod => node.address_toward_remote_pods(),
        Backend::RemoteHost | Backend::Outside => node.host.address,
    }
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
