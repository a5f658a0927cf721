//! Takes a trip's first request and first reply through the rules, as either proxy would have it.
//!
//! kube-proxy's own chains are not read. What they do is written down here.

mod matching;

use super::{
    rules::{Action, BaseChain, Field, Firewall, Hook, Rule, Table, Verdict, is_kube_proxys},
    trip::{Origin, Purpose, Region, Trip, Variable, span},
};
use crate::doctor::network::{Device, OWN_DEVICE};

/// The priority of destination NAT. Every NAT chain runs then, whatever its own.
const NAT_PRIORITY: i32 = -100;
const MASQUERADE_MARK: u128 = 0x4000;
/// The kernel allows no loop, but a reading that changes have disturbed may have one.
const DEEPEST: usize = 64;
/// Rules and set elements, over the walks to the Services of one IP family, and again over those to
/// the ports that none has yet.
const MOST_STEPS: u64 = 50_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// In iptables or nftables mode.
    Netfilter,
    Ipvs,
    Shunt {
        mark: u32,
    },
}

/// A rule, or a chain's policy.
#[derive(Clone, Copy)]
pub struct Site<'a> {
    pub table: &'a Table,
    pub base: &'a BaseChain,
    pub chain: &'a str,
    pub rule: Option<&'a Rule>,
}

#[derive(Clone, Copy)]
pub enum Fate<'a> {
    Passes,
    Dropped {
        site: Site<'a>,
        is_reply: bool,
    },
    /// The rule keeps it from kube-proxy's translation.
    Untranslated(Site<'a>),
    Diverted(Site<'a>),
    /// By shunt's source ranges.
    Refused,
}

/// Which of the rules with doubts match.
#[derive(Clone, Copy)]
pub enum Guess<'a> {
    None,
    Only(&'a Rule),
    All,
}

/// What the walks of one trip have in common.
pub struct Notes<'a> {
    pub region: Region,
    /// The rules whose doubts had to be guessed.
    pub guessed: Vec<Site<'a>>,
    /// The rules that may read the destination, and would find the frontend only under kube-proxy.
    pub opaque: Vec<Site<'a>>,
    pub steps: u64,
}

impl Notes<'_> {
    pub fn after(steps: u64) -> Self {
        Self {
            region: Region::ALL,
            guessed: Vec::new(),
            opaque: Vec::new(),
            steps,
        }
    }

    /// From then on walks end early, and their outcomes mean nothing.
    pub fn is_spent(&self) -> bool {
        self.steps > MOST_STEPS
    }
}

pub struct Outcome<'a> {
    pub fate: Fate<'a>,
    /// The rules that accepted it, and whether that was the reply.
    pub accepts: Vec<(Site<'a>, bool)>,
    /// Whether it took an accept that kube-proxy would add, and that is not there.
    pub is_supposed: bool,
}

pub struct Walk<'a, 'w> {
    firewall: &'a Firewall,
    trip: &'w Trip<'w>,
    values: [u128; 5],
    proxy: Proxy,
    guess: Guess<'a>,
    notes: &'w mut Notes<'a>,
    outcome: Outcome<'a>,
    stage: Stage,
    /// Whether the hook is past prerouting.
    is_late: bool,
    is_untracked: bool,
    has_passed_nat: bool,
    devices: [Option<&'w Device>; 2],
    mark: u128,
    connection_mark: u128,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    ToFrontend,
    ToBackend,
    Reply,
}

/// How a chain ends.
enum Exit<'a> {
    /// By this rule, or at the chain's end.
    Return(Option<Site<'a>>),
    Accept(Site<'a>),
    /// By kube-proxy's NAT chain.
    Translated,
}

/// The error ends the trip.
type Step<'a, T = ()> = Result<T, Fate<'a>>;

impl<'a, 'w> Walk<'a, 'w> {
    pub fn take(
        firewall: &'a Firewall,
        trip: &'w Trip<'w>,
        proxy: Proxy,
        guess: Guess<'a>,
        notes: &'w mut Notes<'a>,
    ) -> Outcome<'a> {
        let mut walk = Self {
            firewall,
            trip,
            values: trip.values(),
            proxy,
            guess,
            notes,
            outcome: Outcome {
                fate: Fate::Passes,
                accepts: Vec::new(),
                is_supposed: false,
            },
            stage: Stage::ToFrontend,
            is_late: false,
            is_untracked: false,
            has_passed_nat: false,
            devices: [None; 2],
            mark: 0,
            connection_mark: 0,
        };
        if let Err(fate) = walk.request().and_then(|()| walk.reply()) {
            walk.outcome.fate = fate;
        }
        walk.outcome
    }

    fn is_shunt(&self) -> bool {
        matches!(self.proxy, Proxy::Shunt { .. })
    }

    fn request(&mut self) -> Step<'a> {
        let way = &self.trip.way;
        // Its own packets meet shunt only after the last hook.
        if way.origin == Origin::Node {
            let exit = if self.is_shunt() {
                &OWN_DEVICE
            } else {
                way.entrance
            };
            self.devices = [None, Some(exit)];
            return self.hook(Hook::Output);
        }
        if let (Proxy::Shunt { mark }, true) = (self.proxy, way.purpose.is_translated()) {
            self.admit()?;
            (self.stage, self.mark) = (Stage::ToBackend, mark.into());
        }
        for device in way.port.into_iter().chain([way.entrance]) {
            self.devices = [Some(device), None];
            self.hook(Hook::Ingress)?;
        }
        self.hook(Hook::Prerouting)?;
        if self.is_destination_local() {
            self.hook(Hook::Input)?;
            // IPVS sends it on as if it were the node's own, and CNIs enforce their policies there.
            if self.proxy == Proxy::Ipvs && self.awaits_kube_proxy() && way.exit.is_some() {
                (self.stage, self.devices) = (Stage::ToBackend, [None, way.exit]);
                self.hook(Hook::Output)?;
            }
            return Ok(());
        }
        self.devices[1] = way.exit;
        self.hook(Hook::Forward)
    }

    fn reply(&mut self) -> Step<'a> {
        let way = &self.trip.way;
        if way.origin == Origin::Node || way.exit.is_none() {
            return Ok(());
        }
        (self.stage, self.mark, self.devices) = (Stage::Reply, 0, [way.exit, None]);
        self.hook(Hook::Prerouting)?;
        self.devices[1] = Some(way.entrance);
        self.hook(Hook::Forward)
    }

    fn admit(&mut self) -> Step<'a> {
        let Some(ranges) = &self.trip.way.admitted else {
            return Ok(());
        };
        let client = self.values[Variable::Client as usize];
        for &range in ranges.iter() {
            (self.notes.region).narrow(Variable::Client, client, span(range));
        }
        let is_admitted = ranges.iter().any(|range| range.contains(&self.trip.client));
        is_admitted.then_some(()).ok_or(Fate::Refused)
    }

    fn is_destination_local(&self) -> bool {
        let way = &self.trip.way;
        match self.stage {
            // IPVS mode gives the node every frontend's address.
            Stage::ToFrontend => {
                way.is_frontend_local || (self.proxy == Proxy::Ipvs && way.purpose.is_translated())
            }
            Stage::ToBackend => way.exit.is_none(),
            Stage::Reply => false,
        }
    }

    /// Whether kube-proxy has yet to translate it.
    fn awaits_kube_proxy(&self) -> bool {
        !self.is_shunt() && self.trip.way.purpose.is_translated() && self.stage == Stage::ToFrontend
    }

    fn pass_nat(&mut self) {
        if self.awaits_kube_proxy() {
            if self.trip.way.masquerades {
                self.mark |= MASQUERADE_MARK;
            }
            if self.proxy == Proxy::Netfilter {
                self.stage = Stage::ToBackend;
            }
        }
        self.has_passed_nat = true;
    }

    fn hook(&mut self, hook: Hook) -> Step<'a> {
        self.is_late = hook > Hook::Prerouting;
        let tables = self.firewall.tables.iter();
        let bases = tables.flat_map(|table| table.bases.iter().map(move |base| (table, base)));
        let mut bases: Vec<_> = bases.filter(|(_, base)| base.hook == hook).collect();
        let priority = |base: &BaseChain| {
            if base.is_nat {
                NAT_PRIORITY
            } else {
                base.priority
            }
        };
        bases.sort_by_key(|(_, base)| (priority(base), base.priority));
        let has_nat = matches!(hook, Hook::Prerouting | Hook::Output);
        for (table, base) in bases {
            if has_nat && priority(base) > NAT_PRIORITY {
                self.pass_nat();
            }
            if self.meets(table, base) {
                self.base_chain(table, base)?;
            }
        }
        if has_nat {
            self.pass_nat();
        }
        Ok(())
    }

    fn meets(&self, table: &Table, base: &BaseChain) -> bool {
        if base.hook == Hook::Ingress {
            return self.devices[0].is_some_and(|device| base.is_on(&device.name));
        }
        if !base.is_nat {
            return true;
        }
        // Where its jump is not there to tell, kube-proxy comes first among its equals.
        let follows_kube_proxy = self.awaits_kube_proxy()
            && base.priority >= NAT_PRIORITY
            && !table.jumps(&base.name, "KUBE-SERVICES");
        let is_open = !self.has_passed_nat && !self.is_untracked;
        base.hook == Hook::Prerouting && is_open && !follows_kube_proxy
    }

    fn base_chain(&mut self, table: &'a Table, base: &'a BaseChain) -> Step<'a> {
        let policy = Site {
            table,
            base,
            chain: &base.name,
            rule: None,
        };
        let is_reply = self.stage == Stage::Reply;
        let exit = self.chain(policy, 0).and_then(|exit| match exit {
            Exit::Return(_) if base.drops => Err(Fate::Dropped {
                site: policy,
                is_reply,
            }),
            exit => Ok(exit),
        });
        match exit {
            Ok(Exit::Accept(site) | Exit::Return(Some(site)))
                if base.is_nat
                    && self.proxy == Proxy::Netfilter
                    && self.awaits_kube_proxy()
                    && table.jumps(&base.name, "KUBE-SERVICES") =>
            {
                return Err(Fate::Untranslated(site));
            }
            Ok(Exit::Accept(site)) => self.outcome.accepts.push((site, is_reply)),
            Ok(Exit::Translated) => self.pass_nat(),
            Ok(Exit::Return(_)) => {}
            Err(Fate::Dropped { site, .. }) if self.would_be_accepted(site) => {
                self.outcome.is_supposed = true;
            }
            Err(fate) => return Err(fate),
        }
        Ok(())
    }

    /// Whether kube-proxy, were its chains there, would save the packet from a drop of all that is left.
    fn would_be_accepted(&self, site: Site) -> bool {
        let chain = match (site.table.name.as_str(), site.chain) {
            ("filter", "FORWARD") => "KUBE-FORWARD",
            ("filter", "INPUT") => "KUBE-NODEPORTS",
            _ => return false,
        };
        let drops_all = (site.rule).is_none_or(|it| it.tests.is_empty() && it.doubts.is_empty());
        drops_all && !site.table.jumps(site.chain, chain) && self.is_accepted_by(chain)
    }

    /// By one of kube-proxy's chains in the filter table.
    fn is_accepted_by(&self, chain: &str) -> bool {
        match chain {
            _ if self.is_shunt() => false,
            "KUBE-FORWARD" => self.stage == Stage::Reply || self.mark & MASQUERADE_MARK != 0,
            "KUBE-NODEPORTS" | "KUBE-NODE-PORT" => self.trip.way.purpose == Purpose::HealthCheck,
            _ => false,
        }
    }

    fn chain(&mut self, chain: Site<'a>, depth: usize) -> Step<'a, Exit<'a>> {
        for rule in chain.table.rules(chain.chain) {
            if depth == DEEPEST || self.notes.is_spent() {
                break;
            }
            let rule_at = Site {
                rule: Some(rule),
                ..chain
            };
            if !self.matches(rule, rule_at) {
                continue;
            }
            for action in &rule.actions {
                if let Some(verdict) = self.act(action, rule_at)?
                    && let Some(exit) = self.follow(verdict, rule_at, depth)?
                {
                    return Ok(exit);
                }
            }
        }
        Ok(Exit::Return(None))
    }

    fn act(&mut self, action: &'a Action, site: Site<'a>) -> Step<'a, Option<&'a Verdict>> {
        match action {
            Action::Decide(verdict) => return Ok(Some(verdict)),
            Action::Dispatch(operands, set) => {
                return Ok(self.find(operands, set).and_then(|it| it.verdict.as_ref()));
            }
            Action::Mark { field, keep, value } => {
                let value = value.apply(self.read(value.field).0);
                let mark = match field {
                    Field::Mark => &mut self.mark,
                    _ => &mut self.connection_mark,
                };
                *mark = (*mark & keep) ^ value;
            }
            Action::Untrack if self.proxy == Proxy::Netfilter && self.awaits_kube_proxy() => {
                return Err(Fate::Untranslated(site));
            }
            Action::Untrack => self.is_untracked = true,
            Action::Scramble(_) | Action::Help => {}
        }
        Ok(None)
    }

    /// `None` if the chain goes on.
    fn follow(
        &mut self,
        verdict: &'a Verdict,
        site: Site<'a>,
        depth: usize,
    ) -> Step<'a, Option<Exit<'a>>> {
        let is_reply = self.stage == Stage::Reply;
        Ok(match verdict {
            Verdict::Drop => return Err(Fate::Dropped { site, is_reply }),
            Verdict::Divert => return Err(Fate::Diverted(site)),
            Verdict::Accept => Some(Exit::Accept(site)),
            Verdict::Queue => {
                if self.awaits_kube_proxy() {
                    self.notes.opaque.push(site);
                }
                Some(Exit::Accept(site))
            }
            Verdict::Return => Some(Exit::Return(Some(site))),
            Verdict::Jump(chain) | Verdict::Goto(chain) if is_kube_proxys(chain) => {
                if site.base.is_nat {
                    self.awaits_kube_proxy().then_some(Exit::Translated)
                } else {
                    self.is_accepted_by(chain).then_some(Exit::Accept(site))
                }
            }
            Verdict::Jump(chain) => {
                let exit = self.chain(Site { chain, ..site }, depth + 1)?;
                (!matches!(exit, Exit::Return(_))).then_some(exit)
            }
            Verdict::Goto(chain) => Some(self.chain(Site { chain, ..site }, depth + 1)?),
        })
    }
}

#[cfg(test)]
mod tests {
    use proxy_common::Protocol;

    use super::*;
    use crate::{
        doctor::firewall::{
            Language,
            trip::{Evidence, Way},
        },
        plan::IpFamily,
    };

    /// The kernel refuses such rules, so no lab can have them.
    #[test]
    fn a_cycle_of_jumps_ends_with_the_budget() {
        let jump = || Rule {
            actions: vec![Action::Decide(Verdict::Jump("again".into()))],
            ..Rule::default()
        };
        let firewall = Firewall {
            family: IpFamily::V4,
            kube_proxy: Vec::new(),
            tables: vec![Table {
                language: Language::Nftables,
                family: "ip",
                name: "disturbed".into(),
                bases: vec![BaseChain {
                    name: "again".into(),
                    hook: Hook::Output,
                    priority: 0,
                    is_nat: false,
                    drops: false,
                    devices: Vec::new(),
                }],
                chains: [("again".into(), vec![jump(), jump()])].into(),
            }],
        };
        let trip = Trip {
            way: Way {
                origin: Origin::Node,
                purpose: Purpose::ClusterIp,
                protocol: Protocol::Tcp,
                entrance: &OWN_DEVICE,
                port: None,
                exit: None,
                is_frontend_local: false,
                masquerades: false,
                admitted: None,
                evidence: Evidence::Real,
            },
            client: [192, 0, 2, 1].into(),
            frontend: ([10, 96, 0, 1], 80).into(),
            backend: ([192, 0, 2, 1], 8080).into(),
        };
        let mut notes = Notes::after(MOST_STEPS - 1000);
        Walk::take(&firewall, &trip, Proxy::Netfilter, Guess::None, &mut notes);
        assert_eq!(notes.steps, MOST_STEPS + 1);
    }
}
