//! A translated flow, and what each hook does to its packets.
//!
//! A request has three tuples in turn: on the client's wire, in the node's stack, and on the
//! backend's wire. Ingress moves a packet from the wire into the stack, egress from the stack onto
//! the wire. The flow is stored whole under a key for each, so any hook needs one lookup, and
//! holding a key is what keeps a second flow off that tuple.

use crate::{
    Address, Endpoint, FlowKey, Half, Mac, Marking, Protocol, ServiceId, Side, Tally, Tuple,
    limits::KEYS_PER_FLOW,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Direction {
    Request,
    Reply,
}

/// Where a first packet is seen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(u8)]
pub enum Origin {
    Ingress,
    Xdp,
    /// At egress, from one of the node's own sockets.
    Node,
    /// At egress, having come in by a device that shunt was not attached to.
    Forwarded,
}

/// How requests get to the backend.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(u8)]
pub enum Delivery {
    /// Translated at ingress, then routed by the stack.
    Routed,
    /// Translated at ingress and addressed to the backend's MAC, on the client's own bridge.
    Bridged,
    /// Caught at egress and sent to the device that leads to the backend.
    Redirected,
    /// Caught at egress from the node's own socket, for a backend on one of the node's addresses.
    Looped,
    /// Caught at egress on its way from elsewhere, for a backend on this node. It crosses the
    /// stack again, so that the backend's policy applies.
    Reentered,
    /// No Service's flow: it only needed another source port on its way out.
    InPlace,
    /// Translated at one of the node's own sockets. Egress only counts it, and masquerades it if due.
    Socket,
    /// Like [`Self::Routed`], for frames that a bridge would have passed on to another host.
    Brouted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C, align(8))]
pub struct Flow<A> {
    /// Random. Tells this flow from an earlier or later one on the same tuple.
    pub id: u32,
    /// Beside the id, so that one atomic step can check that and change this.
    pub tally: Tally,
    pub client: Endpoint<A>,
    pub frontend: Endpoint<A>,
    pub backend: Endpoint<A>,
    /// The client as the backend sees it.
    pub source: Endpoint<A>,
    /// [`ServiceId::NONE`] for a flow that is here only because its source port clashed.
    pub service: ServiceId,
    /// The client's port as the stack sees it: its own, unless that clashed.
    pub stack_port: u16,
    pub protocol: Protocol,
    pub delivery: Delivery,
    /// Whether `source` has the address of the device that leads to the backend.
    pub masqueraded: bool,
    /// Whether its Service port had ClientIP affinity when it began.
    pub has_affinity: bool,
    /// See [`traffic`](crate::traffic).
    pub meter: u16,
    /// Where the first request came in or, if it was caught at egress, was about to leave.
    pub first_device: u32,
    /// Seconds on the monotonic clock, as is the next.
    pub first_seen: u32,
    pub last_seen: u32,
    pub requests: Half<Marking>,
    pub replies: Half<Mac>,
}

/// Which of a flow's keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Key {
    Request,
    Stack,
    Reply,
}

/// A flow that was evictable when it was queued.
#[derive(Clone, Copy, Debug)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Candidate<A> {
    pub key: FlowKey<A>,
    pub id: u32,
}

/// Which part of the way a rewrite covers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Translation {
    Ingress,
    Egress,
    /// From one wire to the other, past the stack.
    Both,
}

impl<A: Address> Flow<A> {
    /// Whether no ingress sees its requests.
    pub fn began_at_egress(&self) -> bool {
        !matches!(
            self.delivery,
            Delivery::Routed | Delivery::Bridged | Delivery::Brouted
        )
    }

    /// Whether egress translates it whole. The stack then sees the frontend, not the backend.
    pub fn is_caught(&self) -> bool {
        self.began_at_egress() && self.delivery != Delivery::Socket
    }

    /// How many of the table's entries it takes.
    pub fn key_count(&self) -> usize {
        KEYS_PER_FLOW - usize::from(self.began_at_egress())
    }

    /// Whether packets may skip the stack: one has left by a known device in each direction.
    pub fn is_short_cut(&self) -> bool {
        self.requests.exit_device != 0 && self.replies.exit_device != 0
    }

    pub fn exit_device(&self, direction: Direction) -> u32 {
        match direction {
            Direction::Request => self.requests.exit_device,
            Direction::Reply => self.replies.exit_device,
        }
    }

    pub fn client_tuple(&self) -> Tuple<A> {
        Tuple {
            source: self.client,
            destination: self.frontend,
        }
    }

    pub fn stack_tuple(&self) -> Tuple<A> {
        Tuple {
            source: Endpoint {
                address: self.client.address,
                port: self.stack_port,
            },
            destination: *self.stack_destination(),
        }
    }

    fn stack_destination(&self) -> &Endpoint<A> {
        if self.is_caught() {
            &self.frontend
        } else {
            &self.backend
        }
    }

    pub fn backend_tuple(&self) -> Tuple<A> {
        Tuple {
            source: self.source,
            destination: self.backend,
        }
    }

    /// Writes one of its keys. A flow that began at egress has none for requests on the wire.
    #[inline]
    #[must_use]
    pub fn write_key(&self, which: Key, key: &mut FlowKey<A>) -> bool {
        let (side, from, to) = match which {
            Key::Request if self.began_at_egress() => return false,
            Key::Request => (Side::Wire, self.client.parts(), self.frontend.parts()),
            Key::Stack => (
                Side::Stack,
                (&self.client.address, self.stack_port),
                self.stack_destination().parts(),
            ),
            Key::Reply => (Side::Wire, self.backend.parts(), self.source.parts()),
        };
        key.set_ends(side, self.protocol, from, to);
        true
    }

    /// Which way a packet with this tuple goes, if it is this flow's.
    pub fn direction(&self, side: Side, tuple: &Tuple<A>) -> Option<Direction> {
        let (request, reply) = match side {
            Side::Wire => (self.client_tuple(), self.backend_tuple().reversed()),
            Side::Stack => (self.stack_tuple(), self.stack_tuple().reversed()),
        };
        if *tuple == request {
            Some(Direction::Request)
        } else if *tuple == reply {
            Some(Direction::Reply)
        } else {
            None
        }
    }

    /// Sets the tuple that a packet has after `translation`. In place, to spare a program's stack.
    #[inline]
    pub fn translate(&self, direction: Direction, translation: Translation, tuple: &mut Tuple<A>) {
        let (near, far) = match direction {
            Direction::Request => (&mut tuple.source, &mut tuple.destination),
            Direction::Reply => (&mut tuple.destination, &mut tuple.source),
        };
        match (direction, translation) {
            (_, Translation::Ingress) => {
                (near.address, near.port) = (self.client.address, self.stack_port);
                *far = *self.stack_destination();
            }
            (Direction::Request, _) => {
                *near = self.source;
                *far = self.backend;
            }
            (Direction::Reply, _) => {
                *near = self.client;
                *far = if self.delivery == Delivery::Socket {
                    self.backend
                } else {
                    self.frontend
                };
            }
        }
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::Ipv4;

    pub fn flow(protocol: Protocol, delivery: Delivery, ends: [(u8, u16); 4]) -> Flow<Ipv4> {
        let [client, frontend, backend, source] = ends.map(|(host, port)| Endpoint {
            address: Ipv4 {
                ipv4: [10, 0, 0, host],
            },
            port,
        });
        Flow {
            id: 1,
            tally: Tally::Exempt,
            service: ServiceId(1),
            client,
            frontend,
            backend,
            source,
            stack_port: client.port,
            protocol,
            delivery,
            masqueraded: false,
            has_affinity: false,
            meter: 0,
            first_device: 2,
            first_seen: 1000,
            last_seen: 1000,
            requests: Half::silent(Marking::NONE),
            replies: Half::silent(Mac::NONE),
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded())]

        /// Few addresses, so that hairpins and shared ends come up.
        #[test]
        fn every_hook_finds_the_flow_and_the_reply_comes_from_the_frontend(
            hosts in [0..3_u8, 3..5_u8, 0..3_u8, 0..3_u8],
            ports in [1000..1002_u16, 80..82_u16, 80..82_u16, 1000..1002_u16],
            caught: bool,
        ) {
            let delivery = if caught { Delivery::Redirected } else { Delivery::Routed };
            let flow = flow(Protocol::Tcp, delivery, [0, 1, 2, 3].map(|end| (hosts[end], ports[end])));
            let keys = [Key::Request, Key::Stack, Key::Reply].map(|which| {
                let mut key = FlowKey::BLANK;
                flow.write_key(which, &mut key).then_some(key)
            });
            let cross = |side, translation, mut tuple: Tuple<Ipv4>| {
                assert!(keys.contains(&Some(FlowKey::new(side, Protocol::Tcp, tuple))));
                flow.translate(flow.direction(side, &tuple).unwrap(), translation, &mut tuple);
                tuple
            };

            let sent = flow.client_tuple();
            let in_stack = if caught { sent } else { cross(Side::Wire, Translation::Ingress, sent) };
            let request = cross(Side::Stack, Translation::Egress, in_stack);
            prop_assert_eq!(request, Tuple { source: flow.source, destination: flow.backend });

            let reply_in_stack = cross(Side::Wire, Translation::Ingress, request.reversed());
            prop_assert_eq!(reply_in_stack, in_stack.reversed());
            prop_assert_eq!(cross(Side::Stack, Translation::Egress, reply_in_stack), sent.reversed());
            prop_assert_eq!(cross(Side::Wire, Translation::Both, request.reversed()), sent.reversed());
        }
    }
}
