//! Variables in place of a large chain, such as a policy engine's, that reads nothing of a translation.
//!
//! Walking one would multiply each pod's policy with every other's. It does the same to the same packet
//! under either proxy, and that is all that a comparison needs.

use std::{collections::HashMap, ptr, rc::Rc};

use super::{Effect, Mark, Proxy, Site, Walk, chains::Exits};
use crate::{
    doctor::firewall::{
        bdd::Bdd,
        rules::{Action, Field, Rule, Table, Verdict, is_kube_proxys},
        space::{Unknown, digest},
    },
    model::ProxyMode,
};

/// Rules, with those of the chains that it leads to.
const LARGE: usize = 256;
/// A chain of no more rules is walked, if it is large only by the chains that it leads to.
const SHORT: usize = 12;
const MARKS: [Field; 2] = [Field::Mark, Field::CtMark];

#[derive(Default)]
pub struct Summaries {
    /// By the chain's address. `None` for one that is walked.
    outlines: HashMap<usize, Option<Rc<Outline>>>,
    /// By the chain and the packet.
    outcomes: HashMap<u64, Vec<Outcome>>,
}

/// What a chain reads and writes.
struct Outline {
    fields: Vec<Field>,
    /// Of both marks.
    used_bits: [u128; 2],
    written_bits: [u128; 2],
    can_drop: bool,
}

struct Outcome {
    /// The bits of the marks and of conntrack's state that it was given.
    inputs: Vec<Bdd>,
    drops: Bdd,
    accepts: Bdd,
    marks: [Mark; 2],
    maker: Proxy,
    is_shared: bool,
}

impl Summaries {
    /// Whether that variable is part of an outcome that only one proxy has met.
    pub fn is_one_sided(&self, variable: Bdd) -> bool {
        let mut outcomes = self.outcomes.values().flatten();
        outcomes.any(|it| {
            let mut variables = it.marks.iter().flatten().chain([&it.drops, &it.accepts]);
            !it.is_shared && variables.any(|&own| own == variable)
        })
    }
}

impl Outline {
    fn of(table: &Table, chain: &str, is_hooked: bool) -> Option<Self> {
        let rules: Vec<_> = table.reachable_rules(chain).collect();
        let own = table.rules(chain);
        let leads_to_a_large_one = || {
            let mut targets = own.iter().flat_map(Rule::targets);
            targets.any(|target| table.reachable_rules(target).count() > LARGE)
        };
        let is_plain = |rule: &&Rule| {
            let only_decides_or_marks = rule.actions.iter().all(|it| {
                matches!(
                    it,
                    Action::Decide(_) | Action::Dispatch(..) | Action::Mark { .. }
                )
            });
            only_decides_or_marks
                && !rule.reads_translation()
                && !rule.verdicts().any(|it| *it == Verdict::Divert)
                && !rule.targets().any(is_kube_proxys)
        };
        if (if is_hooked { own.len() } else { rules.len() }) <= LARGE
            || !rules.iter().all(is_plain)
            || (own.len() <= SHORT && leads_to_a_large_one())
        {
            return None;
        }
        let mut fields = Vec::new();
        for rule in &rules {
            let opaque = rule.may_read_destination().then_some(Field::Destination);
            for field in rule.operands().map(|it| it.field).chain(opaque) {
                let is_input = matches!(
                    field,
                    Field::Mark | Field::CtMark | Field::CtState | Field::XtState
                );
                if !is_input && !fields.contains(&field) {
                    fields.push(field);
                }
            }
        }
        let bits =
            |of: fn(&Rule, Field) -> u128, mark| rules.iter().fold(0, |all, it| all | of(it, mark));
        let written_bits = MARKS.map(|mark| bits(Rule::written_bits, mark));
        let mut verdicts = rules.iter().flat_map(|rule| rule.verdicts());
        Some(Self {
            fields,
            used_bits: [0, 1].map(|at| written_bits[at] | bits(Rule::read_bits, MARKS[at])),
            written_bits,
            can_drop: verdicts
                .any(|it| matches!(it, Verdict::Drop | Verdict::Queue | Verdict::Unknown)),
        })
    }
}

impl<'a> Walk<'a, '_> {
    /// `site` leads to the chain, which must be walked if this returns `None`.
    pub(super) fn summarize(&mut self, site: Site<'a>, chain: &str, flows: Bdd) -> Option<Exits> {
        let (space, rules) = (self.space, site.table.rules(chain));
        let address = ptr::from_ref(rules.first()?).addr();
        if site.base.is_nat || self.course.expanded.contains(&Unknown::Chain(address)) {
            return None;
        }
        let mut summaries = self.course.summaries.borrow_mut();
        let outline = summaries.outlines.entry(address).or_insert_with(|| {
            let outline = Outline::of(site.table, chain, site.rule.is_none())?;
            let chains = site.table.reachable(chain).into_iter().map(Into::into);
            self.course.scene.summarized.borrow_mut().extend(chains);
            Some(Rc::new(outline))
        });
        let outline = outline.clone()?;

        // There the two proxies meet different parts of a policy engine, which has rules for both.
        let is_trusted = self.course.traffic.is_caught_at_egress()
            || self.course.scene.setup.mode == ProxyMode::Ipvs;
        let fields = outline.fields.iter().filter(|_| !is_trusted);
        let values: Vec<_> = fields.map(|&field| self.read(field)).collect();
        let key = digest((address, self.packet.leg.number(), values));
        let marks = [self.packet.mark, self.connection.mark];
        let mut inputs = vec![
            self.packet.untracked,
            self.packet.invalid,
            self.packet.rewritten,
        ];
        for (mark, used) in marks.iter().zip(outline.used_bits) {
            inputs.extend(
                (0..32)
                    .filter(|bit| used >> bit & 1 != 0)
                    .map(|bit| mark[bit]),
            );
        }

        let mut left = space.and(flows, self.touched_by(rules));
        let mut exits = Exits {
            accepted: Bdd::NONE,
            returned: space.minus(flows, left),
        };
        let (outcomes, mut next) = (summaries.outcomes.entry(key).or_default(), 0);
        while !left.is_empty() && !space.is_spent() {
            if next == outcomes.len() {
                let unknown = |is_needed: bool| {
                    let variable = is_needed.then(|| space.new_unknown(Unknown::Chain(address)));
                    variable.unwrap_or(Bdd::NONE)
                };
                outcomes.push(Outcome {
                    inputs: inputs.clone(),
                    drops: unknown(outline.can_drop && !is_trusted),
                    accepts: unknown(true),
                    marks: (outline.written_bits)
                        .map(|bits| std::array::from_fn(|bit| unknown(bits >> bit & 1 != 0))),
                    maker: self.proxy,
                    is_shared: false,
                });
            }
            let outcome = &mut outcomes[next];
            let pairs = inputs.iter().zip(&outcome.inputs);
            let alike = space.minus(left, space.any(pairs.map(|(&a, &b)| space.xor(a, b))));
            outcome.is_shared |= outcome.maker != self.proxy && !alike.is_empty();
            for (field, written) in MARKS.into_iter().zip(outcome.marks) {
                let old = *self.mark(field);
                let pick = |bit: usize| {
                    if written[bit].is_empty() {
                        old[bit]
                    } else {
                        written[bit]
                    }
                };
                self.set_mark(site, field, alike, &std::array::from_fn(pick));
            }
            self.note(site, Effect::Drops, space.and(alike, outcome.drops));
            let passing = space.minus(alike, outcome.drops);
            exits.accepted = space.or(exits.accepted, space.and(passing, outcome.accepts));
            exits.returned = space.or(exits.returned, space.minus(passing, outcome.accepts));
            (left, next) = (space.minus(left, alike), next + 1);
        }
        Some(exits)
    }

    /// No other flow can match one of the rules.
    fn touched_by(&self, rules: &[Rule]) -> Bdd {
        if rules.len() > 4 * LARGE {
            return Bdd::ALL;
        }
        let space = self.space;
        space.any(rules.iter().map(|rule| {
            let tests = rule.tests.iter().filter(|test| {
                test.set.name.is_none() && !test.operands.iter().any(|it| MARKS.contains(&it.field))
            });
            space.all(tests.map(|test| self.test(test)))
        }))
    }
}
