//! Random histories of plans against a model of the maps, with failing writes and restarts.

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet, HashMap},
    net::SocketAddr,
    rc::Rc,
};

use proptest::{prelude::*, test_runner::RngSeed};
use proxy_common::{BackendKey, Protocol};

use super::*;
use crate::plan::{Backend, Frontend, IpFamily};

/// What a packet to each frontend would choose from.
type View = BTreeMap<FrontendAddress, Vec<Backend>>;

#[derive(Default)]
struct Model {
    entries: HashMap<Key, Entry>,
    /// One for each coming write. After the last, all succeed.
    fails: Vec<bool>,
    /// After each write.
    views: Vec<View>,
}

#[derive(Clone, Default)]
struct Maps(Rc<RefCell<Model>>);

impl Maps {
    fn write(&self, change: impl FnOnce(&mut HashMap<Key, Entry>)) -> anyhow::Result<()> {
        let mut model = self.0.borrow_mut();
        anyhow::ensure!(model.fails.pop() != Some(true), "the write failed");
        change(&mut model.entries);
        let view = model.view();
        model.views.push(view);
        Ok(())
    }
}

impl Store for Maps {
    fn put(&mut self, entry: &Entry) -> anyhow::Result<()> {
        self.write(|entries| _ = entries.insert(entry.key(), entry.clone()))
    }

    fn delete(&mut self, key: Key) -> anyhow::Result<()> {
        self.write(|entries| _ = entries.remove(&key))
    }

    fn entries(&self) -> anyhow::Result<Vec<Entry>> {
        Ok(self.0.borrow().entries.values().cloned().collect())
    }
}

impl Model {
    /// Follows every frontend as the kernel does, and panics where a packet would find half an update.
    fn view(&self) -> View {
        let frontends = self.entries.values().filter_map(|entry| match entry {
            Entry::Frontend(address, frontend) => Some((*address, frontend.service)),
            _ => None,
        });
        let follow = |(address, id): (FrontendAddress, ServiceId)| {
            let Entry::Service(_, list) = self.entries[&Key::Service(id)] else {
                unreachable!()
            };
            assert!(self.entries.contains_key(&Key::Name(id)));
            let backends = (0..list.cluster_backends).map(|slot| {
                let key = Key::Backend(
                    BackendKey {
                        service: id,
                        generation: list.generation,
                        slot,
                    },
                    IpFamily::V4,
                );
                let Entry::Backend(_, backend) = self.entries[&key] else {
                    unreachable!()
                };
                assert!(
                    self.entries
                        .contains_key(&Key::Serving(id, backend.address))
                );
                backend
            });
            (address, backends.collect())
        };
        frontends.map(follow).collect()
    }
}

type Cluster = BTreeMap<ObjectName, ServicePlan>;

/// Services of one age, so the first name wins a frontend.
fn expected_view(cluster: &Cluster) -> View {
    let mut view = View::new();
    for port in cluster.values().flat_map(|plan| &plan.ports) {
        for &frontend in &port.frontends {
            view.entry(FrontendAddress::of(frontend, &port.key).0)
                .or_insert_with(|| port.backends.clone());
        }
    }
    view
}

fn port_plan(name: &str, node_ports: &BTreeSet<u16>, hosts: &BTreeSet<u8>) -> PortPlan {
    let serving: Vec<SocketAddr> = hosts
        .iter()
        .map(|&host| ([10, 0, 0, host], 53).into())
        .collect();
    PortPlan {
        key: PortKey {
            name: name.into(),
            protocol: Protocol::Udp,
            family: IpFamily::V4,
        },
        frontends: node_ports
            .iter()
            .map(|&port| Frontend::NodePort(port))
            .collect(),
        backends: serving
            .iter()
            .map(|&address| Backend {
                address,
                local: false,
            })
            .collect(),
        serving,
    }
}

fn change() -> impl Strategy<Value = (ObjectName, ServicePlan)> {
    use prop::collection::{btree_map, btree_set};
    let ports = btree_map(
        "[ab]",
        (btree_set(1..5_u16, 0..3), btree_set(1..5_u8, 0..4)),
        0..3,
    );
    ("[xyz]", ports).prop_map(|(name, ports)| {
        let ports = ports
            .iter()
            .map(|(name, (node_ports, hosts))| port_plan(name, node_ports, hosts))
            .collect();
        (
            ObjectName::new("default", &name),
            ServicePlan { created: 0, ports },
        )
    })
}

fn pass(writer: &mut Writer<Maps>, cluster: &Cluster, due: &mut BTreeSet<ObjectName>) -> bool {
    let plans = std::mem::take(due).into_iter().map(|name| {
        (
            name.clone(),
            cluster.get(&name).cloned().unwrap_or_default(),
        )
    });
    writer
        .apply(plans)
        .map_err(|unfinished| due.extend(unfinished.services))
        .is_ok()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn every_history_ends_in_its_last_plan_with_nothing_left_over(
        history in prop::collection::vec(
            (prop::collection::vec(change(), 0..3), prop::collection::vec(prop::bool::weighted(0.3), 0..25), prop::bool::weighted(0.3)),
            1..8,
        ),
    ) {
        let maps = Maps::default();
        let mut writer = Writer::adopt(maps.clone()).unwrap();
        let (mut cluster, mut due) = (Cluster::new(), BTreeSet::new());
        for (changes, fails, restarts) in history {
            due.extend(changes.iter().map(|(name, _)| name.clone()));
            cluster.extend(changes);
            maps.0.borrow_mut().fails = fails;
            pass(&mut writer, &cluster, &mut due);
            if restarts {
                writer = Writer::adopt(maps.clone()).unwrap();
                due = writer.services().chain(cluster.keys()).cloned().collect();
            }
        }
        maps.0.borrow_mut().fails.clear();
        prop_assert!(pass(&mut writer, &cluster, &mut due));
        prop_assert_eq!(maps.0.borrow().view(), expected_view(&cluster));
        let ports = || cluster.values().flat_map(|plan| &plan.ports);
        let size = Size { ports: ports().count(), backends: ports().map(|port| port.backends.len()).sum() };
        prop_assert_eq!(writer.size(), size);
        prop_assert_eq!(maps.0.borrow().entries.len(), 2 * size.ports + 2 * size.backends + expected_view(&cluster).len());

        // An agent that starts now has nothing to write.
        maps.0.borrow_mut().views.clear();
        let mut writer = Writer::adopt(maps.clone()).unwrap();
        prop_assert!(pass(&mut writer, &cluster, &mut cluster.keys().cloned().collect()));
        prop_assert!(maps.0.borrow().views.is_empty());

        prop_assert!(pass(&mut writer, &Cluster::new(), &mut cluster.into_keys().collect()));
        prop_assert!(maps.0.borrow().entries.is_empty());
    }

    #[test]
    fn a_frontend_with_backends_before_and_after_a_pass_has_some_throughout(
        before in prop::collection::vec(change(), 0..4),
        changes in prop::collection::vec(change(), 1..4),
    ) {
        let maps = Maps::default();
        let mut writer = Writer::adopt(maps.clone()).unwrap();
        let mut cluster = Cluster::from_iter(before);
        pass(&mut writer, &cluster, &mut cluster.keys().cloned().collect());
        let old = expected_view(&cluster);
        let old_owners = cluster.clone();
        maps.0.borrow_mut().views.clear();

        let mut due = changes.iter().map(|(name, _)| name.clone()).collect();
        cluster.extend(changes);
        pass(&mut writer, &cluster, &mut due);
        let new = expected_view(&cluster);
        // A port that loses its endpoints refuses from then on, also on a frontend that it is giving up.
        let is_emptied = |address: &FrontendAddress| old_owners.iter().any(|(name, plan)| plan.ports.iter().any(|port| {
            port.frontends.contains(&Frontend::NodePort(address.address.port()))
                && cluster[name].ports.iter().any(|now| now.key == port.key && now.backends.is_empty())
        }));
        let has_backends = |view: &View, address| view.get(address).is_some_and(|backends| !backends.is_empty());
        for address in old.keys().filter(|address| has_backends(&old, address) && has_backends(&new, address) && !is_emptied(address)) {
            prop_assert!(maps.0.borrow().views.iter().all(|view| has_backends(view, address)), "{}", address);
        }
    }
}

#[test]
fn the_older_service_wins_a_frontend_and_the_other_takes_over_when_it_goes() {
    let service = |name, created, host| {
        (
            ObjectName::new("default", name),
            ServicePlan {
                created,
                ports: vec![port_plan("", &[1].into(), &[host].into())],
            },
        )
    };
    let maps = Maps::default();
    let mut writer = Writer::adopt(maps.clone()).unwrap();
    let served_by = || {
        maps.0
            .borrow()
            .view()
            .into_values()
            .flatten()
            .map(|backend| backend.address.to_string())
            .collect::<Vec<_>>()
    };
    writer
        .apply([service("a-newer", 2, 2), service("z-older", 1, 1)])
        .unwrap();
    assert_eq!(served_by(), ["10.0.0.1:53"]);
    writer
        .apply([(
            ObjectName::new("default", "z-older"),
            ServicePlan::default(),
        )])
        .unwrap();
    assert_eq!(served_by(), ["10.0.0.2:53"]);
}
