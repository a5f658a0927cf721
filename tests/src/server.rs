//! A backend that says who it is and whom it sees.
//!
//! Any UDP datagram, and any line over TCP, is answered with `NAME PEER`. After the line `echo N`,
//! the next N bytes are sent back instead. An HTTP `GET` gets the answer as its page, for curl. A
//! datagram `#N` comes back after its answer. One that begins with the line `!N` is noted, so that a
//! test can tell a request that was stopped from a reply that was.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::{Arc, Mutex, Weak};
use std::thread::{self, JoinHandle};

use anyhow::{Context, Result};
use nix::sys::socket::{setsockopt, sockopt};
use socket2::{SockRef, Socket};

use crate::{Family, Host};

/// The sender of each datagram `!N`, by its number.
type Noted = Mutex<HashMap<u64, SocketAddr>>;

/// Listens for TCP and UDP on the host's address in both families, until dropped.
pub struct Server {
    pub name: String,
    pub host: Host,
    pub port: u16,
    noted: Arc<Noted>,
    sockets: Vec<Socket>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// The server answers as `HOST:PORT`.
    pub fn start(host: &Host, port: u16) -> Result<Self> {
        let mut server = Self {
            name: format!("{}:{port}", host.name),
            host: host.clone(),
            port,
            noted: Arc::default(),
            sockets: Vec::new(),
            threads: Vec::new(),
        };
        for family in Family::ALL {
            let address = SocketAddr::new(host.address[family], port);
            let (tcp, udp) = host
                .enter(|| Ok((TcpListener::bind(address)?, UdpSocket::bind(address)?)))
                .with_context(|| format!("listening at {address} on {}", host.name))?;
            // Room for the probes that come while a busy machine keeps these threads waiting.
            SockRef::from(&tcp).listen(4096)?;
            setsockopt(&udp, sockopt::RcvBufForce, &(4 << 20))?;
            server.sockets.push(SockRef::from(&tcp).try_clone()?);
            server.sockets.push(SockRef::from(&udp).try_clone()?);
            server.spawn(move |name| serve_tcp(name, &tcp));
            let noted = Arc::clone(&server.noted);
            server.spawn(move |name| serve_udp(name, &udp, &noted));
        }
        Ok(server)
    }

    /// Whom the datagram `!number` came from, if it has arrived.
    pub fn sender_of(&self, number: u64) -> Option<SocketAddr> {
        self.noted.lock().unwrap().remove(&number)
    }

    fn spawn(&mut self, serve: impl FnOnce(&str) + Send + 'static) {
        let name = self.name.clone();
        self.threads.push(thread::spawn(move || serve(&name)));
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        for socket in &self.sockets {
            // Wakes the thread that waits on it, even where it reports "not connected".
            let _ = socket.shutdown(Shutdown::Both);
        }
        for thread in self.threads.drain(..) {
            let _ = thread.join();
        }
    }
}

fn serve_udp(name: &str, socket: &UdpSocket, noted: &Noted) {
    let mut request = [0; 64];
    // After a shutdown, receiving yields no sender, which is an error.
    while let Ok((length, peer)) = socket.recv_from(&mut request) {
        let text = str::from_utf8(&request[..length]).ok();
        let to_note = text.and_then(|text| text.strip_prefix('!')?.lines().next()?.parse().ok());
        if let Some(number) = to_note {
            noted.lock().unwrap().insert(number, peer);
        }
        let number = text.filter(|text| text.starts_with('#')).unwrap_or("");
        let _ = socket.send_to(format!("{name} {peer}\n{number}").as_bytes(), peer);
    }
}

fn serve_tcp(name: &str, listener: &TcpListener) {
    thread::scope(|scope| {
        let mut open = Vec::new();
        while let Ok((stream, peer)) = listener.accept() {
            let stream = Arc::new(stream);
            open.push(Arc::downgrade(&stream));
            // A broken connection is for the client to report.
            scope.spawn(move || converse(name, &stream, peer));
        }
        for stream in open.iter().filter_map(Weak::upgrade) {
            let _ = stream.shutdown(Shutdown::Both);
        }
    });
}

fn converse(name: &str, mut stream: &TcpStream, peer: SocketAddr) -> Result<()> {
    let mut reader = BufReader::new(stream);
    let mut line = String::new();
    while reader.read_line(&mut line)? > 0 {
        if let Some(length) = line.trim().strip_prefix("echo ") {
            io::copy(&mut reader.by_ref().take(length.parse()?), &mut stream)?;
        } else if line.starts_with("GET ") {
            // Closing with the header unread would reset the connection.
            while reader.read_line(&mut line)? > "\r\n".len() {}
            return Ok(write!(stream, "HTTP/1.0 200 OK\r\n\r\n{name} {peer}\n")?);
        } else {
            stream.write_all(format!("{name} {peer}\n").as_bytes())?;
        }
        line.clear();
    }
    Ok(())
}
