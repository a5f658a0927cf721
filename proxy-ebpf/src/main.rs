//! shunt's kernel programs.
//!
//! [`hooks`] holds the pipelines: tc ingress, tc egress, XDP and the node's sockets. They read and change frames
//! through [`packet`], and learn from [`flows`] what a packet is. All of it is generic over the IP
//! family. [`observe`] counts and traces, and [`kernel`] holds all `unsafe` code.
//!
//! All that an established flow's packet needs is inlined in the program's first frame: under some
//! CPUs' mitigations, a return costs half as much as a map lookup. The rest is `#[inline(never)]`, which keeps
//! each stack frame small. A call chain has 512 bytes and, on older kernels, eight frames; a
//! function takes at most five arguments, and returns at most one register.

#![no_std]
#![no_main]
#![feature(asm_experimental_arch)]
#![expect(
    clippy::inline_always,
    reason = "see above; and the verifier must see a bounds check beside its access"
)]

mod flows;
mod hooks;
mod kernel;
mod observe;
mod packet;
mod scratch;

use aya_ebpf::{
    bindings::xdp_action::XDP_PASS,
    macros::{cgroup_sock, cgroup_sock_addr, classifier, xdp},
    programs::{SockAddrContext, SockContext, TcContext, XdpContext},
};
use network_types::eth::EthHdr;
use proxy_common::handover::{Role, Standing};

use crate::{
    flows::dial::Verb,
    hooks::{handover, socket},
    kernel::{Skb, Verdict, XdpFrame, socket::Call, succession::Stance},
};

#[expect(clippy::cast_possible_truncation, reason = "it is 14")]
const ETHERNET: u16 = EthHdr::LEN as u16;

/// Each tc program comes twice: for Ethernet, and for devices whose packets begin with IP.
macro_rules! classifiers {
    ($($ethernet:ident, $ip:ident: $role:ident, $run:path;)*) => {$(
        classifiers!(@one $ethernet, ETHERNET, Role::$role, $run);
        classifiers!(@one $ip, 0, Role::$role, $run);
    )*};
    (@one $name:ident, $ip_offset:expr, $role:expr, $run:path) => {
        #[classifier]
        #[inline(always)]
        fn $name(context: TcContext) -> i32 {
            let Some(standing) = Stance::find() else {
                return Verdict::CONTINUE.into();
            };
            let skb = Skb::new(context);
            handover::give_way(standing, skb, $role, $ip_offset);
            let verdict = $run(skb, $ip_offset);
            handover::mark_as_ours(standing, skb, $role, verdict);
            verdict.into()
        }
    };
}

classifiers! {
    shunt_ingress, shunt_ingress_ip: Ingress, hooks::ingress::run;
    shunt_egress, shunt_egress_ip: Egress, hooks::egress::run;
    shunt_early, shunt_early_ip: Early, hooks::shared::run_early;
    shunt_late, shunt_late_ip: Late, hooks::shared::run_late;
}

#[xdp(frags)]
fn shunt_xdp(context: XdpContext) -> u32 {
    // It has no successor. What it leaves alone, tc does.
    if Stance::find().is_some_and(|standing| standing.has_reached(Standing::Draining)) {
        return XDP_PASS;
    }
    hooks::xdp::run(XdpFrame::new(context))
}

/// Attached to nothing: user space runs it for one flow at a time.
#[classifier]
fn shunt_errand(context: TcContext) -> i32 {
    hooks::errand::run(Skb::new(context)).into()
}

/// During `--drain`, the successor of the first program at ingress.
#[classifier]
fn shunt_pass_in(context: TcContext) -> i32 {
    handover::pass_at_ingress(Skb::new(context)).into()
}

/// And that of the others.
#[classifier]
fn shunt_pass(_: TcContext) -> i32 {
    Verdict::CONTINUE.into()
}

/// Each cgroup hook comes twice: for addresses of IPv4's form, and of IPv6's.
macro_rules! socket_programs {
    ($($name:ident: $hook:ident, $wide:literal, $run:path $(, $verb:path)?;)*) => {$(
        #[cgroup_sock_addr($hook)]
        #[inline(always)]
        fn $name(context: SockAddrContext) -> i32 {
            $run(Call::<$wide>::new(context) $(, $verb)?)
        }
    )*};
}

socket_programs! {
    shunt_connect4: connect4, false, socket::dial, Verb::Connect;
    shunt_connect6: connect6, true, socket::dial, Verb::Connect;
    shunt_sendmsg4: sendmsg4, false, socket::dial, Verb::Send;
    shunt_sendmsg6: sendmsg6, true, socket::dial, Verb::Send;
    shunt_recvmsg4: recvmsg4, false, socket::show;
    shunt_recvmsg6: recvmsg6, true, socket::show;
    shunt_peer4: getpeername4, false, socket::show;
    shunt_peer6: getpeername6, true, socket::show;
}

#[cgroup_sock(sock_release)]
fn shunt_release(context: SockContext) -> i32 {
    socket::release(context)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo<'_>) -> ! {
    // The verifier refuses an endless loop, so a program that could panic does not load.
    loop {}
}
