//! How far a flow has come, and so how long it may stay idle and whether it may be evicted.
//!
//! Each direction writes only its own [`Half`], and only what changes. Two CPUs therefore lose no
//! update without a lock, and an established flow is written to once a second.

use crate::{Address, Direction, Flow, Mac, Protocol};

/// The parts of a TCP header that move a flow along. SCTP is read into the same terms; UDP has
/// all zero.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Segment {
    pub sequence: u32,
    pub acknowledgment: u32,
    pub flags: u8,
}

impl Segment {
    pub const FIN: u8 = 0x01;
    pub const SYN: u8 = 0x02;
    pub const RST: u8 = 0x04;
    pub const ACK: u8 = 0x10;

    pub fn has(&self, flag: u8) -> bool {
        self.flags & flag != 0
    }

    fn control(&self) -> u8 {
        self.flags & (Self::FIN | Self::SYN | Self::RST | Self::ACK)
    }

    /// Whether this asks for a new connection.
    pub fn is_opening(&self) -> bool {
        self.control() == Self::SYN
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(u8)]
pub enum Closing {
    Open,
    Finished,
    Reset,
}

/// What is known of one direction of a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct Half<T> {
    /// Of the sender's SYN.
    pub initial_sequence: u32,
    /// The device that a packet left by, unchanged by the stack. Zero unless accelerated.
    pub exit_device: u32,
    /// A [`Marking`] for requests. For replies the sender's [`Mac`], where frames are bridged to it.
    pub extra: T,
    /// Whether the sender has shown that it hears the other end.
    pub answered: bool,
    pub closing: Closing,
}

impl<T> Half<T> {
    pub const fn silent(extra: T) -> Self {
        Self {
            initial_sequence: 0,
            exit_device: 0,
            extra,
            answered: false,
            closing: Closing::Open,
        }
    }
}

/// The mark that prerouting gave a flow's probe, with which each of its requests enters the stack.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C, packed(2))]
pub struct Marking {
    pub mark: u32,
    padding: u16,
}

impl Marking {
    pub const NONE: Self = Self {
        mark: 0,
        padding: 0,
    };
}

/// One packet of a flow, seen at one hook.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Sighting {
    pub segment: Segment,
    pub now: u32,
    /// For [`Half::exit_device`], or zero.
    pub exit_device: u32,
    /// Of a reply.
    pub source_mac: Mac,
    pub direction: Direction,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(u8)]
pub enum Phase {
    /// The client has not yet answered a reply, so it may not exist at all.
    Opening,
    Established,
    HalfClosed,
    Closed,
    Reset,
}

impl Phase {
    pub const ALL: [Self; 5] = [
        Self::Opening,
        Self::Established,
        Self::HalfClosed,
        Self::Closed,
        Self::Reset,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Opening => "opening",
            Self::Established => "established",
            Self::HalfClosed => "half_closed",
            Self::Closed => "closed",
            Self::Reset => "reset",
        }
    }
}

/// The seconds that a flow may stay idle, in those phases for which kube-proxy has a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "host", derive(zerocopy::TryFromBytes))]
#[repr(C)]
pub struct IdleLimits {
    pub established: u32,
    pub half_closed: u32,
    pub udp: u32,
    pub udp_stream: u32,
}

/// Conntrack's, as kube-proxy sets them.
impl Default for IdleLimits {
    fn default() -> Self {
        Self {
            established: 24 * 3600,
            half_closed: 3600,
            udp: 30,
            udp_stream: 120,
        }
    }
}

/// A backend can send this much before the client's first ACK, with TCP Fast Open.
const FIRST_FLIGHT: u32 = 1 << 20;

impl<A: Address> Flow<A> {
    pub fn phase(&self) -> Phase {
        match (self.requests.closing, self.replies.closing) {
            (Closing::Reset, _) | (_, Closing::Reset) => Phase::Reset,
            (Closing::Finished, Closing::Finished) => Phase::Closed,
            _ if !self.requests.answered => Phase::Opening,
            (Closing::Open, Closing::Open) => Phase::Established,
            _ => Phase::HalfClosed,
        }
    }

    /// Whether the flow is over, so that another may take its tuples.
    pub fn is_closed(&self) -> bool {
        matches!(self.phase(), Phase::Closed | Phase::Reset)
    }

    /// Whether neither end has begun to close it.
    pub fn is_open(&self) -> bool {
        self.requests.closing == Closing::Open && self.replies.closing == Closing::Open
    }

    /// Whether a full table may give up this flow for a new one.
    pub fn is_evictable(&self) -> bool {
        !self.requests.answered || self.is_closed()
    }

    /// Whether datagrams have kept coming. A flood's and a single query's come within one second.
    pub fn is_udp_stream(&self) -> bool {
        self.protocol == Protocol::Udp && self.last_seen > self.first_seen.saturating_add(1)
    }

    /// In seconds.
    pub fn idle_limit(&self, limits: &IdleLimits) -> u32 {
        match (self.protocol, self.phase()) {
            (Protocol::Udp, Phase::Opening) => limits.udp,
            (Protocol::Udp, _) => limits.udp_stream,
            (_, Phase::Opening | Phase::Closed) => 120,
            (_, Phase::Established) => limits.established,
            (_, Phase::HalfClosed) => limits.half_closed,
            (_, Phase::Reset) => 10,
        }
    }

    pub fn is_expired(&self, now: u32, limits: &IdleLimits) -> bool {
        // Another CPU may have read the clock later, so `last_seen` can be ahead of `now`.
        now.saturating_sub(self.last_seen) > self.idle_limit(limits)
    }

    /// Whether this packet begins another connection on the flow's tuple. A SYN that repeats the
    /// first one's sequence number does not.
    pub fn is_superseded_by(&self, direction: Direction, segment: &Segment) -> bool {
        segment.is_opening()
            && match direction {
                Direction::Request => segment.sequence != self.requests.initial_sequence,
                Direction::Reply => self.is_closed(),
            }
    }

    /// Whether the packet is like most: it neither supersedes the flow nor brings any news.
    #[inline]
    pub fn is_unmoved_by(&self, sighting: &Sighting) -> bool {
        !(sighting.segment).has(Segment::SYN | Segment::FIN | Segment::RST)
            && self.last_seen >= sighting.now
            && self.requests.answered
            && self.requests.closing != Closing::Reset
            && self.replies.closing != Closing::Reset
            && sighting.exit_device == 0
    }

    /// Takes note of a packet, and says whether that changed anything.
    #[inline]
    pub fn observe(&mut self, sighting: &Sighting) -> bool {
        let mut changed = self.last_seen < sighting.now;
        if changed {
            self.last_seen = sighting.now;
        }
        if !self.requests.answered {
            changed |= self.observe_handshake(sighting);
        }
        changed
            | match sighting.direction {
                Direction::Request => self.requests.observe(sighting),
                Direction::Reply => self.replies.observe(sighting),
            }
    }

    fn observe_handshake(&mut self, sighting: &Sighting) -> bool {
        let segment = &sighting.segment;
        let udp = self.protocol == Protocol::Udp;
        if sighting.direction == Direction::Request {
            // The right number shows that the client got the SYN-ACK; a blind flood cannot.
            let acknowledged = segment
                .acknowledgment
                .wrapping_sub(self.replies.initial_sequence);
            let proves = segment.control() & !Segment::FIN == Segment::ACK
                && acknowledged.wrapping_sub(1) < FIRST_FLIGHT;
            let confirms = self.replies.answered && (proves || udp);
            if confirms {
                self.requests.answered = true;
            }
            return confirms;
        }
        let answers = udp || segment.control() == Segment::SYN | Segment::ACK;
        let is_news = answers
            && !(self.replies.answered && self.replies.initial_sequence == segment.sequence);
        if is_news {
            self.replies.initial_sequence = segment.sequence;
            self.replies.extra = sighting.source_mac;
            self.replies.answered = true;
        }
        is_news
    }
}

impl<T> Half<T> {
    fn observe(&mut self, sighting: &Sighting) -> bool {
        let closing = if sighting.segment.has(Segment::RST) {
            Closing::Reset
        } else if sighting.segment.has(Segment::FIN) {
            Closing::Finished
        } else if self.closing == Closing::Reset {
            // Whoever really sent a reset sends nothing more, so that one was stray or forged.
            Closing::Open
        } else {
            self.closing
        };
        let closes = closing != self.closing;
        if closes {
            self.closing = closing;
        }
        let leaves = sighting.exit_device != 0 && self.exit_device == 0;
        if leaves {
            self.exit_device = sighting.exit_device;
        }
        closes | leaves
    }
}

#[cfg(test)]
mod tests;
