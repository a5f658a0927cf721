//! Only a datagram's first fragment has ports. Each hook keeps them for the later ones.

use proxy_common::{Protocol, Side};

use super::{Family, Kind, Network};
use crate::{kernel::maps::Table, scratch::Scratch};

/// Seconds. Linux gives up reassembly after as long, and the ID may then be used again.
const LIFETIME: u32 = 60;

#[derive(PartialEq, Eq)]
#[repr(C)]
pub struct DatagramKey<A> {
    source: A,
    destination: A,
    id: u32,
    protocol: u8,
    pub(super) side: Side,
    padding: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DatagramPorts {
    first_seen: u32,
    source_port: u16,
    destination_port: u16,
    protocol: Protocol,
    short_cut: bool,
    padding: u16,
}

#[inline(always)]
pub(super) fn key<A: Family>(network: &Network<A>, side: Side) -> DatagramKey<A> {
    DatagramKey {
        source: network.source,
        destination: network.destination,
        id: network.datagram_id,
        protocol: network.datagram_payload,
        side,
        padding: 0,
    }
}

#[inline(never)]
pub(super) fn remember<A: Family>(scratch: &Scratch<A>, side: Side) {
    let packet = &scratch.packet;
    let ports = DatagramPorts {
        first_seen: scratch.sighting.now,
        source_port: packet.tuple.source.port,
        destination_port: packet.tuple.destination.port,
        protocol: packet.protocol,
        short_cut: false,
        padding: 0,
    };
    A::fragments().remember(&key(&packet.network, side), &ports);
}

/// Completes a later fragment's tuple, or finds that it came early.
#[inline(never)]
pub(super) fn recall<A: Family>(scratch: &mut Scratch<A>, side: Side) {
    let packet = &mut scratch.packet;
    packet.transport_length = 0;
    match A::fragments().entry(&key(&packet.network, side)) {
        Some(ports) if scratch.sighting.now.saturating_sub(ports.first_seen) <= LIFETIME => {
            packet.tuple.source.port = ports.source_port;
            packet.tuple.destination.port = ports.destination_port;
            packet.protocol = ports.protocol;
            packet.follows_short_cut = ports.short_cut;
        }
        _ => packet.kind = Kind::EarlyFragment,
    }
}

/// All fragments must go one way: a node that reassembles would wait in vain for the others.
#[inline(never)]
pub fn note_short_cut<A: Family>(scratch: &Scratch<A>) {
    if let Some(ports) = A::fragments().entry(&key(&scratch.packet.network, Side::Wire)) {
        ports.short_cut = true;
    }
}
