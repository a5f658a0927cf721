//! The flows that IPsec's policies judge otherwise under shunt.
//!
//! Under kube-proxy, conntrack shows the policies a request as it is on the wire. Under shunt they see
//! it as it is in the stack. Which of several policies wins is left open: a flow is right only if the
//! same tunnels cover it in both forms.

use std::collections::BTreeMap;

use super::{
    bdd::Bdd,
    space::{Link, Party, Variable},
    steering::Steering,
    walk::Mark,
};
use crate::doctor::ipsec::{Direction, IpsecPolicy};

impl Steering<'_> {
    /// The masqueraded flows that would be encrypted for their real client, where the node's address
    /// has another tunnel or none.
    pub fn wrongly_encrypted(&self, mark: &Mark) -> Bdd {
        let (space, policies) = (self.space, &self.routing.ipsec.outbound);
        let differing = self.differing(policies, |policy| {
            let toward = self.is_toward(policy, Party::Backend, mark);
            let sources = [self.is_from_client(policy), self.is_from_masquerade(policy)];
            let [real, masqueraded] = sources.map(|from| space.and(toward, from));
            let encrypted = space.and(real, Bdd::of(policy.tunnel.is_some()));
            (encrypted, [real, masqueraded])
        });
        let is_remote = space.not(space.is_local(Party::Backend));
        space.all([differing, space.flag(Variable::MASQUERADES), is_remote])
    }

    /// The flows that must come by one tunnel for their frontend, and by another or none for their backend.
    pub fn wrongly_admitted(&self, mark: &Mark) -> Bdd {
        let space = self.space;
        self.differing(&self.routing.ipsec.inbound, |policy| {
            let covered = [Party::Frontend, Party::Backend].map(|it| self.admits(policy, it, mark));
            let is_strict = policy.tunnel.is_some() || policy.blocks;
            (space.and(space.any(covered), Bdd::of(is_strict)), covered)
        })
    }

    /// The flows that come out of a tunnel with no device. Their replies would be encrypted before egress
    /// has given them the frontend back.
    pub fn decrypted(&self, mark: &Mark) -> Bdd {
        let policies = self.routing.ipsec.inbound.iter();
        let tunnels = policies.filter(|it| it.tunnel.is_some() && !it.is_of_a_device);
        (self.space).any(tunnels.map(|it| self.admits(it, Party::Frontend, mark)))
    }

    /// `cover` gives the flows for which a policy matters, and those that it covers in each form.
    fn differing(
        &self,
        policies: &[IpsecPolicy],
        cover: impl Fn(&IpsecPolicy) -> (Bdd, [Bdd; 2]),
    ) -> Bdd {
        let space = self.space;
        let (mut mattering, mut tunnels) = (Vec::new(), BTreeMap::new());
        // Those of an xfrm device meet a packet outside shunt's hooks on that device.
        for policy in policies.iter().filter(|it| !it.is_of_a_device) {
            let (matters, covered) = cover(policy);
            mattering.push(matters);
            let known = tunnels
                .entry((policy.tunnel, policy.blocks))
                .or_insert([Bdd::NONE; 2]);
            *known = [0, 1].map(|form| space.or(known[form], covered[form]));
        }
        let differing = tunnels
            .values()
            .map(|&[first, second]| space.xor(first, second));
        space.and(space.any(mattering), space.any(differing))
    }

    /// The backend's place decides between the policies for input and for forwarding.
    fn admits(&self, policy: &IpsecPolicy, server: Party, mark: &Mark) -> Bdd {
        let space = self.space;
        let is_forwarded = Bdd::of(policy.direction == Direction::Forward);
        space.all([
            space.xor(space.is_local(Party::Backend), is_forwarded),
            self.is_toward(policy, server, mark),
            self.is_from_client(policy),
        ])
    }

    fn is_toward(&self, policy: &IpsecPolicy, server: Party, mark: &Mark) -> Bdd {
        self.space.all([
            self.is_in(server, policy.destination),
            self.is(Variable::PROTOCOL, policy.protocol.map(Into::into)),
            self.is(Variable::port(server), policy.destination_port),
            self.has_mark(mark, policy.mark),
        ])
    }

    fn is_from_client(&self, policy: &IpsecPolicy) -> Bdd {
        let port = self.is(Variable::CLIENT_PORT, policy.source_port);
        self.space
            .and(self.is_in(Party::Client, policy.source), port)
    }

    /// A masqueraded flow's port is a random one.
    fn is_from_masquerade(&self, policy: &IpsecPolicy) -> Bdd {
        let space = self.space;
        if policy.source_port.is_some() {
            return Bdd::NONE;
        }
        space.remember(("masqueraded in", policy.source), || {
            space.on(Link::Toward(Party::Backend), |device| {
                let source = space.network.source_on(device.index);
                source.is_some_and(|it| policy.source.contains(&it))
            })
        })
    }

    fn is(&self, variable: Variable, value: Option<u16>) -> Bdd {
        value.map_or(Bdd::ALL, |it| self.space.equals(variable, it))
    }
}
