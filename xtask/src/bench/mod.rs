//! `cargo xtask bench`: shunt beside the real kube-proxy and no proxy at all.
//!
//! Each contender has a lab of its own. One thread on one core visits them in short turns, so that
//! whatever else the machine does falls on all alike. "No proxy" dials the pod itself and runs
//! twice: the distance between its two rows is the noise.

mod latency;
mod table;
mod throughput;
mod xdp_drop;

use std::thread;

use anyhow::Result;
use nix::sched::{CpuSet, sched_getcpu, sched_setaffinity};
use nix::unistd::Pid;
use shunt_lab::{Lab, Network, Proxy, Source};

#[derive(clap::Args)]
pub struct Options {
    /// How many turns each contender gets in each measurement
    #[arg(long, default_value_t = 200, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,
}

#[derive(Clone, Copy)]
struct Contender {
    name: &'static str,
    proxy: Option<Proxy>,
}

const CONTENDERS: [Contender; 5] = [
    Contender::new("no proxy", None),
    Contender::new("no proxy, again", None),
    Contender::new("kube-proxy nftables", Some(Proxy::Nftables)),
    Contender::new("shunt", Some(Proxy::Shunt)),
    Contender::new("shunt --accelerate", Some(Proxy::Accelerated)),
];
/// The rows of [`CONTENDERS`] that the others are compared with.
const BASELINES: [(&str, usize); 2] = [("no proxy", 0), ("kube-proxy", 2)];

impl Contender {
    const fn new(name: &'static str, proxy: Option<Proxy>) -> Self {
        Self { name, proxy }
    }

    fn lab(self) -> Result<Lab> {
        let source = match self.proxy {
            Some(proxy) if !proxy.is_shunt() => Source::ApiServer,
            _ => Source::Manifests,
        };
        Lab::new(Network::Routed, source)
    }
}

pub fn run(options: &Options) -> Result<()> {
    let lab = CONTENDERS[0].lab()?;
    println!("\nIPv4 over veth, on one core, {} rounds.", options.rounds);
    for version in ["uname -srm", "kube-proxy --version", "nft --version"] {
        print!("{}", lab.router.run(version)?);
    }
    drop(lab);
    latency::measure(options.rounds)?;
    throughput::measure(options.rounds)
}

/// Gives each subject `rounds` turns after one to warm up, and returns what each turn measured.
fn interleave<S: Send>(
    subjects: &mut [S],
    rounds: u16,
    turn: impl Fn(&mut S) -> Result<f64> + Send,
) -> Result<Vec<Vec<f64>>> {
    let measure = move || {
        // veth delivers on the sender's core, so this one core carries each packet all the way.
        let mut core = CpuSet::new();
        core.set(sched_getcpu()?)?;
        sched_setaffinity(Pid::from_raw(0), &core)?;
        for subject in subjects.iter_mut() {
            turn(subject)?;
        }
        let count = subjects.len();
        let mut samples = vec![Vec::new(); count];
        for round in 0..usize::from(rounds) {
            // Each round starts one further on, so that no subject is always first.
            for index in (0..count).map(|i| (i + round) % count) {
                samples[index].push(turn(&mut subjects[index])?);
            }
        }
        Ok(samples)
    };
    // On a thread of its own, or the labs made later would inherit the one core.
    thread::scope(|scope| scope.spawn(measure).join()).expect("the measurement panicked")
}
