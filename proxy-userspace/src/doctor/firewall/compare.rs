//! Where the fates of flows under shunt depart from those under kube-proxy.
//!
//! At first a variable stands for each named set and each large chain. Only those that leave the answer
//! in doubt are looked into, and the walks repeated.

use std::{cell::RefCell, collections::HashSet};

use anyhow::ensure;
use proxy_common::{Protocol, blocks::Stage};

use super::{
    Scene,
    bdd::Bdd,
    rules::Verdict,
    space::{Party, Space, Unknown, Variable},
    steering::Steering,
    walk::{Course, Effect, Fates, Proxy, Traffic},
};
use crate::doctor::network::span;

const MOST_ROUNDS: usize = 6;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Aim {
    Blocks,
    /// Also the flows that only shunt's node stops.
    Everything,
}

pub struct Comparison<'a> {
    pub space: Space<'a>,
    pub kube_proxy: Fates<'a>,
    pub shunt: Fates<'a>,
    /// The flows that both let pass, by different ways.
    pub astray: Bdd,
    /// The facts of all flows that shunt must not translate there.
    pub blocked: Bdd,
    /// What looking into could narrow the answer.
    vague: HashSet<Unknown>,
}

pub fn compare<'a>(
    scene: &'a Scene<'a>,
    traffic: Traffic,
    aim: Aim,
) -> anyhow::Result<Comparison<'a>> {
    let mut expanded = HashSet::new();
    let mut comparison = Comparison::make(scene, traffic, aim, &expanded);
    ensure!(
        !comparison.space.is_spent(),
        "they tell too many flows apart"
    );
    for _ in 1..MOST_ROUNDS {
        if comparison.vague.is_empty() {
            break;
        }
        expanded.extend(&comparison.vague);
        let finer = Comparison::make(scene, traffic, aim, &expanded);
        // The coarser answer blocks more, and never less.
        if finer.space.is_spent() {
            break;
        }
        comparison = finer;
    }
    Ok(comparison)
}

impl<'a> Comparison<'a> {
    fn make(scene: &'a Scene<'a>, traffic: Traffic, aim: Aim, expanded: &HashSet<Unknown>) -> Self {
        let space = Space::new(scene.network, &scene.devices);
        let course = Course {
            scene,
            space: &space,
            traffic,
            expanded,
            summaries: RefCell::default(),
        };
        let flows = domain(scene, &space, traffic);
        let kube_proxy = course.walk(Proxy::KubeProxy, flows);
        // A socket that is not translated gets a second chance at egress, where rules see the frontend.
        let is_socket = traffic == Traffic::Service(Stage::Socket);
        let wants_cuts = aim == Aim::Everything || is_socket;
        let may_stray = scene.routing.steering_bits() != 0
            || scene.routing.reads_headers()
            || (!traffic.is_caught_at_egress() && scene.firewall.has(&Verdict::Divert));
        let stopped = space.possibly(space.minus(flows, kube_proxy.passed[2]));
        let shunt = course.walk(
            Proxy::Shunt,
            if wants_cuts || may_stray {
                flows
            } else {
                stopped
            },
        );

        let steering = Steering {
            space: &space,
            routing: scene.routing,
        };
        let ways = steering.astray(traffic, &kube_proxy, &shunt);
        let legs = || (0..3).map(|leg| (kube_proxy.passed[leg], shunt.passed[leg], ways[leg]));
        let astray =
            space.any(legs().map(|(before, now, astray)| space.all([astray, before, now])));
        let opened = space.any(legs().map(|(before, now, _)| space.minus(now, before)));
        let [diverted, diverted_before] =
            [&shunt, &kube_proxy].map(|it| it.flows_of(&space, Effect::Diverts));
        let mut cut = Bdd::NONE;
        if wants_cuts {
            cut = space
                .any(legs().map(|(before, now, _)| {
                    space.minus(before, space.or(now, space.plainly(now)))
                }));
        }
        let wrong = space.any([
            opened,
            astray,
            space.minus(diverted, diverted_before),
            if is_socket { cut } else { Bdd::NONE },
        ]);

        // No harm comes of blocking what kube-proxy's node stops in any case.
        let (mut in_doubt, working) = (
            space.possibly(space.or(wrong, cut)),
            kube_proxy.working(&space),
        );
        if !is_socket {
            in_doubt = space.and(in_doubt, space.possibly(working));
        }
        let summaries = course.summaries.into_inner();
        let deciding = [working, wrong, cut].map(|it| space.and(it, in_doubt));
        let places: HashSet<_> = deciding
            .into_iter()
            .flat_map(|it| space.support(it))
            .collect();
        let vague = places.into_iter().filter_map(|place| {
            space.unknown_at(place).filter(|unknown| match unknown {
                Unknown::Doubt => false,
                Unknown::Set(_) => true,
                Unknown::Chain(_) => {
                    !traffic.is_caught_at_egress() && summaries.is_one_sided(space.variable(place))
                }
            })
        });
        let mut blocked = space.possibly(wrong);
        // Rules read a socket's owner, who need not be the user that the programs see connect it.
        if is_socket {
            blocked = space.for_any(Variable::UID, blocked);
        }
        Self {
            vague: vague.collect(),
            blocked,
            space,
            kube_proxy,
            shunt,
            astray,
        }
    }
}

fn domain(scene: &Scene, space: &Space, traffic: Traffic) -> Bdd {
    let protocols = [Protocol::Tcp, Protocol::Udp, Protocol::Sctp];
    let flows = space.among(
        Variable::PROTOCOL,
        protocols.map(|it| (it as u128, it as u128)),
    );
    if traffic != Traffic::Encrypted {
        return flows;
    }
    let peers = scene.routing.ipsec.iter().map(|it| span(it.destination));
    space.all([
        flows,
        space.flag(Variable::MASQUERADES),
        space.not(space.is_local(Party::Backend)),
        space.among(space.address(Party::Backend), peers),
    ])
}
