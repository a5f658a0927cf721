//! End-to-end tests of shunt beside CNIs, policy engines and firewalls, and with awkward packets.
//!
//! Where a check also runs against kube-proxy, that run proves the expectation, not shunt.

#[macro_use]
mod proxies;

mod shapes;
