use proptest::prelude::*;

use super::*;
use crate::{
    Delivery,
    Direction::{Reply, Request},
    Ipv4,
};

const SYN: u8 = Segment::SYN;
const ACK: u8 = Segment::ACK;
const FIN: u8 = Segment::FIN;
const RST: u8 = Segment::RST;
/// So that acknowledging it wraps around.
const BACKEND_SEQUENCE: u32 = u32::MAX;
const NOW: u32 = 1000;

fn opened(protocol: Protocol) -> Flow<Ipv4> {
    crate::flow::tests::flow(
        protocol,
        Delivery::Routed,
        [(1, 1000), (2, 80), (3, 8080), (1, 1000)],
    )
}

fn packet(direction: Direction, flags: u8) -> Sighting {
    Sighting {
        segment: Segment {
            sequence: BACKEND_SEQUENCE,
            acknowledgment: 0,
            flags,
        },
        now: NOW,
        exit_device: 0,
        source_mac: Mac::NONE,
        direction,
    }
}

fn after(mut flow: Flow<Ipv4>, packets: &[(Direction, u8)]) -> Flow<Ipv4> {
    for &(direction, flags) in packets {
        flow.observe(&packet(direction, flags));
    }
    flow
}

fn established() -> Flow<Ipv4> {
    after(
        opened(Protocol::Tcp),
        &[(Request, SYN), (Reply, SYN | ACK), (Request, ACK)],
    )
}

#[test]
fn a_connection_has_conntracks_timeouts_and_is_protected_while_it_carries_data() {
    let mut flow = opened(Protocol::Tcp);
    for (direction, flags, phase, limit, evictable) in [
        (Request, SYN, Phase::Opening, 120, true),
        (Reply, SYN | ACK, Phase::Opening, 120, true),
        (Request, ACK, Phase::Established, 86_400, false),
        (Request, FIN | ACK, Phase::HalfClosed, 3600, false),
        (Request, ACK, Phase::HalfClosed, 3600, false),
        (Reply, FIN | ACK, Phase::Closed, 120, true),
        (Reply, RST, Phase::Reset, 10, true),
    ] {
        flow.observe(&packet(direction, flags));
        assert_eq!(
            (
                flow.phase(),
                flow.idle_limit(&IdleLimits::default()),
                flow.is_evictable()
            ),
            (phase, limit, evictable)
        );
        assert!(
            !flow.is_expired(NOW - 1, &IdleLimits::default())
                && !flow.is_expired(NOW + limit, &IdleLimits::default())
        );
        assert!(flow.is_expired(NOW + limit + 1, &IdleLimits::default()));
    }
}

#[test]
fn a_blind_ack_establishes_nothing() {
    let mut flow = after(opened(Protocol::Tcp), &[(Request, ACK), (Reply, SYN | ACK)]);
    let mut guess = packet(Request, ACK);
    guess.segment.acknowledgment = 0x1234_5678;
    flow.observe(&guess);
    assert_eq!(flow.phase(), Phase::Opening);
}

#[test]
fn only_the_sender_of_a_reset_can_take_it_back() {
    assert_eq!(
        after(established(), &[(Request, RST), (Reply, ACK)]).phase(),
        Phase::Reset
    );
    assert_eq!(
        after(established(), &[(Request, RST), (Request, ACK)]).phase(),
        Phase::Established
    );
}

#[test]
fn udp_is_protected_once_the_client_sends_again_after_a_reply() {
    let replied = after(
        opened(Protocol::Udp),
        &[(Request, 0), (Request, 0), (Reply, 0)],
    );
    assert_eq!(
        (
            replied.is_evictable(),
            replied.idle_limit(&IdleLimits::default())
        ),
        (true, 30)
    );
    let stream = after(replied, &[(Request, 0)]);
    assert_eq!(
        (
            stream.is_evictable(),
            stream.idle_limit(&IdleLimits::default())
        ),
        (false, 120)
    );
}

#[test]
fn only_a_syn_with_another_sequence_number_begins_a_new_connection() {
    let flow = established();
    let segment = |sequence, flags| Segment {
        sequence,
        acknowledgment: 0,
        flags,
    };
    assert!(!flow.is_superseded_by(Request, &segment(0, SYN)));
    assert!(!flow.is_superseded_by(Request, &segment(7, ACK)));
    assert!(!flow.is_superseded_by(Reply, &segment(7, SYN)));
    assert!(flow.is_superseded_by(Request, &segment(7, SYN)));
}

proptest! {
    #![proptest_config(crate::testing::seeded())]

    /// Every hook on a packet's way observes it, and the hot path skips the table when told to.
    #[test]
    fn observing_reports_exactly_its_changes_and_a_second_hook_adds_none(
        udp: bool,
        is_established: bool,
        packets in prop::collection::vec((any::<bool>(), 0..32_u8, 0..3_u32, 0..3_u32), 0..12),
    ) {
        let mut flow = match (udp, is_established) {
            (true, _) => opened(Protocol::Udp),
            (false, false) => opened(Protocol::Tcp),
            (false, true) => established(),
        };
        for (request, flags, later, exit_device) in packets {
            let direction = if request { Request } else { Reply };
            let sighting = Sighting { now: NOW + later, exit_device, ..packet(direction, if udp { 0 } else { flags }) };
            let before = flow;
            prop_assert_eq!(flow.observe(&sighting), flow != before);
            prop_assert!(!flow.observe(&sighting));
            if before.is_unmoved_by(&sighting) {
                prop_assert_eq!(flow, before);
                prop_assert!(!flow.is_superseded_by(direction, &sighting.segment));
            }
            if request {
                prop_assert_eq!(flow.replies, before.replies);
            } else {
                prop_assert_eq!(flow.requests, before.requests);
            }
        }
    }
}
