//! The time for a pod's request and its reply through a ClusterIP, on an open TCP connection.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use shunt_lab::{Agent, Exposure, Family, Host, Lab, PATIENCE, Proxy, Slice};

use super::{CONTENDERS, Contender, interleave, table};

const EXCHANGES_PER_TURN: u8 = 150;
const MESSAGE_BYTES: usize = 64;
const PORT: u16 = 8080;
/// Where the backend is, by the index of its node.
const PLACES: [&str; 2] = ["the same node", "another node"];

pub fn measure(rounds: u16) -> Result<()> {
    let mut benches = Vec::new();
    for contender in CONTENDERS {
        benches.push(Bench::new(contender).context(contender.name)?);
    }
    for (index, place) in PLACES.iter().enumerate() {
        let samples = interleave(&mut benches, rounds, |bench| bench.turn(index))?;
        let title = format!(
            "Round trip of {MESSAGE_BYTES} bytes from a pod through a ClusterIP to a pod on \
             {place} (lower is better)"
        );
        table::print(&title, "µs", &CONTENDERS.map(|c| c.name), &samples);
    }
    benches.iter().try_for_each(Bench::check_path)
}

struct Bench {
    contender: Contender,
    /// The client's and the server's end, for each of [`PLACES`].
    connections: Vec<(TcpStream, TcpStream)>,
    agents: Option<[Agent; 2]>,
    _lab: Lab,
}

impl Bench {
    fn new(contender: Contender) -> Result<Self> {
        let lab = contender.lab()?;
        let client = lab.nodes[0].add_pod("client")?;
        let mut backends = Vec::new();
        for node in &lab.nodes {
            let pod = node.add_pod(&format!("on-{}", node.host.name))?;
            let mut service = lab.service(&pod.name);
            service.slices.push(Slice::at(&[&pod], PORT));
            lab.apply([&service])?;
            let destination = match contender.proxy {
                Some(_) => service.frontend(Exposure::ClusterIp, Family::V4, node),
                None => (pod.address.v4, PORT).into(),
            };
            backends.push((pod, destination));
        }
        let agents = contender.proxy.map(|p| lab.start_proxies(p)).transpose()?;
        let connections = (backends.iter())
            .map(|(pod, destination)| connect(&client, pod, *destination))
            .collect::<Result<_>>()
            .inspect_err(|_| lab.print_proxy_logs())?;
        Ok(Self {
            contender,
            connections,
            agents,
            _lab: lab,
        })
    }

    /// The median round trip in microseconds. One thread plays both ends, so none is woken.
    fn turn(&mut self, place: usize) -> Result<f64> {
        let (client, server) = &mut self.connections[place];
        let mut times = Vec::new();
        for number in 0..EXCHANGES_PER_TURN {
            let request = [number; MESSAGE_BYTES];
            let (mut received, mut reply) = ([0; MESSAGE_BYTES], [0; MESSAGE_BYTES]);
            let start = Instant::now();
            client.write_all(&request)?;
            server.read_exact(&mut received)?;
            server.write_all(&received)?;
            client.read_exact(&mut reply)?;
            times.push(start.elapsed().as_secs_f64() * 1e6);
            ensure!(reply == request, "{}: wrong reply", self.contender.name);
        }
        Ok(table::median(times))
    }

    fn check_path(&self) -> Result<()> {
        if let (Some(Proxy::Accelerated), Some([agent, _])) = (self.contender.proxy, &self.agents) {
            let metrics = agent.metrics()?;
            let (fast, slow) = (metrics.packets("shortcut")?, metrics.packets("stack")?);
            ensure!(
                fast > 10 * slow,
                "{fast} packets took the short cut and {slow} did not"
            );
        }
        Ok(())
    }
}

fn connect(client: &Host, pod: &Host, destination: SocketAddr) -> Result<(TcpStream, TcpStream)> {
    let listener = pod.enter(|| Ok(TcpListener::bind((pod.address.v4, PORT))?))?;
    // Bounds `accept` too.
    socket2::SockRef::from(&listener).set_read_timeout(Some(PATIENCE))?;
    let near = client.enter(|| Ok(TcpStream::connect_timeout(&destination, PATIENCE)?))?;
    let (far, _) = listener.accept()?;
    for end in [&near, &far] {
        end.set_nodelay(true)?;
        end.set_read_timeout(Some(PATIENCE))?;
    }
    Ok((near, far))
}
