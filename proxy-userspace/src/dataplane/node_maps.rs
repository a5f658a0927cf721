//! The maps that describe the node: its devices, its addresses and its settings.

use std::{
    collections::{HashMap, HashSet},
    hash::Hash,
    net::IpAddr,
};

use anyhow::Context;
use aya::maps::{Array, MapData};
use ipnet::IpNet;
use proxy_common::{Address, Device, Ipv4, Ipv6, PortPool, Settings};
use zerocopy::TryFromBytes;

use super::{Pins, Table, family_map, syscall::Raw};

pub fn write_settings(
    pins: &Pins,
    pod_ranges: &[IpNet],
    source_ports: PortPool,
) -> anyhow::Result<()> {
    write_family_settings::<Ipv4>(pins, pod_ranges, source_ports)?;
    write_family_settings::<Ipv6>(pins, pod_ranges, source_ports)
}

fn write_family_settings<A: Address + TryFromBytes>(
    pins: &Pins,
    pod_ranges: &[IpNet],
    source_ports: PortPool,
) -> anyhow::Result<()> {
    let pods = pod_ranges
        .iter()
        .find_map(|range| A::from_ip(range.network()).zip(A::from_ip(range.netmask())));
    let (pod_network, pod_mask) = pods.unwrap_or((A::UNSPECIFIED, A::UNSPECIFIED));
    let settings = Settings {
        pod_network,
        pod_mask,
        source_ports,
        detects_pods: pods.is_some(),
        padding: [0; 7],
    };
    let mut map: Array<MapData, Raw<Settings<A>>> = pins.open_map(&family_map::<A>("settings"))?;
    map.set(0, Raw::new(settings), 0)
        .context("writing the settings")
}

pub struct NodeMaps {
    devices: Mirror<u32, Device>,
    addresses_v4: Mirror<Ipv4, bool>,
    addresses_v6: Mirror<Ipv6, bool>,
}

impl NodeMaps {
    pub fn open(pins: &Pins) -> anyhow::Result<Self> {
        Ok(Self {
            devices: Mirror::open(pins, "devices")?,
            addresses_v4: Mirror::open(pins, &family_map::<Ipv4>("addresses"))?,
            addresses_v6: Mirror::open(pins, &family_map::<Ipv6>("addresses"))?,
        })
    }

    pub fn set_devices(&mut self, devices: &HashMap<u32, Device>) -> anyhow::Result<()> {
        self.devices.set(devices)
    }

    pub fn set_addresses(&mut self, addresses: &HashSet<IpAddr>) -> anyhow::Result<()> {
        fn of_family<A: Address>(addresses: &HashSet<IpAddr>) -> HashMap<A, bool> {
            addresses
                .iter()
                .filter_map(|&address| Some((A::from_ip(address)?, true)))
                .collect()
        }
        self.addresses_v4.set(&of_family(addresses))?;
        self.addresses_v6.set(&of_family(addresses))
    }
}

/// A small map with a copy of its content, so that only differences are written.
struct Mirror<K: Copy, V: Copy> {
    table: Table<K, V>,
    written: HashMap<K, V>,
}

impl<K: Copy + Eq + Hash + TryFromBytes + 'static, V: Copy + Eq + TryFromBytes + 'static>
    Mirror<K, V>
{
    fn open(pins: &Pins, name: &str) -> anyhow::Result<Self> {
        let table = Table::open(pins, name)?;
        Ok(Self {
            written: table.entries()?.into_iter().collect(),
            table,
        })
    }

    fn set(&mut self, wanted: &HashMap<K, V>) -> anyhow::Result<()> {
        let gone: Vec<K> = self
            .written
            .keys()
            .filter(|key| !wanted.contains_key(key))
            .copied()
            .collect();
        for key in gone {
            self.table.delete(key)?;
            self.written.remove(&key);
        }
        for (&key, &value) in wanted {
            if self.written.get(&key) != Some(&value) {
                self.table.put(key, value)?;
                self.written.insert(key, value);
            }
        }
        Ok(())
    }
}
