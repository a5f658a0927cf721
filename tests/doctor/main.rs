//! `shunt doctor`, the gate before a node's first attach, and the agent's later looks.

#[path = "../networks/support/attempt.rs"]
#[expect(dead_code, reason = "these tests have no matrix")]
mod attempt;
mod entrances;
mod filters;
mod firewalls;
mod gate;
mod large;
mod lease;
mod node;
mod ordinary;
mod rules;
mod support;
