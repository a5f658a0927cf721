//! Takes the first request and the first reply of all flows at once through the rules, as either proxy
//! would have it. Each rule splits the set of flows that comes to it.
//!
//! kube-proxy's own chains are not read. What they do is written down here.

mod chains;
mod matching;
mod summary;

use std::{cell::RefCell, collections::HashSet, ptr};

use proxy_common::{Probing, Protocol, blocks::Stage, probe};

pub use self::summary::Summaries;
use super::{
    Scene,
    bdd::Bdd,
    rules::{Action, BaseChain, DNAT_PRIORITY, Field, Hook, Rule, SNAT_PRIORITY, Table},
    space::{LOOPBACK, Link, Party, Space, Unknown, Variable},
};
use crate::model::ProxyMode;

const MASQUERADE_BIT: usize = 14;
/// Where a netfilter link takes probes in.
const CHECKPOINT_PRIORITY: i32 = DNAT_PRIORITY - 1;

/// For each bit, from the lowest, the flows in which it is set.
pub type Mark = [Bdd; 32];
pub const NO_MARK: Mark = [Bdd::NONE; 32];

/// Which flows are walked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Traffic {
    Service(Stage),
    /// As at [`Stage::Ingress`], but only the second crossing of the stack that IPsec needs.
    Encrypted,
    /// To a `healthCheckNodePort`. Like the next it is not translated, and has only a backend.
    HealthCheck,
    /// To no Service. kube-proxy accepts its replies all the same.
    Direct,
}

impl Traffic {
    pub fn is_own(self) -> bool {
        matches!(self, Self::Service(Stage::Socket | Stage::OwnEgress))
    }

    pub fn is_caught_at_egress(self) -> bool {
        matches!(
            self,
            Self::Service(Stage::OwnEgress | Stage::ForwardedEgress)
        )
    }

    pub fn is_translated(self) -> bool {
        matches!(self, Self::Service(_) | Self::Encrypted)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    KubeProxy,
    Shunt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leg {
    Probe,
    Request,
    Reply,
}

/// A rule, or a chain's policy.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub table: &'a Table,
    pub base: &'a BaseChain,
    pub chain: &'a str,
    pub rule: Option<&'a Rule>,
}

impl Site<'_> {
    pub fn is(&self, other: &Self) -> bool {
        self.rule.map(ptr::from_ref) == other.rule.map(ptr::from_ref)
            && ptr::eq(self.base, other.base)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Drops,
    /// It keeps them from kube-proxy's translation.
    Untracks,
    Diverts,
    /// It changes the mark by which a probe is known.
    SpoilsProbe,
    Accepts,
    /// It writes these bits of the packet's mark or the connection's.
    Marks(u32),
    Helps,
}

impl Effect {
    pub fn is_final(self) -> bool {
        matches!(
            self,
            Self::Drops | Self::Untracks | Self::Diverts | Self::SpoilsProbe
        )
    }
}

/// What a rule has done to some flows.
#[derive(Clone, Copy)]
pub struct Event<'a> {
    pub site: Site<'a>,
    pub leg: Leg,
    pub effect: Effect,
    pub flows: Bdd,
    /// The packet's, before that.
    pub mark: Mark,
}

impl Event<'_> {
    /// Whether its rule only copies one mark to the other.
    pub fn copies_a_mark(&self) -> bool {
        let mut actions = self.site.rule.iter().flat_map(|rule| &rule.actions);
        actions.any(|it| matches!(it, Action::Mark { field, value, .. } if ![Field::Zero, *field].contains(&value.field)))
    }
}

pub struct Fates<'a> {
    pub passing: Bdd,
    /// Those that took an accept which kube-proxy would add, and which is not there.
    pub supposed: Bdd,
    pub events: Vec<Event<'a>>,
    /// As routing reads them, for the request and for the reply.
    pub marks: [Mark; 2],
}

impl Fates<'_> {
    pub fn flows_of(&self, space: &Space, effect: Effect) -> Bdd {
        let events = self.events.iter().filter(|it| it.effect == effect);
        space.any(events.map(|it| it.flows))
    }
}

/// What the walks of both proxies have in common.
pub struct Course<'a, 's> {
    pub scene: &'a Scene<'a>,
    pub space: &'s Space<'a>,
    pub traffic: Traffic,
    /// The sets and large chains that are looked into. Variables stand for the others.
    pub expanded: &'s HashSet<Unknown>,
    pub summaries: RefCell<Summaries>,
}

impl<'a> Course<'a, '_> {
    pub fn walk(&self, proxy: Proxy, flows: Bdd) -> Fates<'a> {
        let space = self.space;
        let mut fates = Fates {
            passing: Bdd::NONE,
            supposed: Bdd::NONE,
            events: Vec::new(),
            marks: [NO_MARK; 2],
        };
        let sees_frontend = proxy == Proxy::Shunt && self.traffic.is_caught_at_egress();
        let server = if sees_frontend {
            Party::Frontend
        } else {
            Party::Backend
        };
        for is_server_local in [false, true] {
            let part = space.xor(space.is_local(server), Bdd::of(!is_server_local));
            let mut walk = Walk {
                course: self,
                space,
                proxy,
                fates: &mut fates,
                part,
                flows: space.and(flows, part),
                is_server_local,
                packet: Packet::to(server),
                connection: Connection::to(server),
                awaits_kube_proxy: false,
                may_suppose: false,
            };
            walk.request();
            if proxy == Proxy::KubeProxy || self.traffic != Traffic::Encrypted {
                walk.reply();
            }
            let passing = walk.flows;
            fates.passing = space.or(fates.passing, passing);
        }
        fates
    }
}

struct Walk<'a, 'w> {
    course: &'w Course<'a, 'w>,
    space: &'w Space<'a>,
    proxy: Proxy,
    fates: &'w mut Fates<'a>,
    /// The flows whose server is, or is not, the node itself.
    part: Bdd,
    /// Those that have got this far.
    flows: Bdd,
    is_server_local: bool,
    packet: Packet,
    connection: Connection,
    /// Whether kube-proxy has yet to translate it.
    awaits_kube_proxy: bool,
    /// Whether kube-proxy would have put an accept in the hooked chain, and that is not there.
    may_suppose: bool,
}

#[derive(Clone, Copy)]
struct Packet {
    leg: Leg,
    hook: Hook,
    /// The destination of a request, and the source of a reply.
    server: Party,
    /// The flows in which the node's address stands for the client's.
    masqueraded: Bdd,
    devices: [Link; 2],
    mark: Mark,
    untracked: Bdd,
    invalid: Bdd,
}

impl Packet {
    fn to(server: Party) -> Self {
        Self {
            leg: Leg::Request,
            hook: Hook::Ingress,
            server,
            masqueraded: Bdd::NONE,
            devices: [Link::None; 2],
            mark: NO_MARK,
            untracked: Bdd::NONE,
            invalid: Bdd::NONE,
        }
    }
}

/// Conntrack's entry.
#[derive(Clone, Copy)]
struct Connection {
    dialled: Party,
    /// Whom it expects the reply from.
    answerer: Party,
    masqueraded: Bdd,
    mark: Mark,
}

impl Connection {
    fn to(server: Party) -> Self {
        Self {
            dialled: server,
            answerer: server,
            masqueraded: Bdd::NONE,
            mark: NO_MARK,
        }
    }
}

fn mark_of(number: u32) -> Mark {
    std::array::from_fn(|bit| Bdd::of(number >> bit & 1 != 0))
}

impl<'a> Walk<'a, '_> {
    fn is_ipvs(&self) -> bool {
        self.proxy == Proxy::KubeProxy && self.course.scene.setup.mode == ProxyMode::Ipvs
    }

    /// The flows that kube-proxy marks for its masquerade.
    fn masquerades(&self) -> Bdd {
        if self.proxy == Proxy::KubeProxy && self.course.traffic.is_translated() {
            return self.space.flag(Variable::MASQUERADES);
        }
        Bdd::NONE
    }

    fn toward_client(&self) -> Link {
        if self.course.traffic.is_own() {
            return Link::Fixed(LOOPBACK);
        }
        Link::Given(Variable::IN_DEVICE)
    }

    fn toward_server(&self) -> Link {
        match self.connection.answerer {
            server @ Party::Frontend => Link::Toward(server),
            _ if self.is_server_local => Link::Fixed(LOOPBACK),
            server if self.course.traffic.is_own() => Link::Toward(server),
            _ => Link::Given(Variable::OUT_DEVICE),
        }
    }

    fn start_over(&mut self, server: Party) {
        (self.packet, self.connection) = (Packet::to(server), Connection::to(server));
    }

    fn request(&mut self) {
        let (traffic, mut entrance) = (self.course.traffic, self.toward_client());
        match (self.proxy, traffic) {
            (Proxy::KubeProxy, _) if traffic.is_translated() => {
                self.start_over(Party::Frontend);
                self.awaits_kube_proxy = true;
            }
            (Proxy::Shunt, Traffic::Service(Stage::Ingress)) => self.probe(),
            (Proxy::Shunt, Traffic::Encrypted) => {
                entrance = self.space.device_named("shunt0");
                // Conntrack never sees the replies to this tuple.
                self.packet.invalid = self.space.equals(Variable::PROTOCOL, Protocol::Tcp as u8);
                self.packet.masqueraded = Bdd::ALL;
            }
            _ => {}
        }
        if traffic.is_own() {
            // The hook keeps the device that was chosen for the frontend.
            let exit = if self.is_ipvs() {
                entrance
            } else {
                self.toward_server()
            };
            self.hook(Hook::Output, [Link::None, exit]);
        } else {
            self.arrive(entrance);
        }
        self.note_mark(0);
        let mut is_from_node = traffic.is_own();
        // IPVS takes it in, and sends it on as if it were the node's own.
        if self.is_ipvs() && self.awaits_kube_proxy {
            if !is_from_node {
                self.hook(Hook::Input, [entrance, Link::None]);
            }
            self.translate();
            if self.is_server_local {
                return;
            }
            self.hook(Hook::Output, [Link::None, self.toward_server()]);
            is_from_node = true;
        }
        let entrance = (!is_from_node).then_some(entrance);
        self.go_on(entrance, self.toward_server(), self.is_server_local);
    }

    fn reply(&mut self) {
        let is_own = self.course.traffic.is_own();
        self.packet = Packet {
            leg: Leg::Reply,
            masqueraded: self.connection.masqueraded,
            invalid: self.packet.untracked,
            ..Packet::to(self.connection.answerer)
        };
        let entrance = (!self.is_server_local).then(|| self.toward_server());
        match entrance {
            Some(entrance) => self.arrive(entrance),
            None => self.hook(Hook::Output, [Link::None, self.toward_client()]),
        }
        self.note_mark(1);
        self.go_on(entrance, self.toward_client(), is_own);
    }

    /// Leaves the translated copy, with the mark that the probe has earned.
    fn probe(&mut self) {
        let (space, setup) = (self.space, self.course.scene.setup);
        let (mut mark, first_event) = (NO_MARK, self.fates.events.len());
        if setup.probing != Probing::None {
            self.start_over(Party::Frontend);
            self.packet.leg = Leg::Probe;
            if setup.probing == Probing::Route {
                self.packet.mark = mark_of(probe::MARK);
            }
            self.arrive(self.toward_client());
            mark = self.packet.mark;
        }
        if setup.probing == Probing::Route {
            let bits = (0..32).filter(|bit| probe::MASK >> bit & 1 != 0);
            let changed = bits.map(|bit| {
                let now = std::mem::replace(&mut mark[bit], Bdd::NONE);
                space.xor(now, mark_of(probe::MARK)[bit])
            });
            let mut spoilt = space.and(space.any(changed), self.flows);
            self.flows = space.minus(self.flows, spoilt);
            mark[MASQUERADE_BIT] = Bdd::NONE;
            for at in (first_event..self.fates.events.len()).rev() {
                let event = self.fates.events[at];
                if matches!(event.effect, Effect::Marks(bits) if bits & probe::MASK != 0) {
                    self.note(
                        event.site,
                        Effect::SpoilsProbe,
                        space.and(spoilt, event.flows),
                    );
                    spoilt = space.minus(spoilt, event.flows);
                }
            }
        }
        self.start_over(Party::Backend);
        let asked = mark_of(setup.mark);
        self.packet.mark = std::array::from_fn(|bit| space.or(mark[bit], asked[bit]));
    }

    fn arrive(&mut self, entrance: Link) {
        self.hook(Hook::Ingress, [entrance, Link::None]);
        self.hook(Hook::Prerouting, [entrance, Link::None]);
    }

    /// From routing on. A packet of the node's own has no entrance.
    fn go_on(&mut self, entrance: Option<Link>, exit: Link, is_for_node: bool) {
        if let Some(entrance) = entrance {
            if is_for_node {
                return self.hook(Hook::Input, [entrance, Link::None]);
            }
            self.hook(Hook::Forward, [entrance, exit]);
        }
        self.hook(Hook::Postrouting, [entrance.unwrap_or(Link::None), exit]);
        self.hook(Hook::Egress, [Link::None, exit]);
        if is_for_node {
            self.arrive(exit);
            self.hook(Hook::Input, [exit, Link::None]);
        }
    }

    fn note_mark(&mut self, leg: usize) {
        for (known, bit) in self.fates.marks[leg].iter_mut().zip(self.packet.mark) {
            *known = self.space.choose(self.part, bit, *known);
        }
    }

    fn hook(&mut self, hook: Hook, devices: [Link; 2]) {
        (self.packet.hook, self.packet.devices) = (hook, devices);
        let firewall = self.course.scene.firewall;
        let mut bases: Vec<_> = firewall.bases().filter(|it| it.1.hook == hook).collect();
        bases.sort_by_key(|(_, base)| (base.turn(), !base.is_nat, base.priority));
        let nat_turn = match hook {
            Hook::Prerouting | Hook::Output => DNAT_PRIORITY,
            Hook::Input | Hook::Postrouting => SNAT_PRIORITY,
            _ => i32::MAX,
        };
        let (early, rest) = bases.split_at(bases.partition_point(|it| it.1.turn() < nat_turn));
        let (nat, late) = rest.split_at(rest.partition_point(|it| it.1.is_nat));
        let probing = self.course.scene.setup.probing;
        let is_checked =
            (self.packet.leg, probing, hook) == (Leg::Probe, Probing::Netfilter, Hook::Prerouting);
        for &(table, base) in early {
            if !is_checked || base.priority < CHECKPOINT_PRIORITY {
                self.filter(table, base);
            }
        }
        if nat_turn == i32::MAX || is_checked {
            return;
        }
        // Of two with one priority the newer comes first, and which that is cannot be read.
        for &(table, base) in late {
            if self.awaits_kube_proxy && base.priority == DNAT_PRIORITY && !base.drops {
                self.filter(table, base);
            }
        }
        match (self.packet.leg, nat_turn) {
            (Leg::Reply, DNAT_PRIORITY) => self.packet.masqueraded = Bdd::NONE,
            (Leg::Reply, _) => self.packet.server = self.connection.dialled,
            (_, DNAT_PRIORITY) => self.destination_nat(nat),
            _ => self.source_nat(nat),
        }
        for &(table, base) in late {
            self.filter(table, base);
        }
    }

    fn destination_nat(&mut self, bases: &[(&'a Table, &'a BaseChain)]) {
        // A packet that has come round by the loopback has been here before.
        if self.course.traffic.is_own() && self.packet.hook == Hook::Prerouting {
            return;
        }
        let was_translated = self.connection.answerer != self.connection.dialled;
        for &(table, base) in bases.iter().filter(|_| !was_translated) {
            // Where its jump is not there to tell, kube-proxy comes first among its equals.
            let has_jump = table.jumps(&base.name, "KUBE-SERVICES");
            if !self.awaits_kube_proxy || base.priority < DNAT_PRIORITY || has_jump {
                self.base_chain(table, base, self.space.not(self.packet.untracked));
            }
        }
        if self.awaits_kube_proxy {
            let bit = self.packet.mark[MASQUERADE_BIT];
            self.packet.mark[MASQUERADE_BIT] = self.space.or(bit, self.masquerades());
            if !self.is_ipvs() {
                self.translate();
            }
        }
    }

    fn translate(&mut self) {
        (self.packet.server, self.connection.answerer) = (Party::Backend, Party::Backend);
        self.awaits_kube_proxy = false;
    }

    fn source_nat(&mut self, bases: &[(&'a Table, &'a BaseChain)]) {
        let space = self.space;
        if self.packet.hook == Hook::Postrouting {
            self.connection.masqueraded = self.masquerades();
            let bit = self.packet.mark[MASQUERADE_BIT];
            self.packet.mark[MASQUERADE_BIT] = space.minus(bit, self.masquerades());
        }
        for &(table, base) in bases {
            let settled = space.or(self.packet.untracked, self.connection.masqueraded);
            self.base_chain(table, base, space.not(settled));
        }
        self.packet.masqueraded = space.or(self.packet.masqueraded, self.connection.masqueraded);
    }

    fn filter(&mut self, table: &'a Table, base: &'a BaseChain) {
        let (space, devices) = (self.space, self.packet.devices);
        let side = match base.hook {
            Hook::Ingress => 0,
            Hook::Egress => 1,
            _ => return self.base_chain(table, base, Bdd::ALL),
        };
        space.reads_network.set(true);
        for device in space.network.devices().filter(|it| base.is_on(&it.name)) {
            let mut flows = space.on(devices[side], |it| it.index == device.index);
            // The facts name a bridge, and any of its ports may be the one.
            if let Some(bridge) = space.network.bridge_of(device.index) {
                let is_another = space.doubt(("port", device.index, devices[side]));
                let on_bridge = space.on(devices[side], |it| it.index == bridge);
                flows = space.or(flows, space.minus(on_bridge, is_another));
            }
            self.packet.devices[side] = Link::Fixed(device.index);
            self.base_chain(table, base, flows);
        }
        self.packet.devices = devices;
    }

    fn note(&mut self, site: Site<'a>, effect: Effect, flows: Bdd) {
        if !flows.is_empty() {
            self.fates.events.push(Event {
                site,
                leg: self.packet.leg,
                effect,
                flows,
                mark: self.packet.mark,
            });
        }
    }
}
