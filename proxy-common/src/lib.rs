//! What the kernel programs and the agent must agree on: the layout of every map, and the packet
//! logic that is worth testing on the host.

#![cfg_attr(not(test), no_std)]

mod protocol;

pub use protocol::Protocol;
