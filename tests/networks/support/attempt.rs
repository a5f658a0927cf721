//! Proving a drop by a counter, instead of by waiting for nothing to happen.

use std::io::Read;
use std::net::SocketAddr;

use anyhow::{Result, ensure};
use shunt_lab::matrix::{Case, Matrix};
use shunt_lab::{Host, Protocol, eventually};
use socket2::{Domain, Socket, Type};

/// A socket that asks a server without waiting for it.
pub struct Attempt {
    socket: Socket,
    protocol: Protocol,
    destination: SocketAddr,
}

impl Attempt {
    pub fn new(client: &Host, protocol: Protocol, destination: SocketAddr) -> Result<Self> {
        let kind = match protocol {
            Protocol::Tcp => Type::STREAM,
            Protocol::Udp => Type::DGRAM,
        };
        let domain = Domain::for_address(destination);
        Ok(Self {
            socket: client.enter(|| Ok(Socket::new(domain, kind.nonblocking(), None)?))?,
            protocol,
            destination,
        })
    }

    pub fn of(matrix: &Matrix, Case { backend, dial }: Case) -> Result<Self> {
        let clients = &matrix.clients;
        let frontend = clients.frontend(dial, &matrix.target(backend).service);
        Self::new(clients.host(dial.client), dial.protocol, frontend)
    }

    /// Sends a SYN or a datagram. An error means that the sender's own node stopped it.
    fn send(&self) {
        let destination = self.destination.into();
        match self.protocol {
            Protocol::Tcp => drop(self.socket.connect(&destination)),
            Protocol::Udp => drop(self.socket.send_to(b"who\n", &destination)),
        }
    }

    fn is_answered(&self) -> bool {
        match self.protocol {
            Protocol::Tcp => self.socket.peer_addr().is_ok(),
            Protocol::Udp => (&self.socket).read(&mut [0; 256]).is_ok(),
        }
    }

    /// Sends, and tells whether `drops` rose before an answer came.
    pub fn is_dropped(&self, drops: impl Fn() -> Result<u64>) -> Result<bool> {
        let before = drops()?;
        self.send();
        eventually(&format!("{} answers or drops", self.destination), || {
            let counted = drops()? > before;
            let answered = self.is_answered();
            ensure!(counted || answered, "no answer, and no drop was counted");
            Ok(!answered)
        })
    }

    /// Nothing else may raise `drops` meanwhile.
    pub fn expect_dropped(&self, drops: impl Fn() -> Result<u64>) -> Result<()> {
        ensure!(self.is_dropped(drops)?, "{} answered", self.destination);
        Ok(())
    }
}
