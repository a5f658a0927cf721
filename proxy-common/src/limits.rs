//! How much each map holds. All but `SERVICE_PORTS`, `RANGES` and `DEVICES` count per IP family.

pub const SERVICE_PORTS: usize = 1 << 16;
pub const FRONTENDS: usize = 1 << 17;
/// While a list is replaced, both the old and the new one count.
pub const BACKENDS: usize = 1 << 18;
pub const CLUSTER_IPS: usize = 1 << 16;
/// Source ranges, once per Service port, and ServiceCIDRs.
pub const RANGES: usize = 1 << 20;
/// Endpoints of ports with UDP or with affinity.
pub const SERVING: usize = 1 << 16;

/// The least that kube-proxy lets conntrack hold.
pub const FLOWS: usize = 1 << 17;
pub const KEYS_PER_FLOW: usize = 3;
/// The newest flows to open or close, among which a full table looks for one to evict.
pub const EVICTION_CANDIDATES: usize = FLOWS / 2;
pub const BYSTANDERS: usize = 1 << 16;
pub const FRAGMENTED_DATAGRAMS: usize = 1 << 12;
/// Fragments that came before their first.
pub const HELD_FRAGMENTS: usize = 64;
/// Clients of Service ports with ClientIP affinity.
pub const AFFINITIES: usize = 1 << 15;

pub const DEVICES: usize = 1 << 14;
pub const NODE_ADDRESSES: usize = 1 << 14;
