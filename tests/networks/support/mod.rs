//! What the tests of this folder share.

#[macro_use]
pub mod proxies;

pub mod attempt;
pub mod bpf;
pub mod counters;
pub mod echo;
pub mod raw;
