//! What a node blocks, marks or routes under kube-proxy, it does under shunt.
//!
//! Where a check also runs against kube-proxy, that run proves the expectation, not shunt.

#[macro_use]
extern crate shunt_lab;

mod support;

mod bridged_guests;
mod caught_at_egress;
mod conntrack_matches;
mod differential;
mod ipsec;
mod marks;
mod multipath;
mod owners;
mod pod_policy;
mod prerouting;
mod routing_rules;
mod sockets;
mod stopped_agent;
