//! XDP on uplinks: forwards between an outside client and a backend on another node. Whatever it
//! cannot finish goes on untouched, and tc finds the same flow.

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use network_types::eth::EthHdr;
use proxy_common::{Direction, Path, Refusal, Translation};

use super::{
    by_family, deliver,
    short_cut::{self, route_onward},
};
use crate::{
    ETHERNET,
    flows::{self, Origin, Outcome},
    kernel::{
        Frame, Reach, XdpFrame,
        maps::{self, Table},
    },
    packet::{Family, awaits_checksum_offload, count_hop, rewrite},
    scratch::Scratch,
};

#[inline(always)]
pub fn run(frame: XdpFrame) -> u32 {
    let Some(ethernet) = frame.window(0, EthHdr::LEN) else {
        return XDP_PASS;
    };
    let (destination, ether_type) = (
        ethernet.mac(offset_of!(EthHdr, dst_addr)),
        ethernet.u16(offset_of!(EthHdr, ether_type)),
    );
    // Other frames are for a macvlan on this device, or for nobody here.
    if !maps::devices
        .entry(&frame.device())
        .is_some_and(|device| device.xdp && device.mac == destination)
    {
        return XDP_PASS;
    }
    by_family!(ether_type, forward(frame), else XDP_PASS)
}

#[inline(always)]
fn forward<A: Family>(scratch: &mut Scratch<A>, frame: XdpFrame) -> u32 {
    match flows::arriving(frame, scratch, ETHERNET, Origin::Xdp) {
        Outcome::Opened => {}
        // A SYN comes again when the next hop's MAC is stale, which only tc can have refreshed.
        Outcome::Known
            if !(scratch.sighting.direction == Direction::Request
                && scratch.sighting.segment.is_opening()) => {}
        _ => return XDP_PASS,
    }
    if scratch.flow.is_short_cut() {
        send(frame, scratch)
    } else {
        XDP_PASS
    }
}

#[inline(never)]
fn send<A: Family>(frame: XdpFrame, scratch: &mut Scratch<A>) -> u32 {
    let can_send = |device| {
        maps::devices
            .entry(&device)
            .is_some_and(|device| device.xdp)
    };
    if !short_cut::is_allowed::<A>()
        || !can_send(scratch.flow.half(scratch.sighting.direction).exit_device)
        || awaits_checksum_offload(frame, &scratch.packet)
        || route_onward(frame, scratch, scratch.packet.length_on_wire(0)) != Reach::Resolved
        || !can_send(scratch.route.device())
    {
        return XDP_PASS;
    }

    let rewritten = rewrite(frame, scratch, Translation::Both)
        .ok()
        .and_then(|()| count_hop(frame, scratch))
        .and_then(|()| deliver::set_macs_from_route(frame, &scratch.route));
    if rewritten.is_none() {
        maps::count_refusal(Refusal::RewriteFailed);
        return XDP_DROP;
    }
    maps::count_packet(Path::Xdp);
    frame.send_from(scratch.route.device())
}
