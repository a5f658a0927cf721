//! shunt's kernel programs.
//!
//! [`hooks`] holds the three pipelines: tc ingress, tc egress and XDP. They read and change frames
//! through [`packet`], and learn from [`flows`] what a packet is. All of it is generic over the IP
//! family, and [`kernel`] holds all `unsafe` code.
//!
//! Functions marked `#[inline(never)]` keep their own stack frame, since a whole call chain has only
//! 512 bytes. They take at most five arguments and return at most one register.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![expect(
    clippy::inline_always,
    reason = "the verifier must see a bounds check beside its access"
)]

mod flows;
mod hooks;
mod kernel;
mod packet;
mod scratch;

use aya_ebpf::{
    macros::{classifier, xdp},
    programs::{TcContext, XdpContext},
};
use network_types::eth::EthHdr;

use crate::kernel::{Skb, XdpFrame};

#[expect(clippy::cast_possible_truncation, reason = "it is 14")]
const ETHERNET: u16 = EthHdr::LEN as u16;

#[classifier]
fn shunt_ingress(context: TcContext) -> i32 {
    hooks::ingress::run(Skb::new(&context), ETHERNET).into()
}

#[classifier]
fn shunt_egress(context: TcContext) -> i32 {
    hooks::egress::run(Skb::new(&context), ETHERNET).into()
}

/// For devices whose packets have no Ethernet header.
#[classifier]
fn shunt_ip_in(context: TcContext) -> i32 {
    hooks::ingress::run(Skb::new(&context), 0).into()
}

#[classifier]
fn shunt_ip_out(context: TcContext) -> i32 {
    hooks::egress::run(Skb::new(&context), 0).into()
}

#[xdp(frags)]
fn shunt_xdp(context: XdpContext) -> u32 {
    hooks::xdp::run(XdpFrame::new(&context))
}

/// Attached to nothing: the agent runs it for each flow that it finds idle.
#[classifier]
fn shunt_expire(context: TcContext) -> i32 {
    hooks::expire::run(Skb::new(&context)).into()
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // The verifier refuses an endless loop, so a program that could panic does not load.
    loop {}
}
