//! Safe faces on what the kernel offers: frames, maps, routes and helpers.
//!
//! Memory safety here rests on the verifier, which refuses to load any access out of bounds.

#![expect(
    unsafe_code,
    reason = "BPF helpers, packet memory and map values are raw pointers"
)]

pub mod atomic;
mod context;
pub mod counters;
mod frame;
mod helpers;
pub mod maps;
pub mod namespace;
mod once;
mod route;
mod skb;
pub mod socket;
pub mod succession;
mod table;
pub mod traces;

pub use frame::{Frame, Window, XdpFrame};
pub use helpers::{Clock, LOOPBACK, accelerated, metered_ports, now, random, repeat, tick};
pub(crate) use once::verified_once;
pub use route::{Reach, Route};
pub use skb::{Note, Skb, Verdict};

/// `bpf_fib_lookup` is for GPL-compatible programs only.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";
