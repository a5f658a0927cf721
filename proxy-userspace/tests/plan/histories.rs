//! Seeded random histories of events, over so few names and addresses that they collide often.

use std::{collections::BTreeMap, net::IpAddr};

use proptest::{
    collection::{btree_map, vec},
    option,
    prelude::*,
    sample::{select, subsequence},
    test_runner::{Config, RngSeed},
};
use proxy_common::Protocol;
use shunt::{
    model::{
        Cluster, Endpoint, EndpointSlice, Event, Node, ObjectName, Service, ServicePort, SlicePort,
        Snapshot,
    },
    plan::{Frontend, IpFamily, ServicePlan, plan_service},
};

use crate::NODE;

const SERVICES: [&str; 3] = ["a", "b", "c"];
const SLICES: [&str; 5] = ["s1", "s2", "s3", "s4", "s5"];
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

prop_compose! {
    fn service()(
        name in name(&SERVICES),
        cluster_ips in subsequence(addresses().split_off(1), 1..=2),
        ports in subsequence(&PORTS, 1..=3),
        node_port in option::of(Just(30_000)),
    ) -> Service {
        let port = |(name, protocol): (&str, _)| {
            ServicePort { name: name.into(), protocol, port: 80, node_port }
        };
        Service { name, created: 1, cluster_ips, ports: ports.into_iter().map(port).collect() }
    }
}

prop_compose! {
    fn endpoint()(
        address in select(addresses()),
        node_name in option::of(select(&[NODE, "node-b"])),
        (ready, serving, terminating) in any::<(bool, bool, bool)>(),
    ) -> Endpoint {
        Endpoint { address, node_name: node_name.map(Into::into), ready, serving, terminating }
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
        addresses in option::of(subsequence(addresses().split_off(1), 0..=2)),
    ) -> Snapshot {
        Snapshot {
            services: services.into_iter().map(|(name, rest)| Service { name, ..rest }).collect(),
            slices: slices.into_iter().map(|(name, rest)| EndpointSlice { name, ..rest }).collect(),
            node: addresses.map(|addresses| Node { addresses }),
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
        1 => snapshot().prop_map(|all| Event::Node(all.node)),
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
    let (mut cluster, mut plans) = (Cluster::new(NODE), Plans::new());
    events.into_iter().for_each(|event| cluster.apply(event));
    replan(&mut cluster, &mut plans);
    plans
}

fn upserts(snapshot: Snapshot) -> Vec<Event> {
    let services = snapshot.services.into_iter().map(Event::ServiceUpserted);
    services
        .chain(snapshot.slices.into_iter().map(Event::SliceUpserted))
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
        let (mut cluster, mut plans) = (Cluster::new(NODE), Plans::new());
        let mut truth = Snapshot::default();
        for batch in history {
            for event in batch {
                record(&mut truth, event.clone());
                cluster.apply(event);
            }
            replan(&mut cluster, &mut plans);
            prop_assert_eq!(&plans, &fresh_plans([Event::Snapshot(truth.clone())]));
            prop_assert_eq!(cluster.node_addresses(), truth.node.clone().unwrap_or_default().addresses);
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
        let mut cluster = Cluster::new(NODE);
        cluster.apply(Event::Snapshot(snapshot.clone()));
        cluster.take_changed();

        cluster.apply(Event::ServicesListed(snapshot.services.clone()));
        cluster.apply(Event::SlicesListed(snapshot.slices.clone()));
        cluster.apply(Event::Node(snapshot.node.clone()));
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
        let mut cluster = Cluster::new(NODE);
        cluster.apply(Event::Snapshot(snapshot));
        cluster.take_changed();

        cluster.apply(Event::SliceUpserted(new));
        prop_assert!(cluster.take_changed().into_iter().all(|name| touched.contains(&Some(name))));
    }

    #[test]
    fn only_a_list_of_each_kind_completes_the_cluster(history in vec(event(), 0..20)) {
        let mut cluster = Cluster::new(NODE);
        let (mut services, mut slices) = (false, false);
        for event in history {
            services |= matches!(event, Event::ServicesListed(_) | Event::Snapshot(_));
            slices |= matches!(event, Event::SlicesListed(_) | Event::Snapshot(_));
            cluster.apply(event);
            prop_assert_eq!(cluster.is_complete(), services && slices);
        }
    }

    #[test]
    fn plans_keep_what_their_types_promise(snapshot in snapshot()) {
        for plan in fresh_plans(upserts(snapshot)).values() {
            prop_assert!(plan.ports.is_sorted_by(|left, right| left.key < right.key));
            for port in &plan.ports {
                let backends: Vec<_> = port.backends.iter().map(|backend| backend.address).collect();
                for list in [&backends, &port.serving] {
                    prop_assert!(list.is_sorted_by(|left, right| left < right));
                    prop_assert!(list.iter().all(|to| IpFamily::of(to.ip()) == port.key.family));
                }
                for frontend in &port.frontends {
                    if let Frontend::ClusterIp(address) = frontend {
                        prop_assert_eq!(IpFamily::of(address.ip()), port.key.family);
                    }
                }
                match port.key.protocol {
                    Protocol::Tcp => prop_assert!(port.serving.is_empty()),
                    Protocol::Udp => prop_assert!(backends.iter().all(|to| port.serving.contains(to))),
                }
            }
        }
    }
}
