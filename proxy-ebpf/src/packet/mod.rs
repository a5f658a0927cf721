//! Reading and changing packets. Nothing here decides what happens to one.

mod answer;
mod family;
mod fragment;
mod ipv4;
mod ipv6;
mod parse;
mod rewrite;

pub use answer::{RateLimit, into_icmp_error, into_reset};
pub use family::{Family, IcmpError};
pub use fragment::{DatagramKey, DatagramPorts};
pub use parse::parse;
use proxy_common::{Protocol, Tuple};
pub use rewrite::{awaits_checksum_offload, count_hop, rewrite};

/// What was read from a packet. Offsets count from the start of the frame.
#[repr(C)]
pub struct Packet<A> {
    /// For an ICMP error, that of an answer to the quoted packet, which is the way the error goes.
    pub tuple: Tuple<A>,
    pub network: Network<A>,
    pub protocol: Protocol,
    pub kind: Kind,
    /// The length of the TCP or UDP header.
    pub transport_length: u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum Kind {
    Whole,
    FirstFragment,
    /// It has no ports of its own; the tuple has those of the first fragment.
    LaterFragment,
    IcmpError,
    IcmpRedirect,
}

/// An IP header with its options or extension headers.
#[repr(C)]
pub struct Network<A> {
    pub source: A,
    pub destination: A,
    /// As the header states it, the header included.
    pub length: u32,
    pub datagram_id: u32,
    pub offset: u16,
    pub payload_offset: u16,
    /// The IP protocol number of the payload.
    pub payload: u8,
    /// The protocol number that all fragments of the datagram carry.
    pub datagram_payload: u8,
    pub hop_limit: u8,
    /// [`Kind::Whole`] or a kind of fragment.
    pub part: Kind,
}

impl<A> Network<A> {
    /// Whether the packet goes on for `length` bytes past its IP headers.
    fn has_payload_of(&self, length: u16) -> bool {
        u32::from(self.payload_offset) + u32::from(length) <= u32::from(self.offset) + self.length
    }
}

impl<A: Family> Packet<A> {
    /// Whether the packet itself has a TCP or UDP header, and so can open a flow or move it along.
    pub fn has_ports(&self) -> bool {
        matches!(self.kind, Kind::Whole | Kind::FirstFragment)
    }

    /// Whether forwarding takes nothing but a hop off its limit and a new link-layer header.
    pub fn is_plain(&self) -> bool {
        self.kind == Kind::Whole
            && self.network.hop_limit > 1
            && self.network.payload_offset == self.network.offset + A::HEADER
    }

    /// The length to hold against an MTU, for a packet that is cut into segments of
    /// `segment_size` on its way out, or else with zero.
    pub fn length_on_wire(&self, segment_size: u32) -> u16 {
        let network = &self.network;
        let headers =
            u32::from(network.payload_offset - network.offset) + u32::from(self.transport_length);
        let length = if segment_size == 0 {
            network.length
        } else {
            network.length.min(headers + segment_size)
        };
        u16::try_from(length).unwrap_or(u16::MAX)
    }
}

/// Where TCP and UDP keep their checksum.
fn checksum_offset(protocol: Protocol) -> u16 {
    match protocol {
        Protocol::Tcp => 16,
        Protocol::Udp => 6,
        Protocol::Sctp => 8,
    }
}

/// The length of a TCP or UDP header without options.
fn header_length(protocol: Protocol) -> u16 {
    match protocol {
        Protocol::Tcp => 20,
        Protocol::Udp => 8,
        Protocol::Sctp => 12,
    }
}

/// Type, code, checksum and four bytes that depend on the type, in both families.
const ICMP_HEADER: u16 = 8;
const ICMP_CHECKSUM: usize = 2;
/// Of the packets that shunt makes.
const HOP_LIMIT: u8 = 64;
