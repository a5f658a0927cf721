//! The pinned prefix trie that holds every set of address ranges.

use anyhow::Context;
use aya::maps::{
    MapData, MapError,
    lpm_trie::{Key, LpmTrie},
};
use ipnet::IpNet;
use nix::errno::Errno;
use proxy_common::{RangeKey, RangeSet, ServiceId, limits};
use zerocopy::TryFromBytes;

use super::{Pins, syscall::Raw, table::errno};

/// A [`RangeKey`] after its prefix length, which aya keeps apart.
type Data = [u8; size_of::<RangeKey>() - size_of::<u32>()];

pub struct RangeTrie(LpmTrie<MapData, Data, u8>);

impl RangeTrie {
    pub fn open(pins: &Pins) -> anyhow::Result<Self> {
        pins.open_map("ranges").map(Self)
    }

    pub fn put(&mut self, set: RangeSet, service: ServiceId, range: IpNet) -> anyhow::Result<()> {
        match self
            .0
            .insert(&encode(set, service, range), u8::from(true), 0)
        {
            Err(error) if errno(&error) == Some(Errno::ENOSPC) => {
                anyhow::bail!("the map ranges is full, at {} entries", limits::RANGES)
            }
            result => result.context("writing to the map ranges"),
        }
    }

    /// A range that is not there is no error.
    pub fn delete(
        &mut self,
        set: RangeSet,
        service: ServiceId,
        range: IpNet,
    ) -> anyhow::Result<()> {
        match self.0.remove(&encode(set, service, range)) {
            Err(error) if errno(&error) == Some(Errno::ENOENT) => Ok(()),
            result => result.context("deleting from the map ranges"),
        }
    }

    /// Keys that are not valid are passed over. A key can come twice if another thread deletes
    /// meanwhile, since the kernel then starts over.
    pub fn entries(&self) -> anyhow::Result<Vec<(RangeSet, ServiceId, IpNet)>> {
        let entries = self.0.keys().filter_map(|key| key.map(decode).transpose());
        entries
            .collect::<Result<_, MapError>>()
            .context("reading the map ranges")
    }
}

fn encode(set: RangeSet, service: ServiceId, range: IpNet) -> Key<Data> {
    let key = Raw::new(RangeKey::new(
        set,
        service,
        range.network(),
        range.prefix_len(),
    ));
    let (length, data) = key
        .bytes()
        .split_first_chunk()
        .expect("a key begins with its length");
    Key::new(
        u32::from_ne_bytes(*length),
        data.try_into().expect("the rest is its data"),
    )
}

fn decode(key: Key<Data>) -> Option<(RangeSet, ServiceId, IpNet)> {
    let bytes = [&key.prefix_len().to_ne_bytes()[..], &key.data()].concat();
    let key = RangeKey::try_read_from_bytes(&bytes).ok()?;
    let (network, length) = key.range()?;
    Some((
        key.set,
        key.service,
        IpNet::new(network, length).ok()?.trunc(),
    ))
}
