//! A packet under tc, and the ways to send it on.

use core::{ffi::c_void, mem::offset_of, ptr};

use aya_ebpf::{
    bindings::{
        __sk_buff, BPF_F_INGRESS, BPF_F_MARK_MANGLED_0, BPF_F_PSEUDO_HDR, TC_ACT_SHOT,
        TC_ACT_UNSPEC, bpf_adj_room_mode::BPF_ADJ_ROOM_MAC,
    },
    helpers::{
        bpf_csum_update, bpf_l4_csum_replace, bpf_redirect, bpf_redirect_neigh, bpf_redirect_peer,
        bpf_skb_adjust_room, bpf_skb_change_head, bpf_skb_change_tail, bpf_skb_change_type,
        bpf_skb_pull_data,
    },
    programs::TcContext,
};
use proxy_common::Sum;

use super::{Frame, Route};

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Verdict(i32);

impl Verdict {
    /// On to the next tc program, and then the stack or the device.
    pub const CONTINUE: Self = Self(TC_ACT_UNSPEC);
    pub const DROP: Self = Self(TC_ACT_SHOT);

    #[expect(
        clippy::cast_possible_truncation,
        reason = "redirect helpers return a tc action"
    )]
    fn of_helper(action: i64) -> Self {
        Self(action as i32)
    }
}

impl From<Verdict> for i32 {
    fn from(verdict: Verdict) -> Self {
        verdict.0
    }
}

/// What a hook that redirects a packet tells the next hook, which would otherwise translate it
/// again. The note is in `tc_index`, lasts for that one step, and says nothing about the flow.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u16)]
pub enum Note {
    /// For egress: let it leave as it is.
    Leaving = 0xf5b1,
    /// For ingress: let it enter as it is.
    Entering,
    /// For the ingress of `lo`: deliver it to the node's own sockets.
    Local,
}

#[derive(Clone, Copy)]
pub struct Skb(*mut __sk_buff);

/// Reads one field of the context. Volatile, since the verifier allows only whole, direct loads.
macro_rules! field {
    ($skb:expr, $field:ident) => {
        // SAFETY: the context is valid while the program runs.
        unsafe { (&raw const (*$skb.0).$field).read_volatile() }
    };
}

impl Skb {
    pub fn new(context: &TcContext) -> Self {
        Self(context.skb.skb)
    }

    /// Zero for a frame with a VLAN tag, which is translated on its VLAN device instead.
    #[expect(clippy::cast_possible_truncation, reason = "the field holds 16 bits")]
    pub fn ether_type(self) -> u16 {
        if field!(self, vlan_present) == 0 {
            u16::from_be(field!(self, protocol) as u16)
        } else {
            0
        }
    }

    /// The payload of each segment if the packet is still to be segmented, or else zero.
    pub fn segment_size(self) -> u32 {
        field!(self, gso_size)
    }

    /// Removes the note of an earlier hook, and returns it.
    #[inline(always)]
    pub fn take_note(self) -> Option<Note> {
        let note = match field!(self, tc_index).wrapping_sub(Note::Leaving as u32) {
            0 => Note::Leaving,
            1 => Note::Entering,
            2 => Note::Local,
            _ => return None,
        };
        self.set_tc_index(0);
        Some(note)
    }

    pub fn leave_note(self, note: Note) {
        self.set_tc_index(note as u32);
    }

    fn set_tc_index(self, value: u32) {
        // SAFETY: the context is valid while the program runs, and tc may write this field.
        unsafe { (&raw mut (*self.0).tc_index).write_volatile(value) }
    }

    pub fn truncate(self, length: u32) -> bool {
        // SAFETY: the helper takes only the context.
        unsafe { bpf_skb_change_tail(self.0, length, 0) == 0 }
    }

    /// Makes room between the link layer and the IP header.
    pub fn insert_before_ip(self, length: u16) -> bool {
        // SAFETY: the helper takes only the context.
        unsafe { bpf_skb_adjust_room(self.0, length.into(), BPF_ADJ_ROOM_MAC, 0) == 0 }
    }

    /// Puts a zeroed link-layer header in front.
    pub fn prepend(self, length: u16) -> bool {
        // SAFETY: the helper takes only the context.
        unsafe { bpf_skb_change_head(self.0, length.into(), 0) == 0 }
    }

    pub fn send_from(self, device: u32) -> Verdict {
        self.leave_note(Note::Leaving);
        // SAFETY: the helper takes no pointer.
        Verdict::of_helper(unsafe { bpf_redirect(device, 0) })
    }

    /// Sends along `route`; the kernel resolves the next hop's link-layer address.
    pub fn send_along(self, route: &Route) -> Verdict {
        let mut next_hop = route.next_hop();
        self.leave_note(Note::Leaving);
        // SAFETY: the helper reads `next_hop`, whose size is 20.
        Verdict::of_helper(unsafe {
            bpf_redirect_neigh(route.device(), ptr::from_mut(&mut next_hop).cast(), 20, 0)
        })
    }

    /// Sends through `lo` with a route of the kernel's choosing. Only a packet with a route may
    /// enter with one of the node's own addresses as its source.
    pub fn loop_back(self) -> Verdict {
        self.leave_note(Note::Leaving);
        // SAFETY: a null next hop with size zero asks for a route lookup.
        Verdict::of_helper(unsafe { bpf_redirect_neigh(super::LOOPBACK, ptr::null_mut(), 0, 0) })
    }

    /// Has the packet arrive at `device`, without its route and its conntrack entry.
    pub fn arrive_at(self, device: u32, note: Note) -> Verdict {
        self.leave_note(note);
        // SAFETY: the helper takes no pointer.
        Verdict::of_helper(unsafe { bpf_redirect(device, BPF_F_INGRESS.into()) })
    }

    /// Has the packet arrive at the other end of the veth `device`, as addressed to it.
    pub fn arrive_at_peer_of(self, device: u32) -> Verdict {
        const PACKET_HOST: u32 = 0;
        // SAFETY: the helpers take no pointer but the context.
        Verdict::of_helper(unsafe {
            bpf_skb_change_type(self.0, PACKET_HOST);
            bpf_redirect_peer(device, 0)
        })
    }
}

/// Helpers take sums as they lie in memory.
fn in_memory_order(sum: Sum) -> u16 {
    sum.folded().to_be()
}

impl Frame for Skb {
    const DATA: usize = offset_of!(__sk_buff, data);
    const DATA_END: usize = offset_of!(__sk_buff, data_end);

    fn context(self) -> *mut c_void {
        self.0.cast()
    }

    fn device(self) -> u32 {
        field!(self, ifindex)
    }

    fn arrival_device(self) -> u32 {
        field!(self, ingress_ifindex)
    }

    fn len(self) -> u32 {
        field!(self, len)
    }

    fn pull(self, length: u32) -> bool {
        // SAFETY: the helper takes only the context.
        unsafe { bpf_skb_pull_data(self.0, length) == 0 }
    }

    /// Only the kernel knows whether the field holds a checksum or, with offload, just the sum of
    /// the pseudo-header. So the two changes go in separately.
    #[inline(always)]
    fn update_checksum(self, offset: u16, addresses: Sum, ports: Sum, udp: bool) -> bool {
        let flags = if udp { BPF_F_MARK_MANGLED_0 } else { 0 };
        let add = |change, flags: u32| {
            // SAFETY: the helper takes only the context, and checks the offset.
            unsafe {
                bpf_l4_csum_replace(
                    self.0,
                    offset.into(),
                    0,
                    in_memory_order(change).into(),
                    flags.into(),
                ) == 0
            }
        };
        add(addresses, flags | BPF_F_PSEUDO_HDR) && add(ports, flags)
    }

    fn note_unbalanced(self, change: Sum) {
        // SAFETY: the helper takes only the context.
        unsafe { bpf_csum_update(self.0, in_memory_order(change).into()) };
    }
}
