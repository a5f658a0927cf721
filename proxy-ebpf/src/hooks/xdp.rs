//! XDP on uplinks: forwards between an outside client and a backend on another node. Whatever it
//! cannot finish goes on untouched, and tc finds the same flow.

use core::mem::offset_of;

use aya_ebpf::bindings::xdp_action::{XDP_DROP, XDP_PASS};
use network_types::eth::EthHdr;
use proxy_common::{Direction, Path, Refusal};

use super::{
    by_family,
    hops::{self, Exit},
    short_cut::{self, route_onward},
};
use crate::{
    ETHERNET,
    flows::{self, Origin, Outcome},
    kernel::{
        Frame, Reach, XdpFrame,
        maps::{self, Table},
    },
    observe,
    packet::{Family, awaits_checksum_offload},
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
    if !scratch.flow.is_short_cut()
        || !short_cut::is_allowed(scratch)
        || awaits_checksum_offload(frame, &scratch.packet)
    {
        return XDP_PASS;
    }
    let length = scratch.packet.length_on_wire(0);
    let device = match hops::recall(frame, scratch, length) {
        Some((device, Exit::ByXdp)) => device,
        _ if find_hop(frame, scratch, length) => scratch.route.device(),
        _ => return XDP_PASS,
    };
    if hops::prepare(frame, scratch).is_none() {
        observe::refusal(scratch, Refusal::RewriteFailed);
        return XDP_DROP;
    }
    observe::count_packet(scratch, Path::Xdp);
    frame.send_from(device)
}

#[inline(never)]
fn find_hop<A: Family>(frame: XdpFrame, scratch: &mut Scratch<A>, length: u16) -> bool {
    let can_send = |device| {
        maps::devices
            .entry(&device)
            .is_some_and(|device| device.xdp)
    };
    let exit = scratch.flow.exit_device(scratch.sighting.direction);
    let is_found = route_onward(frame, scratch, length) == Reach::Resolved
        && can_send(exit)
        && (scratch.route.device() == exit || can_send(scratch.route.device()));
    if is_found {
        hops::remember(frame, scratch, length, scratch.route.device(), Exit::ByXdp);
    }
    is_found
}
