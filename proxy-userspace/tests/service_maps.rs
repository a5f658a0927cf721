//! The writer on the kernel's own maps, in a BPF file system of the test's own.

use std::{collections::BTreeSet, thread};

use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
};
use proxy_common::{RangeSet, ServiceId};
use shunt::{
    dataplane::{PIN_ROOT, Pins, Programs, RangeTrie, ServiceMaps, Switches},
    model::{Cluster, Event, ProxyMode},
    plan::{ServicePlan, plan_service},
    source::manifests,
    writer::{Entry, Key, Store, Writer},
};

const FIXTURES: [&str; 6] = [
    "affinity",
    "health-check",
    "odd-protocols",
    "service-cidrs",
    "skipped-services",
    "source-ranges",
];

/// Passes each write on, and keeps what it put.
struct Recorded<'a>(ServiceMaps, &'a mut Vec<Entry>);

impl Store for Recorded<'_> {
    fn put(&mut self, entry: &Entry) -> anyhow::Result<()> {
        self.1.push(entry.clone());
        self.0.put(entry)
    }

    fn delete(&mut self, key: Key) -> anyhow::Result<()> {
        self.0.delete(key)
    }

    fn entries(&self) -> anyhow::Result<Vec<Entry>> {
        self.0.entries()
    }
}

fn isolated_pins() -> Pins {
    unshare(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWNS)
        .expect("this test needs root; run `cargo xtask test`");
    let none = None::<&str>;
    mount(none, "/", none, MsFlags::MS_REC | MsFlags::MS_PRIVATE, none).unwrap();
    mount(
        Some("bpf"),
        "/sys/fs/bpf",
        Some("bpf"),
        MsFlags::empty(),
        none,
    )
    .unwrap();
    let pins = Pins::claim(PIN_ROOT.as_ref()).unwrap();
    Programs::load(&pins, Switches::default()).unwrap();
    pins
}

fn write_read_and_remove(pins: &Pins, fixture: &str) {
    let path = format!(
        "{}/tests/plan/testdata/{fixture}.yaml",
        env!("CARGO_MANIFEST_DIR")
    );
    let mut cluster = Cluster::new("node-a", ProxyMode::Nftables);
    cluster.apply(Event::Snapshot(
        manifests::load(path.as_ref(), "node-a").unwrap().snapshot,
    ));
    let names = cluster.take_changed();
    let maps = || ServiceMaps::open(pins).unwrap();

    let mut written = Vec::new();
    let mut writer = Writer::adopt(Recorded(maps(), &mut written)).unwrap();
    writer.set_service_cidrs(cluster.guarded_ranges().unwrap());
    writer
        .apply(
            names
                .iter()
                .map(|name| (name.clone(), plan_service(&cluster, name))),
        )
        .unwrap();
    let read = maps().entries().unwrap();
    assert!(
        !read.is_empty() && read.len() == written.len(),
        "{fixture}: {read:?}"
    );
    assert!(
        written.iter().all(|entry| read.contains(entry)),
        "{fixture}: {read:?}"
    );

    let mut writer = Writer::adopt(maps()).unwrap();
    writer.set_service_cidrs(BTreeSet::new());
    writer
        .apply(names.into_iter().map(|name| (name, ServicePlan::default())))
        .unwrap();
    assert_eq!(maps().entries().unwrap(), [], "{fixture}");
}

#[test]
fn every_kind_of_entry_reads_back_as_written_and_node_port_clients_are_left_alone() {
    let test = || {
        let pins = isolated_pins();
        let mut trie = RangeTrie::open(&pins).unwrap();
        let (set, service, range) = (
            RangeSet::NodePortClients,
            ServiceId::NONE,
            "10.96.0.0/16".parse().unwrap(),
        );
        trie.put(set, service, range).unwrap();
        for fixture in FIXTURES {
            write_read_and_remove(&pins, fixture);
        }
        assert_eq!(trie.entries().unwrap(), [(set, service, range)]);
    };
    // Namespaces belong to a thread, and go with it.
    thread::spawn(test).join().unwrap();
}
