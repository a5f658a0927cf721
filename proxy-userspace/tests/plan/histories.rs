//! Seeded random histories of events, over so few names and addresses that they collide often.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, SocketAddr},
    num::NonZeroU32,
};

use ipnet::IpNet;
use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    sample::{select, subsequence},
    test_runner::{Config, RngSeed},
};
use proxy_common::{ClusterIpOwner, Protocol};
use shunt::{
    model::{
        Cluster, Endpoint, EndpointSlice, Event, External, Node, ObjectName, ProxyMode, Service,
        ServiceCidr, ServicePort, SlicePort, Snapshot,
    },
    plan::{Frontend, IpFamily, ServicePlan, plan_service},
};

use crate::NODE;

const SERVICES: [&str; 3] = ["a", "b", "c"];
const SLICES: [&str; 5] = ["s1", "s2", "s3", "s4", "s5"];
const ZONES: [&str; 2] = ["east", "west"];
const PORTS: [(&str, Protocol); 3] = [
    ("x", Protocol::Udp),
    ("x", Protocol::Tcp),
    ("", Protocol::Udp),
];

fn addresses() -> Vec<IpAddr> {
    ["10.0.0.1", "10.0.0.2", "fd00::1"]
        .map(|text| text.parse().unwrap())
        .into()
}

fn name(names: &'static [&'static str]) -> impl Strategy<Value = ObjectName> {
    select(names).prop_map(|name| ObjectName::new("default", name))
}

fn ranges() -> impl Strategy<Value = Vec<IpNet>> {
    subsequence(
        addresses().into_iter().map(IpNet::from).collect::<Vec<_>>(),
        0..=2,
    )
}

fn hints(places: &'static [&'static str]) -> impl Strategy<Value = Box<[Box<str>]>> {
    option::weighted(0.8, select(places))
        .prop_map(|place| place.into_iter().map(Into::into).collect())
}

fn new_cluster() -> Cluster {
    Cluster::new(NODE, ProxyMode::Nftables)
}

prop_compose! {
    fn external()(
        ips in subsequence(addresses(), 0..=1),
        load_balancer_ips in subsequence(addresses(), 0..=2),
        source_ranges in option::of(ranges()),
        local in any::<bool>(),
    ) -> External {
        External { ips, load_balancer_ips, source_ranges, local, health_check_port: local.then_some(30_001) }
    }
}

prop_compose! {
    fn node()(
        addresses in subsequence(addresses().split_off(1), 0..=2),
        pod_cidrs in ranges(),
        zone in option::of(select(&ZONES)),
    ) -> Node {
        Node { addresses, pod_cidrs, zone: zone.map(Into::into) }
    }
}

prop_compose! {
    fn service_cidr()(name in name(&SERVICES), ranges in ranges()) -> ServiceCidr {
        ServiceCidr { name, ranges }
    }
}

prop_compose! {
    fn service()(
        name in name(&SERVICES),
        cluster_ips in subsequence(addresses().split_off(1), 1..=2),
        ports in subsequence(&PORTS, 1..=3),
        node_port in option::of(Just(30_000)),
        (internal_local, affinity, external) in (any::<bool>(), 0..2_u32, external()),
    ) -> Service {
        let port = |(name, protocol): (&str, _)| {
            ServicePort { name: name.into(), protocol, port: 80, node_port }
        };
        Service {
            name,
            uid: None,
            created: 1,
            owner: ClusterIpOwner::Shunt,
            cluster_ips,
            ports: ports.into_iter().map(port).collect(),
            internal_local,
            affinity_seconds: NonZeroU32::new(affinity),
            external,
        }
    }
}

prop_compose! {
    fn endpoint()(
        address in select(addresses()),
        node_name in option::of(select(&[NODE, "node-b"])),
        (ready, serving, terminating) in any::<(bool, bool, bool)>(),
        (for_zones, for_nodes) in (hints(&ZONES), hints(&[NODE, "node-b", "node-c"])),
    ) -> Endpoint {
        let node_name = node_name.map(Into::into);
        Endpoint { address, node_name, ready, serving, terminating, for_zones, for_nodes }
    }
}

prop_compose! {
    fn slice()(
        name in name(&SLICES),
        service in name(&SERVICES),
        ports in subsequence(&PORTS, 0..=3),
        port in 8080..8082_u16,
        endpoints in vec(endpoint(), 0..5),
    ) -> EndpointSlice {
        let port = |(name, protocol): (&str, _)| SlicePort { name: name.into(), protocol, port };
        EndpointSlice { name, service, ports: ports.into_iter().map(port).collect(), endpoints }
    }
}

prop_compose! {
    fn snapshot()(
        services in btree_map(name(&SERVICES), service(), 0..=3),
        slices in btree_map(name(&SLICES), slice(), 0..=4),
        service_cidr in option::of(service_cidr()),
        node in option::of(node()),
    ) -> Snapshot {
        Snapshot {
            services: services.into_iter().map(|(name, rest)| Service { name, ..rest }).collect(),
            slices: slices.into_iter().map(|(name, rest)| EndpointSlice { name, ..rest }).collect(),
            service_cidrs: service_cidr.into_iter().collect(),
            node,
        }
    }
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        4 => service().prop_map(Event::ServiceUpserted),
        8 => slice().prop_map(Event::SliceUpserted),
        2 => name(&SERVICES).prop_map(Event::ServiceDeleted),
        2 => name(&SLICES).prop_map(Event::SliceDeleted),
        1 => snapshot().prop_map(|all| Event::ServicesListed(all.services)),
        1 => snapshot().prop_map(|all| Event::SlicesListed(all.slices)),
        1 => service_cidr().prop_map(Event::ServiceCidrUpserted),
        1 => name(&SERVICES).prop_map(Event::ServiceCidrDeleted),
        1 => vec(service_cidr(), 0..2).prop_map(Event::ServiceCidrsListed),
        4 => option::of(node()).prop_map(Event::Node),
        1 => snapshot().prop_map(Event::Snapshot),
    ]
}

/// What an event means, with no index and no tracking of changes.
fn record(truth: &mut Snapshot, event: Event) {
    match event {
        Event::ServiceUpserted(new) => {
            truth.services.retain(|old| old.name != new.name);
            truth.services.push(new);
        }
        Event::SliceUpserted(new) => {
            truth.slices.retain(|old| old.name != new.name);
            truth.slices.push(new);
        }
        Event::ServiceCidrUpserted(new) => {
            truth.service_cidrs.retain(|old| old.name != new.name);
            truth.service_cidrs.push(new);
        }
        Event::ServiceCidrDeleted(name) => truth.service_cidrs.retain(|old| old.name != name),
        Event::ServiceCidrsListed(all) => truth.service_cidrs = all,
        Event::ServiceDeleted(name) => truth.services.retain(|old| old.name != name),
        Event::SliceDeleted(name) => truth.slices.retain(|old| old.name != name),
        Event::ServicesListed(services) => truth.services = services,
        Event::SlicesListed(slices) => truth.slices = slices,
        Event::Node(node) => truth.node = node,
        Event::Snapshot(snapshot) => *truth = snapshot,
    }
}

type Plans = BTreeMap<ObjectName, ServicePlan>;

/// Plans only what the cluster says has changed, as the agent does.
fn replan(cluster: &mut Cluster, plans: &mut Plans) {
    for name in cluster.take_changed() {
        plans.insert(name.clone(), plan_service(cluster, &name));
    }
    plans.retain(|_, plan| *plan != ServicePlan::default());
}

fn fresh_plans(events: impl IntoIterator<Item = Event>) -> Plans {
    let (mut cluster, mut plans) = (new_cluster(), Plans::new());
    events.into_iter().for_each(|event| cluster.apply(event));
    replan(&mut cluster, &mut plans);
    plans
}

fn upserts(snapshot: Snapshot) -> Vec<Event> {
    let services = snapshot.services.into_iter().map(Event::ServiceUpserted);
    services
        .chain(snapshot.slices.into_iter().map(Event::SliceUpserted))
        .chain([Event::Node(snapshot.node)])
        .collect()
}

proptest! {
    #![proptest_config(Config {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn planning_only_the_changes_equals_planning_afresh(
        history in vec(vec(event(), 1..4), 1..20),
    ) {
        let (mut cluster, mut plans) = (new_cluster(), Plans::new());
        let mut truth = Snapshot::default();
        cluster.apply(Event::ServiceCidrsListed(Vec::new()));
        for batch in history {
            for event in batch {
                record(&mut truth, event.clone());
                cluster.apply(event);
            }
            replan(&mut cluster, &mut plans);
            prop_assert_eq!(&plans, &fresh_plans([Event::Snapshot(truth.clone())]));
            prop_assert_eq!(cluster.node(), &truth.node.clone().unwrap_or_default());
            let ranges = truth.service_cidrs.iter().flat_map(|each| each.ranges.clone());
            prop_assert_eq!(cluster.guarded_ranges(), Some(ranges.collect()));
        }
    }

    #[test]
    fn the_order_of_events_does_not_matter(
        (snapshot, shuffled) in snapshot()
            .prop_flat_map(|all| (Just(all.clone()), Just(upserts(all)).prop_shuffle())),
    ) {
        prop_assert_eq!(fresh_plans(shuffled), fresh_plans([Event::Snapshot(snapshot)]));
    }

    #[test]
    fn the_order_of_endpoints_does_not_matter(snapshot in snapshot()) {
        let mut reversed = snapshot.clone();
        reversed.slices.iter_mut().for_each(|slice| slice.endpoints.reverse());
        prop_assert_eq!(fresh_plans(upserts(reversed)), fresh_plans(upserts(snapshot)));
    }

    #[test]
    fn hearing_the_same_again_marks_nothing(snapshot in snapshot()) {
        let mut cluster = new_cluster();
        cluster.apply(Event::Snapshot(snapshot.clone()));
        cluster.take_changed();

        cluster.apply(Event::ServicesListed(snapshot.services.clone()));
        cluster.apply(Event::SlicesListed(snapshot.slices.clone()));
        for event in upserts(snapshot) {
            cluster.apply(event);
        }
        prop_assert_eq!(cluster.take_changed(), []);
    }

    #[test]
    fn a_slice_marks_only_the_services_that_it_leaves_and_joins(
        snapshot in snapshot(),
        new in slice(),
    ) {
        let old = snapshot.slices.iter().find(|old| old.name == new.name);
        let touched = [old.map(|old| old.service.clone()), Some(new.service.clone())];
        let mut cluster = new_cluster();
        cluster.apply(Event::Snapshot(snapshot));
        cluster.take_changed();

        cluster.apply(Event::SliceUpserted(new));
        prop_assert!(cluster.take_changed().into_iter().all(|name| touched.contains(&Some(name))));
    }

    #[test]
    fn a_node_marks_only_the_services_with_source_ranges_or_zone_hints(snapshot in snapshot(), new in node()) {
        let mut cluster = new_cluster();
        cluster.apply(Event::Snapshot(snapshot));
        cluster.take_changed();
        let old = cluster.node().clone();

        cluster.apply(Event::Node(Some(new.clone())));
        for name in cluster.take_changed() {
            let has_ranges = cluster.service(&name).unwrap().external.source_ranges.is_some();
            let mut endpoints = cluster.slices_of(&name).flat_map(|slice| &slice.endpoints);
            let has_hints = endpoints.any(|endpoint| !endpoint.for_zones.is_empty());
            prop_assert!((has_ranges && old.addresses != new.addresses) || (has_hints && old.zone != new.zone));
        }
    }

    #[test]
    fn only_a_list_of_each_kind_completes_the_cluster(history in vec(event(), 0..20)) {
        let mut cluster = new_cluster();
        let (mut services, mut slices, mut node) = (false, false, false);
        for event in history {
            services |= matches!(event, Event::ServicesListed(_) | Event::Snapshot(_));
            slices |= matches!(event, Event::SlicesListed(_) | Event::Snapshot(_));
            node |= matches!(event, Event::Node(_) | Event::Snapshot(_));
            cluster.apply(event);
            prop_assert_eq!(cluster.unlisted().count() == 0, services && slices && node);
        }
    }

    #[test]
    fn plans_keep_what_their_types_promise(snapshot in snapshot()) {
        for plan in fresh_plans(upserts(snapshot)).values() {
            prop_assert!(plan.ports.is_sorted_by(|left, right| left.key < right.key));
            for port in &plan.ports {
                let is_in_family = |to: SocketAddr| IpFamily::of(to.ip()) == port.key.family;
                let is_listed = port.key.protocol == Protocol::Udp || port.policy.affinity_seconds.is_some();
                for set in [&port.backends, &port.local_backends] {
                    prop_assert!(set.is_sorted_by(|left, right| left.address < right.address));
                    prop_assert!(set.iter().all(|to| is_in_family(to.address)));
                    prop_assert!(set.iter().all(|to| port.serving.contains_key(&to.address) == is_listed));
                }
                // The kernel rejects on an empty cluster set, whatever the policy.
                prop_assert!(port.local_backends.is_empty() || !port.backends.is_empty());

                let mut dialled = BTreeSet::new();
                for &frontend in &port.frontends {
                    if let Frontend::ClusterIp(to) | Frontend::ExternalIp(to) | Frontend::LoadBalancer(to) = frontend {
                        prop_assert!(is_in_family(to) && dialled.insert(to));
                    }
                }
            }
        }
    }
}
