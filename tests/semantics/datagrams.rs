//! UDP flows that keep their source port while their Service changes.

use std::collections::BTreeSet;
use std::net::{Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Barrier;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{hint, thread};

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use shunt_lab::cases::expect_backend;
use shunt_lab::{
    Flow, Host, Lab, Network, PATIENCE, Policy, Protocol, Proxy, Server, Service, Slice, Source,
    eventually,
};

use crate::harness::{BACKEND_PORT, Behaviour, Client, Dial, Fate, Fixture, by_name};

pub const BEHAVIOURS: &[Behaviour] = by_name![
    connected_sockets_follow_a_change_of_backend_or_target_port,
    sockets_follow_a_change_of_backend_under_local_policies,
    sockets_older_than_the_service_or_its_endpoints_recover,
];

pub const DEPARTURES: &[Behaviour] = by_name![one_way_flows_stop_with_their_endpoints_or_service];

fn udp_service(fixture: &Fixture, name: &str) -> Service {
    let mut service = fixture.service(name);
    service.protocols = vec![Protocol::Udp];
    service
}

fn open_flows(fixture: &Fixture, service: &Service, dials: &[Dial]) -> Result<Vec<(Dial, Flow)>> {
    let open = |&dial: &Dial| {
        let (client, frontend) = (
            fixture.host(dial.client),
            fixture.destination(dial, service),
        );
        Ok((
            dial,
            Flow::open(client, Protocol::Udp, frontend)?.connected()?,
        ))
    };
    dials.iter().map(open).collect()
}

/// To be called once new flows reach `server`. shunt then moves old ones with their next datagram;
/// kube-proxy clears them some time later.
fn expect_to_follow(fixture: &Fixture, flows: &[(Dial, Flow)], server: &Server) -> Result<()> {
    let check = || {
        flows.iter().try_for_each(|(dial, flow)| {
            expect_backend(flow, server).with_context(|| format!("{dial:?}"))
        })
    };
    if fixture.proxy.is_shunt() {
        check()
    } else {
        eventually("old flows follow", check)
    }
}

fn connected_sockets_follow_a_change_of_backend_or_target_port(fixture: &Fixture) -> Result<()> {
    let mut service = udp_service(fixture, "swapped");
    let flows = open_flows(fixture, &service, &Dial::to(&service))?;
    let (near, far) = (&fixture.local[0].host, &fixture.remote[0].host);
    let node = &fixture.lab.nodes[0].host;
    for (host, port) in [
        (near, 9010),
        (far, 9010),
        (far, 9011),
        (node, 9010),
        (near, 9011),
    ] {
        // The one before has closed its port by now, as a deleted pod would.
        let server = Server::start(host, port)?;
        fixture.point(&mut service, &[&server])?;
        expect_to_follow(fixture, &flows, &server)?;
    }
    Ok(())
}

fn sockets_follow_a_change_of_backend_under_local_policies(fixture: &Fixture) -> Result<()> {
    let mut service = udp_service(fixture, "swapped-locally");
    (service.internal_policy, service.external_policy) = (Policy::Local, Policy::Local);
    let mut dials = Dial::to(&service);
    dials.retain(|dial| dial.client != Client::RemotePod);
    let flows = open_flows(fixture, &service, &dials)?;
    for server in &fixture.local {
        fixture.lab.apply([&service.backed_by(&[server])])?;
        fixture.wait_for("new flows move", &service, &dials, |_| {
            Fate::reaches(&[server])
        })?;
        expect_to_follow(fixture, &flows, server)?;
    }
    Ok(())
}

fn sockets_older_than_the_service_or_its_endpoints_recover(fixture: &Fixture) -> Result<()> {
    let server = &fixture.remote[1];
    let mut service = udp_service(fixture, "late").backed_by(&[server]);
    let flows = open_flows(fixture, &service, &Dial::to(&service))?;
    let expect_failures = || {
        flows.iter().try_for_each(|(dial, flow)| {
            ensure!(flow.ask().is_err(), "{dial:?} was answered");
            Ok(())
        })
    };
    expect_failures()?;
    service.slices[0].endpoints[0].ready = false;
    fixture.change("it exists", &service, Fate::without_endpoints)?;
    expect_failures()?;
    fixture.point(&mut service, &[server])?;
    expect_to_follow(fixture, &flows, server)
}

/// The listener stays where it is, as would an unrelated pod that got the backend's address.
fn one_way_flows_stop_with_their_endpoints_or_service(fixture: &Fixture) -> Result<()> {
    let pod = fixture.lab.nodes[1].add_pod("collector")?;
    let listener = bind(&pod, BACKEND_PORT)?;
    let [mut emptied, deleted, lasting] = ["emptied", "deleted", "lasting"].map(|name| {
        let mut service = udp_service(fixture, name);
        service.slices = vec![Slice::at(&[&pod], BACKEND_PORT)];
        service
    });
    fixture.lab.apply([&emptied, &deleted, &lasting])?;
    fixture.settle()?;

    let mut senders = Vec::new();
    for service in [&emptied, &deleted, &lasting] {
        for dial in Dial::to(service) {
            let socket = bind(fixture.host(dial.client), 0)?;
            senders.push((
                service.name.clone(),
                socket,
                fixture.destination(dial, service),
            ));
        }
    }
    // Those to the lasting Service are sent last, and so show that the others have had their time.
    let heard = |count: usize| {
        for (name, socket, frontend) in &senders {
            socket.send_to(name.as_bytes(), frontend)?;
        }
        (0..count)
            .map(|_| receive(&listener))
            .collect::<Result<BTreeSet<_>>>()
    };
    heard(senders.len()).context("while all are served")?;

    emptied.slices[0].endpoints.clear();
    fixture.lab.apply([&emptied])?;
    fixture.lab.delete(&deleted)?;
    fixture.settle()?;
    let names = heard(senders.len() / 3)?;
    ensure!(names == [lasting.name].into(), "still heard: {names:?}");
    Ok(())
}

#[test]
fn two_first_datagrams_that_race_agree() -> Result<()> {
    check_races(Proxy::Shunt)
}

#[test]
fn two_first_datagrams_that_race_agree_when_accelerated() -> Result<()> {
    check_races(Proxy::Accelerated)
}

/// As when a resolver sends its A and AAAA queries at once.
fn check_races(proxy: Proxy) -> Result<()> {
    const RACES_PER_DIAL: usize = 400;
    /// The backends' buffers must hold a batch.
    const BATCH: usize = 200;
    Lab::run(Network::Routed, Source::Manifests, |lab| {
        let fixture = Fixture::start(lab, proxy, &[])?;
        let mut service = udp_service(&fixture, "dns");
        fixture.point(&mut service, &[&fixture.local[0], &fixture.remote[0]])?;
        for dial in Dial::to(&service) {
            let (client, frontend) = (
                fixture.host(dial.client),
                fixture.destination(dial, &service),
            );
            for _ in 0..RACES_PER_DIAL / BATCH {
                let sockets = client.enter(|| {
                    (0..BATCH)
                        .map(|_| connect(frontend))
                        .collect::<Result<Vec<_>>>()
                })?;
                send_from_two_processors(&sockets)?;
                for socket in &sockets {
                    let answers = receive(socket).and_then(|first| Ok((first, receive(socket)?)));
                    let (first, second) = answers.with_context(|| format!("{dial:?}"))?;
                    ensure!(first == second, "{dial:?}: {first:?}, but {second:?}");
                }
            }
        }
        Ok(())
    })
}

fn send_from_two_processors(sockets: &[UdpSocket]) -> Result<()> {
    /// Where the other thread is not running, waiting for it is no use.
    const MOST_SPINS: usize = 5000;
    let this_thread = Pid::from_raw(0);
    let allowed = sched_getaffinity(this_thread)?;
    let processors: Vec<_> = (0..CpuSet::count())
        .filter(|&n| allowed.is_set(n) == Ok(true))
        .collect();
    let (start, arrivals) = (Barrier::new(2), AtomicUsize::new(0));
    let send = |side: usize| {
        let mut own = CpuSet::new();
        let pinned = own.set(processors[side % processors.len()]);
        let pinned = pinned.and_then(|()| sched_setaffinity(this_thread, &own));
        start.wait();
        pinned?;
        for (index, socket) in sockets.iter().enumerate() {
            arrivals.fetch_add(1, Ordering::Relaxed);
            let is_alone = |_: &usize| arrivals.load(Ordering::Relaxed) < 2 * (index + 1);
            (0..MOST_SPINS)
                .take_while(is_alone)
                .for_each(|_| hint::spin_loop());
            socket.send(b"who\n")?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let sides = [0, 1].map(|side| scope.spawn(move || send(side)));
        sides
            .into_iter()
            .try_for_each(|side| side.join().expect("sending does not panic"))
    })
}

/// A socket for both families, in the calling thread's namespace.
fn socket_at(port: u16) -> Result<UdpSocket> {
    let socket = UdpSocket::bind((Ipv6Addr::UNSPECIFIED, port))?;
    socket.set_read_timeout(Some(PATIENCE))?;
    Ok(socket)
}

fn bind(host: &Host, port: u16) -> Result<UdpSocket> {
    host.enter(|| socket_at(port))
}

fn connect(frontend: SocketAddr) -> Result<UdpSocket> {
    let socket = socket_at(0)?;
    socket.connect(frontend)?;
    Ok(socket)
}

fn receive(socket: &UdpSocket) -> Result<String> {
    let mut datagram = [0; 128];
    let length = socket
        .recv(&mut datagram)
        .context("a datagram is missing")?;
    Ok(String::from_utf8(datagram[..length].into())?)
}
