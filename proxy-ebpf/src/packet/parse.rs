//! From a frame to a [`Packet`](super::Packet). What is malformed fails, and is not translated.

use core::mem::offset_of;

use network_types::{eth::EthHdr, tcp::TcpHdr};
use proxy_common::{Endpoint, Mac, Protocol, Segment, Side, Tuple, sctp};

use super::{Family, Kind, Network, checksum_offset, fragment};
use crate::{
    ETHERNET,
    flows::Passing,
    kernel::{Frame, maps::forget},
    scratch::Scratch,
};

/// Fills in the packet and its sighting. Everything that a rewrite will touch is then linear.
#[inline(always)]
pub fn parse<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    ip_offset: u16,
    side: Side,
) -> Option<()> {
    parse_ip(frame, scratch, ip_offset, side)?;
    forget(scratch);
    Some(())
}

#[inline(always)]
fn parse_ip<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    ip_offset: u16,
    side: Side,
) -> Option<()> {
    scratch.passage.what = Passing::Nothing;
    let network = &mut scratch.packet.network;
    network.offset = ip_offset;
    A::read_header(frame, network)?;
    let available = frame.len().saturating_sub(ip_offset.into());
    if network.length == 0 {
        // BIG TCP: too long for the header to say.
        network.length = available;
    }
    if network.length > available || !network.has_payload_of(0) {
        return None;
    }

    scratch.sighting.segment = Segment::default();
    scratch.sighting.exit_device = 0;
    scratch.sighting.now = scratch.clock.read();

    scratch.packet.kind = network.part;
    scratch.packet.tuple.source.address = network.source;
    scratch.packet.tuple.destination.address = network.destination;
    if network.part == Kind::LaterFragment {
        fragment::recall(scratch, side);
        return Some(());
    }
    let Some(protocol) = protocol(network) else {
        return parse_other(frame, scratch);
    };
    scratch.packet.protocol = protocol;
    parse_transport(frame, scratch)
}

/// Parsing leaves it out of the sighting, since few packets need it.
#[inline(never)]
pub fn read_source_mac<A>(frame: impl Frame, scratch: &mut Scratch<A>) {
    let has_one = scratch.packet.network.offset == ETHERNET;
    scratch.sighting.source_mac = (frame.window(0, EthHdr::LEN).filter(|_| has_one))
        .map_or(Mac::NONE, |header| header.mac(offset_of!(EthHdr, src_addr)));
}

#[inline(always)]
fn parse_transport<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Option<()> {
    /// The data offset, then the flags.
    const TCP_CONTROL: usize = 12;
    let packet = &mut scratch.packet;
    let network = &packet.network;
    let header = match packet.protocol {
        Protocol::Tcp => {
            let header = frame.reach(network.payload_offset, 20)?;
            packet.transport_length = (header.u8(TCP_CONTROL) >> 4) * 4;
            scratch.sighting.segment = Segment {
                sequence: header.u32(offset_of!(TcpHdr, seq)),
                acknowledgment: header.u32(offset_of!(TcpHdr, ack_seq)),
                flags: header.u8(TCP_CONTROL + 1),
            };
            (packet.transport_length >= 20).then_some(header)?
        }
        Protocol::Udp => {
            packet.transport_length = 8;
            frame.reach(network.payload_offset, 8)?
        }
        Protocol::Sctp => {
            core::hint::cold_path();
            // The common header, and then the first chunk's.
            let header = frame.reach(network.payload_offset, 16)?;
            packet.transport_length = 16;
            let (tag, chunk) = (header.u32(4), header.u8(12));
            let initiate_tag = if sctp::has_initiate_tag(chunk) {
                frame.reach(network.payload_offset, 20)?.u32(16)
            } else {
                0
            };
            scratch.sighting.segment = sctp::segment(chunk, tag, initiate_tag);
            frame.window(network.payload_offset, 4)?
        }
    };
    packet.tuple.source.port = header.u16(0);
    packet.tuple.destination.port = header.u16(2);
    network
        .has_payload_of(packet.transport_length.into())
        .then_some(())
}

/// Of all other protocols, only an ICMP message that quotes a packet can be a flow's.
#[inline(never)]
fn parse_other<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Option<()> {
    let (packet, quoted) = (&mut scratch.packet, &mut scratch.quoted);
    packet.kind = Kind::Other;
    if packet.network.payload != A::ICMP || packet.network.part != Kind::Whole {
        return Some(());
    }
    let Some((kind, offset)) = A::find_quote(frame, packet.network.payload_offset) else {
        return Some(());
    };
    (packet.kind, quoted.offset) = (kind, offset);
    A::read_header(frame, quoted)?;
    // From here on, the length of what is quoted, not of what was sent.
    quoted.length = (u32::from(packet.network.offset) + packet.network.length)
        .checked_sub(quoted.offset.into())?;
    // An error goes to the sender of the packet that it is about.
    if quoted.part == Kind::LaterFragment
        || !quoted.has_payload_of(8)
        || quoted.source != packet.network.destination
    {
        return None;
    }
    packet.protocol = protocol(quoted)?;
    let through_checksum = checksum_offset(packet.protocol) + 2;
    if quoted.has_payload_of(through_checksum) {
        frame.reach(quoted.payload_offset + through_checksum - 2, 2)?;
    }
    let ports = frame.reach(quoted.payload_offset, 8)?;
    packet.tuple = Tuple {
        source: Endpoint {
            address: quoted.destination,
            port: ports.u16(2),
        },
        destination: Endpoint {
            address: quoted.source,
            port: ports.u16(0),
        },
    };
    packet.transport_length = 0;
    Some(())
}

#[inline(always)]
fn protocol<A>(network: &Network<A>) -> Option<Protocol> {
    [Protocol::Tcp, Protocol::Udp, Protocol::Sctp]
        .into_iter()
        .find(|&protocol| protocol as u8 == network.payload)
}
