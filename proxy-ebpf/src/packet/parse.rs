//! From a frame to a [`Packet`](super::Packet). What is malformed or none of our protocols fails,
//! and so passes unchanged.

use core::mem::offset_of;

use network_types::{eth::EthHdr, tcp::TcpHdr};
use proxy_common::{Endpoint, Mac, Protocol, Segment, Side, Tuple};

use super::{Family, Kind, Network, checksum_offset, fragment};
use crate::{
    ETHERNET,
    kernel::{Frame, Window, now},
    scratch::Scratch,
};

/// Fills in the packet and its sighting. Everything that a rewrite will touch is then linear.
#[inline(never)]
pub fn parse<A: Family>(
    frame: impl Frame,
    scratch: &mut Scratch<A>,
    ip_offset: u16,
    side: Side,
) -> Option<()> {
    let network = &mut scratch.packet.network;
    network.offset = ip_offset;
    A::read_header(frame, network)?;
    let available = frame.len().saturating_sub(ip_offset.into());
    if network.length == 0 {
        // BIG TCP: too long for the header to say.
        network.length = available;
    }
    if network.length > available {
        return None;
    }

    scratch.sighting.segment = Segment::default();
    scratch.sighting.exit_device = 0;
    scratch.sighting.source_mac = Mac::NONE;
    if ip_offset == ETHERNET {
        scratch.sighting.source_mac = frame
            .window(0, EthHdr::LEN)?
            .mac(offset_of!(EthHdr, src_addr));
    }
    scratch.sighting.now = now();

    scratch.packet.kind = network.part;
    if network.part == Kind::LaterFragment {
        return fragment::recall(scratch, side);
    }
    if network.payload == A::ICMP {
        return parse_icmp(frame, scratch);
    }
    parse_transport(frame, scratch)?;
    if scratch.packet.kind == Kind::FirstFragment {
        fragment::remember(scratch, side);
    }
    Some(())
}

#[inline(always)]
fn parse_transport<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Option<()> {
    /// The data offset, then the flags.
    const TCP_CONTROL: usize = 12;
    let packet = &mut scratch.packet;
    let network = &packet.network;
    packet.protocol = protocol(network)?;
    if packet.protocol == Protocol::Tcp {
        let header = frame.reach(network.payload_offset, 20)?;
        packet.tuple = tuple(network, header);
        packet.transport_length = (header.u8(TCP_CONTROL) >> 4) * 4;
        scratch.sighting.segment = Segment {
            sequence: header.u32(offset_of!(TcpHdr, seq)),
            acknowledgment: header.u32(offset_of!(TcpHdr, ack_seq)),
            flags: header.u8(TCP_CONTROL + 1),
        };
        if packet.transport_length < 20 {
            return None;
        }
    } else {
        packet.tuple = tuple(network, frame.reach(network.payload_offset, 8)?);
        packet.transport_length = 8;
    }
    network
        .has_payload_of(packet.transport_length.into())
        .then_some(())
}

#[inline(never)]
fn parse_icmp<A: Family>(frame: impl Frame, scratch: &mut Scratch<A>) -> Option<()> {
    let (packet, quoted) = (&mut scratch.packet, &mut scratch.quoted);
    if packet.kind != Kind::Whole {
        return None;
    }
    (packet.kind, quoted.offset) = A::find_quote(frame, packet.network.payload_offset)?;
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
    packet.tuple = tuple(quoted, frame.reach(quoted.payload_offset, 8)?).reversed();
    packet.transport_length = 0;
    Some(())
}

#[inline(always)]
fn protocol<A>(network: &Network<A>) -> Option<Protocol> {
    [Protocol::Tcp, Protocol::Udp]
        .into_iter()
        .find(|&protocol| protocol as u8 == network.payload)
}

#[inline(always)]
fn tuple<A: Family>(network: &Network<A>, ports: Window) -> Tuple<A> {
    Tuple {
        source: Endpoint {
            address: network.source,
            port: ports.u16(0),
        },
        destination: Endpoint {
            address: network.destination,
            port: ports.u16(2),
        },
    }
}
