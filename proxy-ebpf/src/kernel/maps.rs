//! The maps that steer packets. The names are those that bpftool shows; `docs/maps.md` describes them.

#![expect(non_upper_case_globals, reason = "a map is named after its static")]

use core::{arch::asm, ptr::null};

use aya_ebpf::{
    bindings::{BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_LPM_TRIE},
    btf_maps::{Array, HashMap, LruHashMap, PerCpuArray, Queue},
    helpers::bpf_map_lookup_elem,
    macros::btf_map,
};
use proxy_common::{
    Address, Affinity, AffinityKey, AgentRecord, Backend, BackendKey, Bystander, Candidate,
    ClusterIpOwner, Connections, Device, Endpoint, EndpointKey, EndpointState, Flow, FlowKey,
    Frontend, FrontendKey, HookWatch, Ipv4, Ipv6, Lease, Mac, NodeAddress, RangeKey, RangeSet,
    ScheduleKey, SchedulePage, Service, ServiceId, ServiceName, Settings, Tracer, Turns,
    blocks::{Decision, Facts},
    limits, probe,
};

pub use super::table::{Insert, Table, current, successor};
use super::{atomic, table::Slots};
use crate::{
    packet::{DatagramKey, DatagramPorts, Held},
    scratch::Scratch,
};

/// A hash map that takes memory for an entry only when it is made.
type Sparse<K, V, const N: usize> = HashMap<K, V, N, { BPF_F_NO_PREALLOC as usize }>;

/// A Service map.
type Growing<K, V> = Slots<Sparse<K, V, { limits::FIRST_SERVICE_ENTRIES }>>;
type Datagrams<A> = LruHashMap<DatagramKey<A>, DatagramPorts, { limits::FRAGMENTED_DATAGRAMS }>;

/// aya's own trie wraps its key in a packed struct; this one has the key that the agent writes.
#[repr(C)]
struct RangeTrie {
    r#type: *const [i32; BPF_MAP_TYPE_LPM_TRIE as usize],
    key: *const RangeKey,
    value: *const u8,
    max_entries: *const [i32; limits::RANGES],
    map_flags: *const [i32; BPF_F_NO_PREALLOC as usize],
}

// SAFETY: the pointers only carry types into the BTF, and are never followed.
unsafe impl Sync for RangeTrie {}

impl RangeTrie {
    const fn new() -> Self {
        Self {
            r#type: null(),
            key: null(),
            value: null(),
            max_entries: null(),
            map_flags: null(),
        }
    }
}

#[btf_map]
pub static to_services: Growing<ServiceId, Service> = Slots::new();
#[btf_map]
pub static to_service_names: Growing<ServiceId, ServiceName> = Slots::new();
#[btf_map]
pub static to_schedules: Growing<ScheduleKey, SchedulePage> = Slots::new();
#[btf_map]
pub static to_turns: Slots<Sparse<ServiceId, Turns, { limits::PLACEHOLDER }>> = Slots::new();
#[btf_map]
pub static devices: Sparse<u32, Device, { limits::DEVICES }> = HashMap::new();
#[btf_map]
pub static macs: Sparse<Mac, u8, { limits::DEVICES }> = HashMap::new();
#[btf_map]
static probes: Array<probe::Record, { probe::RECORDS }> = Array::new();
#[btf_map]
static probe_count: Array<u64, 1> = Array::new();
#[btf_map]
static ranges: RangeTrie = RangeTrie::new();
#[btf_map]
static held_count: Array<u64, 4> = Array::new();
#[btf_map]
static last_service: Array<ServiceId, 1> = Array::new();
#[btf_map]
static lease: Array<Lease, 1> = Array::new();
#[btf_map]
static agent: Array<AgentRecord, 1> = Array::new();

/// Declares each map once per family, and a trait through which generic code finds its own.
macro_rules! family_maps {
    ($($name:ident, $v4:ident, $v6:ident: $map:ty;)*) => {
        pub trait FamilyMaps<A: 'static = Self>: Address {
            $(fn $name() -> &'static $map;)*
        }
        family_maps!(@family ipv4, Ipv4, $($name, $v4: $map;)*);
        family_maps!(@family ipv6, Ipv6, $($name, $v6: $map;)*);
    };
    (@family $module:ident, $family:ty, $($name:ident, $static:ident: $map:ty;)*) => {
        mod $module {
            use super::*;
            type A = $family;
            $(#[btf_map] static $static: $map = <$map>::new();)*
            impl FamilyMaps for A {
                $(#[inline(always)] fn $name() -> &'static $map { &$static })*
            }
        }
    };
}

family_maps! {
    frontends, to_frontends_v4, to_frontends_v6: Growing<FrontendKey<A>, Frontend>;
    backends, to_backends_v4, to_backends_v6: Growing<BackendKey, Backend<A>>;
    endpoints, to_endpoints_v4, to_endpoints_v6: Growing<EndpointKey<A>, EndpointState>;
    cluster_ips, to_cluster_ips_v4, to_cluster_ips_v6: Growing<A, ClusterIpOwner>;
    addresses, addresses_v4, addresses_v6: Sparse<A, NodeAddress, { limits::NODE_ADDRESSES }>;
    settings, settings_v4, settings_v6: Array<Settings<A>, 1>;
    flows, to_flows_v4, to_flows_v6: Slots<Sparse<FlowKey<A>, Flow<A>, { limits::PLACEHOLDER }>>;
    evictable, to_evictable_v4, to_evictable_v6: Slots<Queue<Candidate<A>, { limits::PLACEHOLDER }>>;
    bystanders, bystanders_v4, bystanders_v6: LruHashMap<FlowKey<A>, Bystander, { limits::BYSTANDERS }>;
    fragments, fragments_v4, fragments_v6: Datagrams<A>;
    new_fragments, new_fragments_v4, new_fragments_v6: Datagrams<A>;
    fragmenting, fragmenting_v4, fragmenting_v6: LruHashMap<DatagramKey<A>, u8, { limits::FRAGMENTING_PAIRS }>;
    affinity, to_affinity_v4, to_affinity_v6: Slots<Sparse<AffinityKey<A>, Affinity<A>, { limits::PLACEHOLDER }>>;
    new_affinity, to_new_affinity_v4, to_new_affinity_v6: Slots<LruHashMap<AffinityKey<A>, Affinity<A>, { limits::PLACEHOLDER }>>;
    connections, to_connections_v4, to_connections_v6: Slots<Sparse<EndpointKey<A>, Connections, { limits::PLACEHOLDER }>>;
    blocks, to_blocks_v4, to_blocks_v6: Slots<Sparse<u32, Decision, { limits::PLACEHOLDER }>>;
    shared_ports, shared_ports_v4, shared_ports_v6: LruHashMap<FlowKey<A>, Endpoint<A>, { limits::SHARED_PORTS }>;
    connected, connected_v4, connected_v6: Sparse<u64, EndpointKey<A>, { limits::CONNECTED_SOCKETS }>;
    hook_watch, hook_watch_v4, hook_watch_v6: Array<HookWatch, 1>;
    tracer, tracer_v4, tracer_v6: Array<Tracer<A>, 1>;
    held, held_v4, held_v6: Array<Held<A>, { 2 * limits::HELD_FRAGMENTS }>;
    scratch, scratch_v4, scratch_v6: PerCpuArray<Scratch<A>, 1>;
}

/// Copies a flow out of the table. Fails if its memory was reused for another flow meanwhile.
#[inline(always)]
pub fn copy_flow<A: FamilyMaps>(key: &FlowKey<A>, copy: &mut Flow<A>) -> bool {
    let Some(entry) = current(A::flows()).and_then(|flows| flows.get_ptr(key)) else {
        return false;
    };
    // SAFETY: the entry stays readable until the program ends, and `copy` is in another map.
    unsafe {
        core::ptr::copy_nonoverlapping(entry, copy, 1);
        fence();
        (&raw const (*entry).id).read_volatile() == copy.id
    }
}

/// This CPU's working memory. Take it once per run.
#[inline(always)]
pub fn scratch<'a, A: FamilyMaps>() -> Option<&'a mut Scratch<A>> {
    // SAFETY: tc and XDP run with soft interrupts off, so no other run uses it meanwhile.
    A::scratch()
        .get_ptr_mut(0)
        .map(|scratch| unsafe { &mut *scratch })
}

/// The device that routes name for `device`: its bridge, or else itself.
#[inline(always)]
pub fn routed_as(device: u32) -> u32 {
    devices
        .entry(&device)
        .map_or(device, |known| known.routed_as)
}

#[inline(always)]
pub fn settings<'a, A: FamilyMaps>() -> Option<&'a Settings<A>> {
    A::settings().get(0)
}

#[inline(always)]
pub fn current_lease<'a>() -> Option<&'a Lease> {
    lease.get(0)
}

#[inline(always)]
pub fn hook_watch<'a, A: FamilyMaps>() -> Option<&'a mut HookWatch> {
    // SAFETY: an array's values are never freed. CPUs that race write the same.
    Some(unsafe { &mut *A::hook_watch().get_ptr_mut(0)? })
}

/// The place of a ticket's record. Other CPUs use the same places; its `ticket` tells whether they did.
#[inline(always)]
pub fn probe_record<'a>(ticket: u32) -> Option<&'a mut probe::Record> {
    #[expect(clippy::cast_possible_truncation, reason = "there are few")]
    let record = probes.get_ptr_mut(ticket % probe::RECORDS as u32)?;
    // SAFETY: an array's values are never freed.
    Some(unsafe { &mut *record })
}

/// A number that no other CPU gets.
#[inline(always)]
pub fn next_probe() -> Option<u64> {
    // SAFETY: an array's values are never freed.
    Some(atomic::fetch_add(
        unsafe { &mut *probe_count.get_ptr_mut(0)? },
        1,
    ))
}

/// Counted as a [`Decision`] does. `None` past the last.
#[inline(always)]
pub fn bit_of(facts: &Facts, bit: u32) -> Option<bool> {
    let index = opaque(bit as usize / 8);
    // SAFETY: the index is within the struct, which has no hidden padding.
    let byte = (index < size_of::<Facts>())
        .then(|| unsafe { *core::ptr::from_ref(facts).cast::<u8>().add(index) })?;
    Some(byte << (bit % 8) & 0x80 != 0)
}

#[inline(never)]
pub fn is_in_ranges<A: Address>(set: RangeSet, service: ServiceId, address: &A) -> bool {
    let key = RangeKey::new(
        set,
        service,
        address.to_ip(),
        if A::IS_IPV6 { 128 } else { 32 },
    );
    // SAFETY: the key has the map's key type, and the result is not followed.
    !unsafe {
        bpf_map_lookup_elem(
            (&raw const ranges).cast_mut().cast(),
            (&raw const key).cast(),
        )
    }
    .is_null()
}

/// A slot for a fragment. Other CPUs use the same slots; its `ticket` tells whether they did.
#[inline(always)]
pub fn held_slot<'a, A: FamilyMaps>(slot: u32) -> Option<&'a mut Held<A>> {
    // SAFETY: an array's values are never freed.
    A::held()
        .get_ptr_mut(slot)
        .map(|held| unsafe { &mut *held })
}

/// A number that no other CPU gets for this one of a family's two rings, and never zero.
#[inline(always)]
pub fn next_ticket<A: Address>(ring: u32) -> Option<u64> {
    let count = held_count.get_ptr_mut(2 * u32::from(A::IS_IPV6) + ring)?;
    // SAFETY: an array's values are never freed.
    Some(atomic::fetch_add(unsafe { &mut *count }, 1) + 1)
}

/// Keeps the compiler from moving or merging memory accesses across this point.
#[inline(always)]
pub fn fence() {
    // SAFETY: it does nothing. Without any instruction, its line info would be invalid.
    unsafe { asm!("goto +0", options(nostack)) };
}

/// Has the compiler read the scratch anew from here on. What it keeps in registers or on the stack,
/// the verifier tells apart, and older ones would check all that follows once for each value.
#[inline(always)]
pub fn forget<T>(scratch: &mut T) {
    // SAFETY: as in `fence`.
    unsafe { asm!("goto +0 /* {0} */", in(reg) scratch, options(nostack)) };
}

/// Whether `device` is `shunt0`.
#[inline(always)]
pub fn is_own_device<A: FamilyMaps>(device: u32) -> bool {
    device != 0 && settings::<A>().is_some_and(|settings| settings.own_device == device)
}

/// The same number, of which the compiler knows nothing. It then keeps a check that the verifier needs.
#[inline(always)]
pub fn opaque(mut number: usize) -> usize {
    // SAFETY: as in `fence`.
    unsafe { asm!("goto +0 /* {0} */", inout(reg) number, options(nostack, nomem)) };
    number
}
