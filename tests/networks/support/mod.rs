//! What the tests of this folder share.

pub mod attempt;
pub mod echo;
pub mod proxies;
pub mod raw;

pub use shunt_lab::{bpf, counters};
