//! Keeping a [`Topology`] current.

use anyhow::Context;
use futures::{FutureExt, StreamExt, TryStreamExt, stream::BoxStream};
use rtnetlink::{
    Handle, MulticastGroup,
    packet_core::NetlinkPayload,
    packet_route::{AddressFamily, RouteNetlinkMessage, route::RouteMessage},
};

use super::topology::{self, Topology};

type Event = NetlinkPayload<RouteNetlinkMessage>;

pub struct Netlink {
    requests: Handle,
    events: BoxStream<'static, Event>,
    topology: Topology,
    /// Whether everything must be read again.
    is_stale: bool,
}

impl Netlink {
    pub async fn connect() -> anyhow::Result<Self> {
        use MulticastGroup::{Ipv4Ifaddr, Ipv4Route, Ipv6Ifaddr, Ipv6Route, Link};
        // Two sockets, so that a flood of events cannot cost a dump its messages.
        let (listener, _, events) = rtnetlink::new_multicast_connection(&[
            Link, Ipv4Ifaddr, Ipv6Ifaddr, Ipv4Route, Ipv6Route,
        ])?;
        let (connection, requests, _) = rtnetlink::new_connection()?;
        tokio::spawn(listener);
        tokio::spawn(connection);
        let events = events.map(|(message, _)| message.payload).boxed();
        let mut netlink = Self {
            requests,
            events,
            topology: Topology::default(),
            is_stale: true,
        };
        netlink.catch_up().await?;
        Ok(netlink)
    }

    pub fn topology(&self) -> &Topology {
        &self.topology
    }

    pub fn mark_stale(&mut self) {
        self.is_stale = true;
    }

    /// Waits for an event that matters. Cancelling it loses none.
    pub async fn changed(&mut self) -> anyhow::Result<()> {
        loop {
            let event = self
                .events
                .next()
                .await
                .context("the netlink socket closed")?;
            if self.apply(event) {
                return Ok(());
            }
        }
    }

    /// Applies the events that are waiting, and reads everything again if that is due.
    pub async fn catch_up(&mut self) -> anyhow::Result<()> {
        while let Some(Some(event)) = self.events.next().now_or_never() {
            self.apply(event);
        }
        if self.is_stale {
            self.topology = Self::dump(&self.requests)
                .await
                .context("listing the node's devices")?;
            self.is_stale = false;
        }
        Ok(())
    }

    fn apply(&mut self, event: Event) -> bool {
        use RouteNetlinkMessage as Message;
        match event {
            Event::InnerMessage(Message::NewLink(link)) => {
                return self.topology.set_link(&link, true);
            }
            Event::InnerMessage(Message::DelLink(link)) => {
                return self.topology.set_link(&link, false);
            }
            Event::InnerMessage(Message::NewAddress(address)) => {
                return self.topology.set_address(&address, true);
            }
            Event::InnerMessage(Message::DelAddress(address)) => {
                return self.topology.set_address(&address, false);
            }
            Event::InnerMessage(Message::NewRoute(route) | Message::DelRoute(route))
                if topology::is_default(&route) => {}
            // The socket's buffer was full, and events were lost.
            Event::Overrun(_) => {}
            _ => return false,
        }
        self.is_stale = true;
        true
    }

    async fn dump(requests: &Handle) -> anyhow::Result<Topology> {
        let mut topology = Topology::default();
        let mut links = requests.link().get().execute();
        while let Some(link) = links.try_next().await? {
            topology.set_link(&link, true);
        }
        let mut addresses = requests.address().get().execute();
        while let Some(address) = addresses.try_next().await? {
            topology.set_address(&address, true);
        }
        for family in [AddressFamily::Inet, AddressFamily::Inet6] {
            let mut all = RouteMessage::default();
            all.header.address_family = family;
            let mut routes = requests.route().get(all).execute();
            while let Some(route) = routes.try_next().await? {
                topology.add_route(&route);
            }
        }
        Ok(topology)
    }
}
