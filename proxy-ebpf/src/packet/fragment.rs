//! Only a datagram's first fragment has ports. Each hook keeps them for the later ones.

use proxy_common::{Endpoint, Protocol, Side, Tuple};

use super::{Family, Network};
use crate::{kernel::maps::Table, scratch::Scratch};

/// Seconds. Linux gives up reassembly after as long, and the ID may then be used again.
const LIFETIME: u32 = 60;

#[repr(C)]
pub struct DatagramKey<A> {
    source: A,
    destination: A,
    id: u32,
    protocol: u8,
    side: Side,
    padding: u16,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct DatagramPorts {
    first_seen: u32,
    source_port: u16,
    destination_port: u16,
    protocol: Protocol,
    padding: [u8; 3],
}

#[inline(always)]
fn key<A: Family>(network: &Network<A>, side: Side) -> DatagramKey<A> {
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
        padding: [0; 3],
    };
    A::fragments().remember(&key(&packet.network, side), &ports);
}

/// Completes a later fragment's tuple.
#[inline(never)]
pub(super) fn recall<A: Family>(scratch: &mut Scratch<A>, side: Side) -> Option<()> {
    let packet = &mut scratch.packet;
    let ports = A::fragments().copy(&key(&packet.network, side))?;
    packet.tuple = Tuple {
        source: Endpoint {
            address: packet.network.source,
            port: ports.source_port,
        },
        destination: Endpoint {
            address: packet.network.destination,
            port: ports.destination_port,
        },
    };
    packet.protocol = ports.protocol;
    packet.transport_length = 0;
    (scratch.sighting.now.saturating_sub(ports.first_seen) <= LIFETIME).then_some(())
}
