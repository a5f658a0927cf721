//! A pinned hash map, with its types.

use std::io;

use anyhow::Context;
use aya::maps::{HashMap, MapData, MapError};
use nix::errno::Errno;
use proxy_common::Address;
use zerocopy::TryFromBytes;

use super::{
    Pins,
    syscall::{self, Raw},
};

/// The name of a map that each IP family has.
pub fn family_map<A: Address>(name: &str) -> String {
    format!("{name}_{}", if A::IS_IPV6 { "v6" } else { "v4" })
}

pub struct Table<K: Copy, V: Copy> {
    name: String,
    map: HashMap<MapData, Raw<K>, Raw<V>>,
    capacity: u32,
}

impl<K: Copy + TryFromBytes + 'static, V: Copy + TryFromBytes + 'static> Table<K, V> {
    pub fn open(pins: &Pins, name: &str) -> anyhow::Result<Self> {
        let capacity = aya::maps::MapInfo::from_pin(pins.map(name))?.max_entries();
        Ok(Self {
            name: name.to_owned(),
            map: pins.open_map(name)?,
            capacity,
        })
    }

    pub fn put(&mut self, key: K, value: V) -> anyhow::Result<()> {
        match self.map.insert(Raw::new(key), Raw::new(value), 0) {
            Err(error) if errno(&error) == Some(Errno::E2BIG) => {
                anyhow::bail!(
                    "the map {} is full, at {} entries",
                    self.name,
                    self.capacity
                )
            }
            result => result.with_context(|| format!("writing to the map {}", self.name)),
        }
    }

    /// A key that is not there is no error.
    pub fn delete(&mut self, key: K) -> anyhow::Result<()> {
        match self.map.remove(&Raw::new(key)) {
            Err(error) if errno(&error) == Some(Errno::ENOENT) => Ok(()),
            result => result.with_context(|| format!("deleting from the map {}", self.name)),
        }
    }

    /// Entries that are not valid for their type are passed over.
    pub fn visit(&self, mut visit: impl FnMut(K, V)) -> anyhow::Result<()> {
        syscall::visit_entries(&self.map, |key, value| {
            if let (Some(key), Some(value)) = (key.get(), value.get()) {
                visit(key, value);
            }
        })
        .with_context(|| format!("reading the map {}", self.name))
    }

    pub fn entries(&self) -> anyhow::Result<Vec<(K, V)>> {
        let mut entries = Vec::new();
        self.visit(|key, value| entries.push((key, value)))?;
        Ok(entries)
    }
}

pub(super) fn errno(error: &MapError) -> Option<Errno> {
    let MapError::SyscallError(error) = error else {
        return None;
    };
    io::Error::raw_os_error(&error.io_error).map(Errno::from_raw)
}
