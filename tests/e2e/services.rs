//! What a Service means: its ports, its slices, and what changes to it do to flows.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use shunt_lab::cases::{Clients, Dial, bulk_payload, check_all, expect_backend, pod_server};
use shunt_lab::{
    Agent, Exposure, Lab, Network, Protocol, Proxy, Server, Service, Slice, Source, ask,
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
fn kube_proxy_agrees() -> Result<()> {
    check(Network::Routed, Proxy::Nftables)
}

struct Fixture<'a> {
    lab: &'a Lab,
    proxy: Proxy,
    clients: Clients<'a>,
    /// Two on each node, alternating.
    servers: [Server; 4],
}

type Behaviour = fn(&Fixture) -> Result<()>;

macro_rules! by_name {
    ($($function:ident),* $(,)?) => {
        BTreeMap::from([$((stringify!($function), $function as Behaviour)),*])
    };
}

/// Each behaviour has Services of its own, so they all run in one lab at once.
fn check(network: Network, proxy: Proxy) -> Result<()> {
    let behaviours = by_name![
        ports_are_matched_by_name_in_each_slice,
        flows_spread_evenly_over_the_ready_endpoints_of_all_slices,
        udp_flows_leave_a_removed_backend,
        a_service_is_refused_while_it_has_no_endpoints,
        pods_made_after_the_proxy_started_are_served,
    ];
    Lab::run(network, Source::ApiServer, |lab| {
        let server = |index: usize| pod_server(lab, index % 2, &format!("backend-{index}"));
        let fixture = Fixture {
            lab,
            proxy,
            clients: Clients::new(lab)?,
            servers: [server(0)?, server(1)?, server(2)?, server(3)?],
        };
        let agents = lab.start_proxies(proxy)?;
        check_all(behaviours.keys(), |name| behaviours[*name](&fixture))
            // On its own: its bulk transfers overflow the ring of a veth with XDP, which would lose the
            // others' datagrams.
            .and_then(|()| connections_outlive_their_endpoint_and_their_service(&fixture))
            .inspect_err(|_| agents.iter().for_each(Agent::print_counters))
    })
}

impl Fixture<'_> {
    /// Makes `server` the only backend of `service`, and waits until that holds.
    fn point(&self, service: &Service, server: &Server) -> Result<()> {
        self.lab.apply([&service.backed_by(&[server])])?;
        self.clients.wait_for(service, server)
    }

    /// Returns once the proxy has programmed all that was applied before. The second change cannot
    /// be in the same batch as those, since the first was already seen to work.
    fn settle(&self, name: &str) -> Result<()> {
        let marker = self.lab.service(&format!("{name}-marker"));
        self.point(&marker, &self.servers[0])?;
        self.point(&marker, &self.servers[1])
    }
}

fn ports_are_matched_by_name_in_each_slice(fixture: &Fixture) -> Result<()> {
    let Fixture { lab, clients, .. } = fixture;
    let [local, remote, ..] = &fixture.servers;
    let admin = Server::start(&local.host, 9001)?;
    let metrics = Server::start(&remote.host, 9002)?;
    let mut service = lab.service("ports").backed_by(&[local]);
    service.add_port("admin", 81, 31001);
    service.add_port("metrics", 82, 31002);
    service.slices[0].ports.insert(0, ("admin".into(), 9001));
    service.slices.push(Slice {
        ports: vec![("metrics".into(), 9002), ("unclaimed".into(), 8080)],
        ..Slice::of(&[&metrics])
    });
    lab.apply([&service])?;
    fixture.settle("ports")?;

    let ports = [
        (Service::MAIN_PORT, local),
        ("admin", &admin),
        ("metrics", &metrics),
    ];
    check_all(Dial::all(), |dial| {
        for (port, server) in ports {
            let frontend = service.port_frontend(port, dial.exposure, dial.family, &lab.nodes[0]);
            let reached = ask(clients.host(dial.client), dial.protocol, frontend)?.backend;
            ensure!(reached == server.name, "port {port} reached {reached}");
        }
        Ok(())
    })
}

fn flows_spread_evenly_over_the_ready_endpoints_of_all_slices(fixture: &Fixture) -> Result<()> {
    const FLOWS_PER_DIAL: usize = 60;
    let [a, b, c, not_ready] = &fixture.servers;
    let mut service = fixture.lab.service("spread");
    // Neither the unequal slices nor the endpoint that is in both may skew the shares.
    service.slices = vec![Slice::of(&[a, b, c]), Slice::of(&[not_ready, a])];
    service.slices[1].endpoints[0].ready = false;
    fixture.lab.apply([&service])?;
    fixture.settle("spread")?;

    let mut totals = BTreeMap::<String, usize>::new();
    for dial in Dial::all() {
        let mut reached = Vec::new();
        for _ in 0..FLOWS_PER_DIAL {
            let answer = fixture.clients.open(dial, &service).and_then(|f| f.ask());
            reached.push(answer.with_context(|| format!("{dial:?}"))?.backend);
        }
        // By chance, a backend is missed less than once in 10^10 times.
        let missed = [a, b, c].into_iter().find(|s| !reached.contains(&s.name));
        if let Some(server) = missed {
            bail!("{dial:?} never reached {}", server.name);
        }
        for backend in reached {
            *totals.entry(backend).or_default() += 1;
        }
    }
    // 480 each, with a standard deviation of 18; the margin is six of those.
    let share = Dial::all().len() * FLOWS_PER_DIAL / 3;
    let even = totals.values().all(|count| count.abs_diff(share) < 108);
    ensure!(totals.len() == 3 && even, "flows went to {totals:?}");
    Ok(())
}

fn connections_outlive_their_endpoint_and_their_service(fixture: &Fixture) -> Result<()> {
    let Fixture { lab, clients, .. } = fixture;
    let [local, remote, successor, _] = &fixture.servers;
    let service = lab.service("connections");
    let mut connections = Vec::new();
    for server in [local, remote] {
        fixture.point(&service, server)?;
        let flows = clients.open_all(Dial::over(Protocol::Tcp), &service, server)?;
        connections.push((server, flows));
    }
    let payload = bulk_payload();
    let expect_unchanged = |after: &str| {
        connections.iter().try_for_each(|(server, flows)| {
            check_all(flows.iter().map(|open| (after, open)), |(_, open)| {
                expect_backend(&open.flow, server)?;
                open.flow.echo(&payload)
            })
        })
    };

    fixture.point(&service, successor)?;
    expect_unchanged("endpoint removed")?;
    lab.delete(&service)?;
    fixture.settle("connections")?;
    // A deleted ClusterIP may be silent, but a deleted NodePort is a closed port of the node.
    let node_ports = Dial::to(Exposure::NodePort);
    check_all(node_ports, |&dial| clients.expect_refusal(dial, &service))?;
    expect_unchanged("Service deleted")
}

fn udp_flows_leave_a_removed_backend(fixture: &Fixture) -> Result<()> {
    let [local, remote, other_local, _] = &fixture.servers;
    let service = fixture.lab.service("datagrams");
    fixture.point(&service, local)?;
    let dials = Dial::over(Protocol::Udp);
    let flows = fixture.clients.open_all(dials, &service, local)?;
    for successor in [remote, other_local] {
        fixture.point(&service, successor)?;
        if !fixture.proxy.is_shunt() {
            // kube-proxy clears old flows some time after it has written its rules.
            fixture.settle(&format!("after-{}", successor.host.name))?;
        }
        check_all(&flows, |open| expect_backend(&open.flow, successor))?;
    }
    Ok(())
}

fn a_service_is_refused_while_it_has_no_endpoints(fixture: &Fixture) -> Result<()> {
    let Fixture { lab, clients, .. } = fixture;
    let server = &fixture.servers[1];
    let service = lab.service("empty");
    let expect_refusals = || check_all(Dial::all(), |&d| clients.expect_refusal(d, &service));

    lab.apply([&service])?;
    fixture.settle("empty")?;
    expect_refusals()?;

    fixture.point(&service, server)?;
    let mut not_ready = service.backed_by(&[server]);
    not_ready.slices[0].endpoints[0].ready = false;
    lab.apply([&not_ready])?;
    fixture.settle("not-ready")?;
    expect_refusals()
}

fn pods_made_after_the_proxy_started_are_served(fixture: &Fixture) -> Result<()> {
    let lab = fixture.lab;
    let clients = Clients {
        lab,
        pod: lab.nodes[0].add_pod("late-client")?,
    };
    let service = lab.service("late");
    for (node, name) in [(0, "late-local"), (1, "late-remote")] {
        let server = pod_server(lab, node, name)?;
        lab.apply([&service.backed_by(&[&server])])?;
        clients.wait_for(&service, &server)?;
    }
    Ok(())
}
