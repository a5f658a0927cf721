//! Random rule sets. Each rule is made to fit some dial, since blind ones would seldom match.

use std::mem::discriminant;

use fastrand::Rng;
use shunt_lab::Protocol;

use super::rule::{
    Action, Addresses, Device, End, Hook, Match, Ports, Rule, STEERING_MARK, TAG_MARK,
};
use crate::support::{Backend, Client, Dial, Frontend, Tool};

pub struct Generator {
    pub random: Rng,
    pub tool: Tool,
}

impl Generator {
    pub fn rule_set(&mut self) -> Vec<Rule> {
        (0..self.random.usize(1..=3))
            .flat_map(|_| self.policy())
            .collect()
    }

    /// A few rules with one purpose.
    fn policy(&mut self) -> Vec<Rule> {
        let mut dial = self.pick(&Dial::all());
        let hooks = self.hooks(dial);
        let hook = self.pick(&hooks);
        match self.random.u8(..10) {
            0..4 => vec![self.block(dial, hook)],
            4 => {
                let exception = Rule {
                    is_inserted: true,
                    ..self.rule(dial, hook, Action::Accept)
                };
                vec![exception, self.block(dial, hook)]
            }
            5 => self.allow_list(dial),
            6..8 => {
                dial.backend = self.pick(&[Backend::RemotePod, Backend::RemoteHost]);
                self.steering(dial)
            }
            _ => {
                let later = hooks.iter().skip_while(|&&it| it != hook).copied();
                let later = self.pick(&later.collect::<Vec<_>>());
                self.block_by_mark(dial, hook, later)
            }
        }
    }

    fn block(&mut self, dial: Dial, hook: Hook) -> Rule {
        // Debian's kernels cannot reject at a device.
        let can_reject = hook.is_filter()
            || (self.tool == Tool::Nftables && ![Hook::Ingress, Hook::Postrouting].contains(&hook));
        let action = if can_reject && self.one_in(3) {
            Action::Reject
        } else {
            Action::Drop
        };
        self.rule(dial, hook, action)
    }

    /// Drops all but open flows and what one or two rules accept.
    fn allow_list(&mut self, dial: Dial) -> Vec<Rule> {
        let hook = match dial.backend {
            _ if dial.client.is_node() => Hook::Output,
            Backend::LocalHost => Hook::Input,
            _ => Hook::Forward,
        };
        let mut rules: Vec<_> = (0..self.random.u8(1..=2))
            .map(|_| self.rule(dial, hook, Action::Accept))
            .collect();
        let plain = |matches, action| Rule {
            hook,
            is_inserted: false,
            protocols: &["tcp", "udp"],
            matches,
            action,
        };
        rules.push(plain(vec![(Match::Established, false)], Action::Accept));
        rules.push(plain(Vec::new(), Action::Drop));
        rules
    }

    /// Marks packets ahead of routing, directly or by way of their connection's mark.
    fn steering(&mut self, dial: Dial) -> Vec<Rule> {
        let mut hooks = self.hooks(dial);
        hooks.retain(|&it| it.is_before_nat() || it == Hook::LatePrerouting);
        let hook = self.pick(&hooks);
        let mark = Action::Mark(STEERING_MARK);
        if !hook.has_conntrack() || !self.one_in(4) {
            return vec![self.rule(dial, hook, mark)];
        }
        let set = self.rule(dial, hook, Action::MarkConnection(STEERING_MARK));
        let matches = vec![(Match::ConnectionMark(STEERING_MARK), false)];
        let restore = Rule {
            matches,
            action: mark,
            ..set.clone()
        };
        vec![set, restore]
    }

    fn block_by_mark(&mut self, dial: Dial, marking: Hook, blocking: Hook) -> Vec<Rule> {
        let (action, test) = if marking.has_conntrack() && self.one_in(3) {
            (
                Action::MarkConnection(TAG_MARK),
                Match::ConnectionMark(TAG_MARK),
            )
        } else {
            (Action::Mark(TAG_MARK), Match::Mark(TAG_MARK))
        };
        let set = Rule {
            is_inserted: true,
            ..self.rule(dial, marking, action)
        };
        let mut block = self.block(dial, blocking);
        block.matches.truncate(self.random.usize(..=1));
        block.matches.push((test, self.one_in(8)));
        vec![set, block]
    }

    /// The chains that the request crosses, in their order.
    fn hooks(&self, dial: Dial) -> Vec<Hook> {
        let mut hooks = if dial.client.is_node() {
            vec![Hook::RawOutput, Hook::MangleOutput, Hook::Output]
        } else {
            vec![
                Hook::Ingress,
                Hook::RawPrerouting,
                Hook::ManglePrerouting,
                Hook::LatePrerouting,
            ]
        };
        hooks.extend::<&[Hook]>(match (dial.client.is_node(), dial.backend) {
            (true, Backend::LocalHost) => &[Hook::Postrouting, Hook::Input],
            (true, _) => &[Hook::Postrouting],
            (false, Backend::LocalHost) => &[Hook::Input],
            (false, _) => &[Hook::MangleForward, Hook::Forward, Hook::Postrouting],
        });
        hooks.retain(|&it| it != Hook::LatePrerouting || self.tool == Tool::Nftables);
        hooks
    }

    fn rule(&mut self, dial: Dial, hook: Hook, action: Action) -> Rule {
        let mut matches = Vec::<(Match, bool)>::new();
        for _ in 0..self.random.u8(1..=3) {
            let new = self.condition(dial, hook);
            // iptables takes most kinds only once.
            if !matches
                .iter()
                .any(|(it, _)| discriminant(it) == discriminant(&new))
            {
                matches.push((new, self.one_in(8)));
            }
        }
        Rule {
            hook,
            is_inserted: self.random.bool(),
            protocols: match dial.protocol {
                _ if !self.one_in(4) => &["tcp", "udp"],
                Protocol::Tcp => &["tcp"],
                Protocol::Udp => &["udp"],
            },
            matches,
            action,
        }
    }

    fn condition(&mut self, dial: Dial, hook: Hook) -> Match {
        let (frontend, frontend_port) = self.frontend(dial);
        // Now and then a rule names what its chain never sees under kube-proxy.
        let (address, port) = if hook.is_before_nat() == self.one_in(5) {
            (self.backend(dial), Ports::Backends)
        } else {
            (frontend, frontend_port)
        };
        let client = match dial.client {
            client if client.is_pod() && self.random.bool() => Addresses::Pods,
            client => Addresses::Client(client),
        };
        let mut choices = vec![
            Match::Address(End::Source, client),
            Match::Address(End::Destination, address),
            Match::Address(End::Destination, address),
            Match::Port(End::Destination, port),
            self.set(End::Source, client),
            self.set(End::Destination, address),
        ];
        if self.one_in(4) {
            // These match replies.
            choices.extend([
                Match::Address(End::Source, address),
                Match::Port(End::Source, port),
            ]);
        }
        if hook != Hook::Ingress && dial.frontend == Frontend::NodePort {
            choices.push(Match::LocalDestination);
        }
        if hook.has_conntrack() {
            choices.extend([
                Match::OriginalAddress(frontend),
                Match::OriginalPort(frontend_port),
            ]);
            choices.push(self.pick(&[Match::Translated, Match::Translated, Match::New]));
        }
        if dial.client.is_node() && hook != Hook::Input {
            choices.extend([Match::User, Match::User]);
        }
        if !hook.is_output() && hook != Hook::Postrouting {
            let is_pod = dial.client.is_pod();
            choices.push(Match::InDevice(if is_pod {
                Device::ClientPod
            } else {
                Device::Uplink
            }));
        }
        if matches!(
            hook,
            Hook::Forward | Hook::MangleForward | Hook::Postrouting
        ) {
            choices.push(Match::OutDevice(self.pick(&[Device::Uplink, Device::Side])));
        }
        self.pick(&choices)
    }

    fn frontend(&mut self, dial: Dial) -> (Addresses, Ports) {
        let port = Ports::Frontend(dial.backend, dial.frontend);
        let address = Addresses::Frontend(dial.backend, dial.frontend);
        match dial.frontend {
            _ if self.random.bool() => (address, port),
            Frontend::ClusterIp => (Addresses::ClusterIps, port),
            Frontend::LoadBalancer => (Addresses::LoadBalancers, port),
            Frontend::NodePort => (address, Ports::NodePortRange),
        }
    }

    fn backend(&mut self, dial: Dial) -> Addresses {
        match dial.backend {
            Backend::RemotePod if self.one_in(3) => Addresses::RemotePods,
            backend if backend.is_pod() && self.one_in(3) => Addresses::Pods,
            backend => Addresses::Backend(backend),
        }
    }

    fn set(&mut self, end: End, member: Addresses) -> Match {
        let other = match end {
            End::Source => Addresses::Client(self.pick(&Client::ALL)),
            End::Destination => {
                Addresses::Frontend(self.pick(&Backend::ALL), self.pick(&Frontend::ALL))
            }
        };
        Match::Set(
            end,
            vec![member, other],
            self.pick(&[0, 0, 0, 30, 30, 1500]),
        )
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn one_in(&mut self, count: u8) -> bool {
        self.random.u8(..count) == 0
    }
}
