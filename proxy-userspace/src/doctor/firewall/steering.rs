//! The flows whose packets a different mark sends another way under shunt.

use std::collections::BTreeMap;

use ipnet::IpNet;

use super::{
    bdd::Bdd,
    rules::Span,
    space::{LOOPBACK, Link, Party, Space, Variable},
    walk::{Fates, Mark, NO_MARK, Traffic},
};
use crate::doctor::{
    network::{Hop, name_as_number, span},
    policy_routing::{MarkTest, PolicyRouting, RoutingRule, RuleAction},
};

/// What routing reads of a packet, besides its mark.
#[derive(Clone, Copy)]
struct Packet {
    source: Party,
    destination: Party,
    entrance: Link,
    is_own: bool,
}

type Ways = BTreeMap<Hop, Bdd>;

pub struct Steering<'a> {
    pub space: &'a Space<'a>,
    pub routing: &'a PolicyRouting,
}

impl Steering<'_> {
    /// For the request, and for the reply. What egress catches goes by the unmarked route.
    pub fn astray(&self, traffic: Traffic, kube_proxys: &Fates, shunts: &Fates) -> [Bdd; 2] {
        let (space, is_own) = (self.space, traffic.is_own());
        let local = Link::Fixed(LOOPBACK);
        let request = Packet {
            source: Party::Client,
            destination: Party::Backend,
            entrance: if is_own {
                local
            } else {
                Link::Given(Variable::IN_DEVICE)
            },
            is_own,
        };
        let is_caught = traffic.is_caught_at_egress();
        let mark = if is_caught {
            &NO_MARK
        } else {
            &shunts.marks[0]
        };
        let requests = self.differences(request, [&kube_proxys.marks[0], mark], None);
        let requests = space.minus(requests, space.is_local(Party::Backend));
        if is_own || is_caught {
            return [requests, Bdd::NONE];
        }
        let reply = |entrance| {
            let packet = Packet {
                source: Party::Backend,
                destination: Party::Client,
                entrance,
                is_own,
            };
            let moved = Packet {
                source: Party::Frontend,
                entrance: local,
                ..packet
            };
            self.differences(
                packet,
                [&kube_proxys.marks[1], &shunts.marks[1]],
                Some(moved),
            )
        };
        let forwarded = reply(Link::Given(Variable::OUT_DEVICE));
        [
            requests,
            space.choose(space.is_local(Party::Backend), reply(local), forwarded),
        ]
    }

    /// Egress moves a reply that no mark has steered to the request's device, if `moved` is routed there.
    fn differences(&self, packet: Packet, marks: [&Mark; 2], moved: Option<Packet>) -> Bdd {
        let (space, read) = (self.space, self.routing.steering_bits());
        let bits = || (0..32).filter(|bit| read >> bit & 1 != 0);
        if bits().all(|bit| marks[0][bit] == marks[1][bit]) {
            return Bdd::NONE;
        }
        let [wanted, taken] = marks.map(|mark| self.ways(packet, mark));
        let agreeing = |ways: &Ways, among: &dyn Fn(Hop) -> Bdd| {
            space.any(ways.iter().filter_map(|(&hop, &flows)| {
                Some(space.all([flows, *wanted.get(&hop)?, among(hop)]))
            }))
        };
        let mut same = agreeing(&taken, &|_| Bdd::ALL);
        if let Some(moved) = moved {
            let is_entrance = |hop: Hop| space.equals(Variable::IN_DEVICE, hop.device());
            let returned = agreeing(&self.ways(moved, &NO_MARK), &is_entrance);
            let is_steered = space.any(bits().map(|bit| marks[1][bit]));
            same = space.or(same, space.minus(returned, is_steered));
        }
        let encrypted_by_one = self.routing.ipsec.iter().map(|policy| {
            let [first, second] = marks.map(|mark| self.has_mark(mark, policy.mark));
            let is_covered = self.is_in(packet.destination, policy.destination);
            space.and(is_covered, space.xor(first, second))
        });
        space.or(space.not(same), space.any(encrypted_by_one))
    }

    fn ways(&self, packet: Packet, mark: &Mark) -> Ways {
        let space = self.space;
        let (mut ways, mut left, mut jumps) = (Ways::new(), Bdd::ALL, Vec::new());
        let mut take = |hop, flows| {
            let way = ways.entry(hop).or_insert(Bdd::NONE);
            *way = space.or(*way, flows);
            flows
        };
        for rule in &self.routing.rules {
            let landed = jumps.extract_if(.., |&mut (priority, _)| priority <= rule.priority);
            left = space.or(left, space.any(landed.map(|(_, flows)| flows)));
            let flows = space.and(left, self.matching(rule, packet, mark));
            let taken = match rule.action {
                _ if flows.is_empty() => continue,
                RuleAction::Nothing => continue,
                RuleAction::Refuse => take(Hop::Nowhere, flows),
                RuleAction::Goto(priority) => {
                    jumps.push((priority, flows));
                    flows
                }
                RuleAction::Lookup { table, shortest } => {
                    let routes = space.routes(table, packet.destination);
                    let routes = routes
                        .iter()
                        .filter(|it| it.0 >= shortest && it.1 != Hop::Throw);
                    space.any(routes.map(|&(_, hop, routed)| take(hop, space.and(flows, routed))))
                }
            };
            left = space.minus(left, taken);
        }
        take(
            Hop::Nowhere,
            space.or(left, space.any(jumps.iter().map(|it| it.1))),
        );
        ways
    }

    fn matching(&self, rule: &RoutingRule, packet: Packet, mark: &Mark) -> Bdd {
        let space = self.space;
        let among =
            |variable, span: Option<Span>| span.map_or(Bdd::ALL, |it| space.among(variable, [it]));
        let name = rule
            .in_device
            .as_ref()
            .map(|it| name_as_number(it.as_bytes()));
        let matching = space.all([
            Bdd::of(!rule.is_special),
            self.is_in(packet.source, rule.source),
            self.is_in(packet.destination, rule.destination),
            name.map_or(Bdd::ALL, |name| {
                space.on(packet.entrance, |it| it.name == name)
            }),
            among(
                Variable::PROTOCOL,
                rule.protocol.map(|it| (it.into(), it.into())),
            ),
            among(Variable::port(packet.source), rule.source_ports),
            among(Variable::port(packet.destination), rule.destination_ports),
            if packet.is_own {
                among(Variable::UID, rule.uids)
            } else {
                Bdd::of(rule.uids.is_none_or(|(first, _)| first == 0))
            },
            self.has_mark(mark, rule.mark),
        ]);
        space.xor(matching, Bdd::of(rule.is_inverted))
    }

    fn is_in(&self, party: Party, range: IpNet) -> Bdd {
        self.space.among(self.space.address(party), [span(range)])
    }

    fn has_mark(&self, mark: &Mark, MarkTest { value, mask }: MarkTest) -> Bdd {
        let bits = (0..32).filter(|bit| mask >> bit & 1 != 0);
        (self.space).all(bits.map(|bit| self.space.xor(mark[bit], Bdd::of(value >> bit & 1 == 0))))
    }
}
