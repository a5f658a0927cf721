//! Whether a rule matches the packet of a walk, and for which other packets it comes out the same.

use std::{iter, ptr};

use super::{Guess, Proxy, Site, Stage, Walk};
use crate::doctor::{
    firewall::{
        rules::{Element, Field, Operand, Rule, Set, all_ones},
        trip::{Origin, Variable},
    },
    network::Device,
};

const CLIENT_PORT: u128 = 49_999;
/// After prerouting, both proxies have the same client and backend. There the first element of a larger
/// set stands for all, or each pod that a network policy names would need walks of its own.
const SMALL_SET: usize = 16;

impl<'a> Walk<'a, '_> {
    pub(super) fn matches(&mut self, rule: &'a Rule, site: Site<'a>) -> bool {
        self.notes.steps += 1;
        let mut tests = rule.tests.iter();
        if !tests.all(|test| self.find(&test.operands, &test.set).is_some() != test.negated) {
            return false;
        }
        if rule.doubts.is_empty() {
            return true;
        }
        let is_known = |known: &Site| known.rule.is_some_and(|known| ptr::eq(known, rule));
        if !self.notes.guessed.iter().any(is_known) {
            self.notes.guessed.push(site);
        }
        if self.awaits_kube_proxy()
            && rule.doubts.iter().any(|doubt| doubt.may_read_destination)
            && !self.notes.opaque.iter().any(is_known)
        {
            self.notes.opaque.push(site);
        }
        match self.guess {
            Guess::None => false,
            Guess::Only(only) => ptr::eq(only, rule),
            Guess::All => true,
        }
    }

    pub(super) fn find(&mut self, operands: &[Operand], set: &'a Set) -> Option<&'a Element> {
        self.notes.steps += set.elements().len() as u64;
        let is_sampled = self.is_late && set.elements().len() > SMALL_SET;
        let mut elements = set.elements().iter().enumerate();
        let found = elements.find(|&(index, element)| {
            iter::zip(operands, &element.spans).all(|(operand, &(low, high))| {
                let (value, variable) = self.read(operand.field);
                let differs = |it| matches!(it, Variable::Frontend | Variable::FrontendPort);
                if let Some(variable) = variable
                    && (!is_sampled || index == 0 || differs(variable))
                {
                    self.narrow(variable, operand, (low, high));
                }
                (low..=high).contains(&operand.apply(value))
            })
        });
        found.map(|(_, element)| element)
    }

    fn narrow(&mut self, variable: Variable, operand: &Operand, (low, high): (u128, u128)) {
        let value = self.values[variable as usize];
        let width = all_ones(match variable {
            Variable::FrontendPort | Variable::BackendPort => 2,
            _ if self.trip.client.is_ipv4() => 4,
            _ => 16,
        });
        let ignored = !(operand.mask << operand.shift);
        let tested = match operand.field {
            Field::Ports => (low & width, high & width),
            _ => (
                low << operand.shift,
                (high << operand.shift | ignored) & width,
            ),
        };
        self.notes.region.narrow(variable, value, tested);
    }

    /// With the variable that it is, if any.
    pub(super) fn read(&self, field: Field) -> (u128, Option<Variable>) {
        use Variable::{Backend, BackendPort, Client, Frontend, FrontendPort};
        const UNICAST: u128 = 1;
        const LOCAL: u128 = 2;
        let (way, is_reply) = (&self.trip.way, self.stage == Stage::Reply);
        let (server, port) = match self.stage {
            Stage::ToFrontend => (Frontend, FrontendPort),
            Stage::ToBackend | Stage::Reply => (Backend, BackendPort),
        };
        // Conntrack meets a packet after shunt, and before kube-proxy.
        let (dialled, dialled_port) = if self.is_shunt() {
            (server, port)
        } else {
            (Frontend, FrontendPort)
        };
        let has_nat = self.proxy == Proxy::Netfilter
            && way.purpose.is_translated()
            && self.stage != Stage::ToFrontend;
        let of = |variable: Variable| (self.values[variable as usize], Some(variable));
        let when = |holds: bool, bits: u128| if holds { bits } else { 0 };
        let state = |untracked| match (self.is_untracked, is_reply) {
            (true, _) => untracked,
            (_, true) => 2,
            (_, false) => 8,
        };
        let address_type = |is_local| if is_local { LOCAL } else { UNICAST };
        let [entrance, exit] = self.devices;
        let value = match (field, is_reply) {
            (Field::Source, false) | (Field::Destination, true) | (Field::OriginalSource, _) => {
                return of(Client);
            }
            (Field::Source | Field::Destination | Field::ReplySource, _) => return of(server),
            (Field::SourcePort, true) | (Field::DestinationPort, false) | (Field::ReplyPort, _) => {
                return of(port);
            }
            (Field::OriginalDestination, _) => return of(dialled),
            (Field::OriginalPort, _) => return of(dialled_port),
            (Field::Ports, false) => return (CLIENT_PORT << 16 | of(port).0, Some(port)),
            (Field::Ports, true) => of(port).0 << 16 | CLIENT_PORT,
            (Field::SourcePort | Field::DestinationPort, _) => CLIENT_PORT,
            (Field::HasSocket, _) => (way.origin == Origin::Node).into(),
            (Field::Zero | Field::Uid, _) => 0,
            (Field::Protocol, _) => way.protocol as u128,
            // SYN, and ACK.
            (Field::TcpFlags, _) => 0x02 | when(is_reply, 0x10),
            (Field::InName, _) => entrance.map_or(0, Device::name_as_number),
            (Field::OutName, _) => exit.map_or(0, Device::name_as_number),
            (Field::InIndex, _) => entrance.map_or(0, |device| device.index.into()),
            (Field::OutIndex, _) => exit.map_or(0, |device| device.index.into()),
            (Field::SourceType, _) => address_type(way.origin == Origin::Node),
            (Field::DestinationType | Field::DestinationTypeOnDevice, _) => {
                address_type(self.is_destination_local())
            }
            (Field::Mark, _) => self.mark,
            (Field::CtMark, _) => self.connection_mark,
            (Field::CtState, _) => state(64),
            (Field::XtState, _) => state(256) | when(has_nat, 128),
            // Destination NAT; and seen in reply, and confirmed.
            (Field::CtStatus, _) => when(has_nat, 0x20) | when(is_reply, 0x0a),
            (Field::CtDirection, _) => is_reply.into(),
        };
        (value, None)
    }
}
