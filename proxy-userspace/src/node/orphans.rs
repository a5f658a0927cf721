//! Finding the node's connected UDP sockets whose backend serves no more.
//!
//! Such a socket stays addressed to that backend, and egress steers its datagrams to another. But they
//! may not get as far: the address may have lost its route, or its next hop may not answer. So each
//! gets a routing rule to `shunt0`, for as long as it is open.

use std::{
    collections::BTreeSet, io, net::SocketAddr, ops::ControlFlow::Continue, os::fd::AsRawFd,
    sync::Arc, time::Duration,
};

use anyhow::Context;
use nix::libc;
use proxy_common::{
    Address, EndpointKey, EndpointState, Ipv4, Ipv6,
    socket::{PeerKind, Peers},
};
use rtnetlink::{
    packet_core::NLM_F_DUMP,
    sys::{Socket, protocols::NETLINK_SOCK_DIAG},
};
use tokio::{
    sync::Notify,
    time::{Instant, sleep_until},
};
use zerocopy::TryFromBytes;

use crate::{
    dataplane::{Pins, Table, family_map, socket_hooks},
    migration::{
        netlink::exchange,
        nfnetlink::{Attributes, attribute, nest},
    },
};

/// A socket counts once two looks have found it, so that one which asks once and closes needs no rule.
const SECOND_LOOK: Duration = Duration::from_millis(100);
/// No event tells that a socket has closed.
const WHILE_ANY: Duration = Duration::from_secs(2);

/// A socket's own port and its peer.
type Orphan = (u16, SocketAddr);

pub struct Orphans {
    pins: Arc<Pins>,
    udp_changed: Arc<Notify>,
    pub lasting: BTreeSet<Orphan>,
    last_found: BTreeSet<Orphan>,
    /// Whether a Service has changed since the last look.
    has_news: bool,
    look_at: Option<Instant>,
    pub failure: Option<String>,
}

impl Orphans {
    pub fn new(pins: Arc<Pins>, udp_changed: Arc<Notify>) -> Self {
        Self {
            pins,
            udp_changed,
            lasting: BTreeSet::new(),
            last_found: BTreeSet::new(),
            has_news: false,
            look_at: None,
            failure: None,
        }
    }

    /// Waits until the lasting ones or the failure have changed. Cancelling it loses nothing.
    pub async fn changed(&mut self) {
        loop {
            tokio::select! {
                () = self.udp_changed.notified(), if !self.has_news => {
                    // A socket may have been given that backend just before it went.
                    let soon = Instant::now() + SECOND_LOOK;
                    self.look_at = Some(self.look_at.map_or(soon, |due| due.min(soon)));
                    self.has_news = true;
                }
                () = sleep_until(self.look_at.unwrap_or_else(Instant::now)), if self.look_at.is_some() => {
                    if self.look() {
                        return;
                    }
                }
            }
        }
    }

    /// Also takes up those that an earlier agent may have given a rule.
    pub fn adopt(&mut self) {
        self.look();
        self.look();
    }

    fn look(&mut self) -> bool {
        let found = find(&self.pins);
        let failure = found.as_ref().err().map(|error| {
            format!("{error:#}; a connected UDP socket of the node may not follow its backend")
        });
        let found = found.unwrap_or_default();
        let lasting = &found & &self.last_found;
        let pause = if lasting == found {
            WHILE_ANY
        } else {
            SECOND_LOOK
        };
        self.look_at = (!found.is_empty()).then(|| Instant::now() + pause);
        let is_changed = (&lasting, &failure) != (&self.lasting, &self.failure);
        (self.lasting, self.last_found) = (lasting, found);
        (self.failure, self.has_news) = (failure, false);
        is_changed
    }
}

fn find(pins: &Pins) -> anyhow::Result<BTreeSet<Orphan>> {
    let mut orphans = BTreeSet::new();
    // An IPv6 socket may have an IPv4 peer.
    add::<Ipv4>(pins, libc::AF_INET, &mut orphans)?;
    if std::path::Path::new("/proc/net/udp6").exists() {
        add::<Ipv4>(pins, libc::AF_INET6, &mut orphans)?;
        add::<Ipv6>(pins, libc::AF_INET6, &mut orphans)?;
    }
    // No rule can name this port.
    orphans.retain(|&(port, peer)| port != u16::MAX && peer.port() != u16::MAX);
    Ok(orphans)
}

fn add<A: Address + TryFromBytes>(
    pins: &Pins,
    family: i32,
    orphans: &mut BTreeSet<Orphan>,
) -> anyhow::Result<()> {
    let mut connected = Vec::new();
    let storage = socket_hooks::open_storage::<A>(pins)?;
    visit_connected(family, storage.as_raw_fd(), |port, bytes| {
        if let Ok(Peers::<A> { count, all }) = Peers::try_read_from_bytes(bytes) {
            let mut peers = all.into_iter().take(usize::try_from(count).unwrap_or(0));
            let peer = peers.find(|peer| peer.is_connected && peer.kind == PeerKind::Backend);
            connected.extend(peer.map(|peer| (port, peer.service, peer.actual)));
        }
    })
    .context("listing the UDP sockets, which takes the kernel's udp_diag")?;
    if connected.is_empty() {
        return Ok(());
    }
    let endpoints =
        Table::<EndpointKey<A>, EndpointState>::open(pins, &family_map::<A>("endpoints"))?;
    for (port, service, backend) in connected {
        let state = endpoints.get(EndpointKey::new(service, backend))?;
        if !state.is_some_and(|state| state.keeps_flows) {
            orphans.insert((port, (backend.address.to_ip(), backend.port).into()));
        }
    }
    Ok(())
}

/// With the port of each connected UDP socket that has a value in the map `storage`.
fn visit_connected(family: i32, storage: i32, mut visit: impl FnMut(u16, &[u8])) -> io::Result<()> {
    // From `linux/sock_diag.h` and `linux/inet_diag.h`.
    const LIST: u16 = 20;
    const ESTABLISHED: u32 = 1 << 1;
    const ASK_STORAGES: u16 = 2;
    const MAP: u16 = 1;
    const VALUE: [u16; 3] = [20, 1, 3];
    const SOCKET_ID: usize = 48;
    const DESCRIPTION: usize = 72;
    let [[family, ..], [protocol, ..]] = [family, libc::IPPROTO_UDP].map(i32::to_le_bytes);
    let request = [
        &[family, protocol, 0, 0][..],
        &ESTABLISHED.to_ne_bytes(),
        &[0; SOCKET_ID],
        &nest(ASK_STORAGES, &[attribute(MAP, &storage.to_ne_bytes())]),
    ];
    let netlink = Socket::new(NETLINK_SOCK_DIAG)?;
    exchange(&netlink, LIST, NLM_F_DUMP, &request.concat(), |message| {
        if let Some((socket, attributes)) = message.split_first_chunk::<DESCRIPTION>()
            && let Some(value) = Attributes::new(attributes).at(&VALUE)
        {
            visit(u16::from_be_bytes([socket[4], socket[5]]), value.bytes());
        }
        Continue(())
    })
}
