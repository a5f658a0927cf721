//! Ingress on a device that has other tc programs: one of ours runs before them, one after.
//!
//! The late one does the work, so that the others see what they saw under kube-proxy. If they end
//! the chain, requests are still caught at egress. But a reply to one of the node's addresses
//! would reach no other hook, so the early program restores those itself.

use proxy_common::Side;

use super::{by_family, ingress};
use crate::{
    flows,
    kernel::{Frame, Note, Skb, Verdict},
    packet::{Family, Kind, parse},
    scratch::Scratch,
};

/// The devices whose last packet on this CPU got as far as the late program. Two devices that
/// share a slot only make the early program do more.
#[repr(C)]
pub struct OpenChains([u32; 64]);

impl OpenChains {
    #[inline(always)]
    fn slot(&mut self, device: u32) -> &mut u32 {
        &mut self.0[device as usize % 64]
    }
}

#[inline(always)]
pub fn run_early(skb: Skb, ip_offset: u16) -> Verdict {
    if let Some(verdict) = ingress::obey(skb, skb.take_note()) {
        return verdict;
    }
    by_family!(skb.ether_type(), restore_or_defer(skb, ip_offset), else Verdict::CONTINUE)
}

/// Acts only on the early program's note. A second copy of it therefore does nothing, and it can
/// be moved along the chain without a gap.
#[inline(always)]
pub fn run_late(skb: Skb, ip_offset: u16) -> Verdict {
    if skb.take_note() != Note::DEFERRED {
        return Verdict::CONTINUE;
    }
    by_family!(skb.ether_type(), take_over(skb, ip_offset), else Verdict::CONTINUE)
}

#[inline(always)]
fn take_over<A: Family>(scratch: &mut Scratch<A>, skb: Skb, ip_offset: u16) -> Verdict {
    *scratch.open_chains.slot(skb.device()) = skb.device();
    ingress::translate(scratch, skb, ip_offset)
}

#[inline(never)]
fn restore_or_defer<A: Family>(scratch: &mut Scratch<A>, skb: Skb, ip_offset: u16) -> Verdict {
    let is_open = core::mem::take(scratch.open_chains.slot(skb.device())) == skb.device();
    if !is_open
        && parse(skb, scratch, ip_offset, Side::Wire).is_some()
        && scratch.packet.kind != Kind::IcmpRedirect
        && flows::is_reply_to_restore(scratch)
    {
        // The others saw the request leave with the tuple that this reply had, not with its new one.
        let verdict = ingress::pass_on(skb, scratch, false);
        return if verdict == Verdict::CONTINUE {
            Verdict::ACCEPT
        } else {
            verdict
        };
    }
    skb.leave_note(Note::DEFERRED);
    Verdict::CONTINUE
}
