//! What the kernel programs and the agent must agree on: the layout of every map, and the packet
//! logic that is worth testing on the host.
//!
//! Field names are part of the product, since `bpftool map dump` prints them. Ports and IPv6
//! addresses are kept in host byte order so that it prints them readably. Whatever the agent
//! writes, and every key, spells out its padding: the kernel hashes and compares all bytes.

#![cfg_attr(not(test), no_std)]

mod address;
mod affinity;
pub mod algorithm;
pub mod blocks;
mod bystander;
mod checksum;
mod counters;
pub mod detour;
pub mod errand;
mod flow;
pub mod handover;
mod lease;
mod lifecycle;
pub mod limits;
mod node;
mod policy;
mod ports;
pub mod probe;
mod protocol;
pub mod sctp;
mod service;
pub mod slot;
pub mod socket;
mod trace;
pub mod traffic;
mod tuple;

pub use address::{Address, Ipv4, Ipv6};
pub use affinity::{Affinity, AffinityKey};
pub use algorithm::{Algorithm, Connections, ScheduleKey, SchedulePage, Tally, Turns};
pub use bystander::{Bystander, Role};
pub use checksum::Sum;
pub use counters::{Counters, FlowEvent, Path, Refusal};
pub use flow::{Candidate, Delivery, Direction, Flow, Key, Origin, Translation};
pub use lease::{HookWatch, Lease};
pub use lifecycle::{Closing, Half, IdleLimits, Marking, Phase, Segment, Sighting};
pub use node::{
    AgentRecord, BridgeNetfilter, Device, Facing, Families, Hooks, KernelLayout, Mac, NodeAddress,
    PodTest, Settings,
};
pub use policy::{Client, Treatment};
pub use ports::PortPool;
pub use probe::Probing;
pub use protocol::Protocol;
pub use service::{
    Backend, BackendKey, ClusterIpOwner, Condition, EndpointKey, EndpointState, Frontend,
    FrontendKey, FrontendKind, Label, RangeKey, RangeSet, Service, ServiceId, ServiceName,
};
pub use trace::{Happening, Trace, Tracer};
pub use tuple::{Endpoint, FlowKey, Side, Tuple};

#[cfg(test)]
mod testing {
    use proptest::test_runner::{Config, RngSeed};

    /// The same cases on every run, so that a failure is never a matter of luck.
    pub fn seeded() -> Config {
        Config {
            cases: 2000,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..Config::default()
        }
    }
}
