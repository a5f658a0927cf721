//! Raw IP sockets, for protocols that the kernel lacks and packets that it would not send.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, UdpSocket};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use shunt_lab::{Family, Host, PATIENCE};
use socket2::{Domain, Protocol, SockRef, Socket, Type};

/// Gets a copy of each packet of one protocol that is delivered to its host.
pub struct RawSocket {
    /// The calls for datagrams serve a raw socket too.
    socket: UdpSocket,
}

#[derive(Debug)]
pub struct Packet {
    pub source: IpAddr,
    /// What follows the IP header.
    pub payload: Vec<u8>,
}

impl Packet {
    pub fn source_port(&self) -> u16 {
        u16::from_be_bytes([self.payload[0], self.payload[1]])
    }

    pub fn destination_port(&self) -> u16 {
        u16::from_be_bytes([self.payload[2], self.payload[3]])
    }
}

impl RawSocket {
    pub fn open(host: &Host, family: Family, protocol: Protocol) -> Result<Self> {
        let domain = match family {
            Family::V4 => Domain::IPV4,
            Family::V6 => Domain::IPV6,
        };
        let socket = host.enter(|| Ok(Socket::new(domain, Type::RAW, Some(protocol))?))?;
        socket.set_read_timeout(Some(PATIENCE))?;
        setsockopt(&socket, sockopt::RcvBufForce, &(16 << 20))?;
        Ok(Self {
            socket: socket.into(),
        })
    }

    /// The same, sending from the host's main address whatever the route.
    pub fn open_bound(host: &Host, family: Family, protocol: Protocol) -> Result<Self> {
        let raw = Self::open(host, family, protocol)?;
        SockRef::from(&raw.socket).bind(&SocketAddr::new(host.address[family], 0).into())?;
        Ok(raw)
    }

    pub fn send(&self, destination: IpAddr, payload: &[u8]) -> Result<()> {
        self.socket
            .send_to(payload, SocketAddr::new(destination, 0))?;
        Ok(())
    }

    /// Waits for a packet that is `wanted`, and skips the others.
    pub fn receive(&self, what: &str, wanted: impl Fn(&Packet) -> bool) -> Result<Packet> {
        const MOST_SKIPPED: usize = 100_000;
        let mut packets = std::iter::repeat_with(|| self.next()).take(MOST_SKIPPED);
        let found = packets.find(|packet| packet.as_ref().map_or(true, &wanted));
        let found = found.and_then(Result::ok);
        found.with_context(|| format!("{what} never came"))
    }

    /// What has come and was not yet read.
    pub fn drain(&self) -> Result<Vec<Packet>> {
        self.socket.set_nonblocking(true)?;
        let mut packets = Vec::new();
        loop {
            match self.next() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                packet => packets.push(packet?),
            }
        }
        self.socket.set_nonblocking(false)?;
        Ok(packets)
    }

    fn next(&self) -> std::io::Result<Packet> {
        let mut buffer = [0; 2048];
        let (length, sender) = self.socket.recv_from(&mut buffer)?;
        // Only IPv4 sockets deliver the header.
        let header = if sender.is_ipv4() {
            4 * (buffer[0] & 0xf)
        } else {
            0
        };
        Ok(Packet {
            source: sender.ip(),
            payload: buffer[header.into()..length].into(),
        })
    }
}

/// Hears all TCP and UDP that is delivered to a host.
pub struct Wiretap(Vec<RawSocket>);

impl Wiretap {
    pub fn on(host: &Host) -> Result<Self> {
        let open =
            |family| [Protocol::TCP, Protocol::UDP].map(|p| RawSocket::open(host, family, p));
        let sockets = Family::ALL.into_iter().flat_map(open);
        Ok(Self(sockets.collect::<Result<_>>()?))
    }

    /// Who has sent something since the last call.
    pub fn senders(&self) -> Result<Vec<SocketAddr>> {
        let mut senders = Vec::new();
        for socket in &self.0 {
            let packets = socket.drain()?.into_iter();
            senders
                .extend(packets.map(|packet| SocketAddr::new(packet.source, packet.source_port())));
        }
        Ok(senders)
    }
}
