//! One load on one route, in every arena.

use std::io::Read;

use anyhow::{Result, ensure};
use nix::libc;
use shunt_lab::{Family, Host};
use socket2::{Socket, Type};

use super::Plan;
use super::arena::{Arena, Contender};
use super::route::Route;
use super::sockets::{Load, Pair};
use crate::bench::report::{Better, Case, Measurement, Series};

pub fn measure(arenas: &[Arena], route: Route, load: Load, plan: &Plan) -> Result<Measurement> {
    let (name, subject, unit, better) = match load {
        Load::Request => ("request", "Request and reply", "µs", Better::Lower),
        Load::Connection => ("connection", "A new connection", "µs", Better::Lower),
        Load::Bulk => ("bulk", "Bulk TCP", "Gbit/s", Better::Higher),
    };
    let title = format!("{subject} {}", route.description());
    eprintln!("{title}");
    let cases = (plan.families.iter()).map(|&family| case(arenas, route, load, family, plan));
    Ok(Measurement {
        name: format!("{name}-{}", route.name()),
        title,
        unit,
        better,
        baseline: Contender::NoProxy.name().into(),
        cases: cases.collect::<Result<_>>()?,
    })
}

fn case(arenas: &[Arena], route: Route, load: Load, family: Family, plan: &Plan) -> Result<Case> {
    let mut subjects = Vec::new();
    for arena in arenas {
        let pair = arena.explain(connect(arena, route, family))?;
        subjects.push((arena, pair, arena.paths()?));
    }
    let samples = (plan.turns).interleave(&mut subjects, |(arena, pair, _)| {
        arena.explain(pair.turn(load))
    })?;
    let mut series = Vec::new();
    for ((arena, pair, before), samples) in subjects.into_iter().zip(samples) {
        arena.explain(arena.check_paths(before, route, pair.packets))?;
        series.push(Series::new(arena.contender.name(), samples));
        drop(pair);
        if load == Load::Connection {
            let mut nodes = arena.lab.nodes.iter();
            nodes.try_for_each(|node| flush_conntrack(&node.host))?;
        }
    }
    let name = arenas[0].case_name(family);
    Ok(Case { name, series })
}

pub fn connect(arena: &Arena, route: Route, family: Family) -> Result<Pair> {
    let pair = Pair::new(
        route.client(arena),
        vec![route.destination(arena, family)],
        route.server(&arena.pods),
        route.backend(&arena.pods, family),
    )?;
    // The node's own sockets may already have the address that masquerading would give them.
    if arena.contender.proxy().is_some() && route != Route::FromNode {
        let is_right = pair.is_masqueraded()? == route.is_from_outside();
        ensure!(is_right, "the backend sees the wrong source");
    }
    Ok(pair)
}

/// Conntrack keeps a closed connection for two minutes, in a hash table that all labs share. This
/// removes the entries of one namespace.
pub fn flush_conntrack(host: &Host) -> Result<()> {
    const DELETE: u16 = 0x0102;
    const REQUEST_AND_ACKNOWLEDGE: u16 = 5;
    let mut message = [0; 20];
    message[..4].copy_from_slice(&20_u32.to_ne_bytes());
    message[4..6].copy_from_slice(&DELETE.to_ne_bytes());
    message[6..8].copy_from_slice(&REQUEST_AND_ACKNOWLEDGE.to_ne_bytes());
    let (domain, protocol) = (libc::AF_NETLINK.into(), libc::NETLINK_NETFILTER.into());
    let mut socket = host.enter(|| Ok(Socket::new(domain, Type::RAW, Some(protocol))?))?;
    socket.send(&message)?;
    // The answer's header is followed by its error number.
    socket.read_exact(&mut message)?;
    ensure!(message[16..] == [0; 4], "flushing conntrack failed");
    Ok(())
}
