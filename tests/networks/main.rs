//! End-to-end tests of shunt beside CNIs, policy engines and firewalls, and with awkward packets.
//!
//! Where a check also runs against kube-proxy, that run proves the expectation, not shunt.

#[macro_use]
extern crate shunt_lab;

mod support;

mod bandwidth;
mod chain_ends;
mod firewalls;
mod fragments;
mod icmp;
mod ipsec;
mod link_layer;
mod masquerade;
mod netfilter_policy;
mod node;
mod offloads;
mod overtaking;
mod shapes;
mod sidecar;
mod tc_programs;
