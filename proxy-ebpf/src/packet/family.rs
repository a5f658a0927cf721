//! All that differs between IPv4 and IPv6 packets.

use proxy_common::{Device, Sum};

use super::{Kind, Network};
use crate::kernel::{Frame, Window, maps::FamilyMaps};

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u8)]
pub enum IcmpError {
    PortUnreachable,
    TooBig,
}

pub trait Family: FamilyMaps {
    const ETHER_TYPE: u16;
    const ADDRESS_FAMILY: u8;
    /// The length of the header without options.
    const HEADER: u16;
    /// Where in the header the two addresses begin. They end it.
    const ADDRESSES: usize;
    const ICMP: u8;

    /// As the kernel's structs hold an address.
    fn to_memory(self) -> [u32; 4];
    fn from_memory(words: [u32; 4]) -> Self;
    fn masquerade_source(device: &Device) -> Self;
    /// Whether localhost NodePorts are served here. As under kube-proxy, IPv6 has none.
    fn is_localhost(self) -> bool;

    /// Fills in `network` from the header at its `offset`. Fails for a malformed one.
    fn read_header(frame: impl Frame, network: &mut Network<Self>) -> Option<()>;
    /// The header's other fields, but for those that forwarding changes.
    fn lasting_fields(header: Window) -> u64;
    /// For an ICMP message at `offset` that quotes a packet: its kind, and the quote's offset.
    fn find_quote(frame: impl Frame, offset: u16) -> Option<(Kind, u16)>;
    /// An error's type and code.
    fn icmp_code(error: IcmpError) -> u16;

    /// `change` is the sum of the new addresses less that of the old.
    fn set_addresses(header: Window, source: Self, destination: Self, change: Sum);
    fn count_hop(header: Window);
    /// Makes a first fragment a datagram of its own, which reassembly does not hold back.
    fn end_datagram(frame: impl Frame, network: &Network<Self>) -> Option<()>;
    /// Gives a header a new total length and a fresh hop limit.
    fn reuse_header(header: Window, length: u16);
    /// Writes a whole header for an ICMP message, but for its addresses, which must be zero.
    fn write_icmp_header(header: Window, length: u16);
}
