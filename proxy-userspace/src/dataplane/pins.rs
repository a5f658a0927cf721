//! The folder in the BPF file system that holds everything of shunt's.

use std::{
    fs::{self, File, TryLockError},
    io::ErrorKind,
    path::{Path, PathBuf},
};

use anyhow::{Context, bail, ensure};
use aya::maps::{Map, MapData, MapError};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};

use super::Link;

pub const PIN_ROOT: &str = "/sys/fs/bpf/shunt";

/// The pinned state, held by this process alone.
pub struct Pins {
    root: PathBuf,
    _lock: File,
}

impl Pins {
    /// Makes the folder if need be. Fails if another process holds it.
    pub fn claim(root: &Path) -> anyhow::Result<Self> {
        let mount = root.parent().unwrap_or(root);
        // Mounting one here would be no remedy: in a container, the pins would go with the mount.
        ensure!(
            statfs(mount).is_ok_and(|info| info.filesystem_type() == BPF_FS_MAGIC),
            "{0} is not a BPF file system; run `mount -t bpf bpf {0}` on the node",
            mount.display()
        );
        for folder in ["maps", "links"] {
            match fs::create_dir_all(root.join(folder)) {
                Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                    bail!(
                        "no permission to write to {}; shunt needs root",
                        mount.display()
                    )
                }
                result => result.with_context(|| format!("making {}", root.display()))?,
            }
        }
        let lock = File::open(root)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => {
                bail!("another shunt is running on this node; stop it first")
            }
            result => result.with_context(|| format!("locking {}", root.display()))?,
        }
        Ok(Self {
            root: root.to_owned(),
            _lock: lock,
        })
    }

    pub(super) fn map(&self, name: &str) -> PathBuf {
        self.root.join("maps").join(name)
    }

    pub(super) fn open_map<M: TryFrom<Map, Error = MapError>>(
        &self,
        name: &str,
    ) -> anyhow::Result<M> {
        let map = MapData::from_pin(self.map(name))
            .and_then(Map::from_map_data)
            .and_then(M::try_from);
        map.with_context(|| format!("opening the map {name}"))
    }

    pub(super) fn links_folder(&self) -> PathBuf {
        self.root.join("links")
    }

    /// Whether an agent, this one or an earlier, has written a complete list of Services.
    pub fn is_synced(&self) -> bool {
        self.root.join("synced").exists()
    }

    pub fn mark_synced(&self) -> anyhow::Result<()> {
        // A BPF file system has no plain files.
        fs::create_dir_all(self.root.join("synced")).context("marking the pinned state as complete")
    }

    /// Detaches every program, and frees every map.
    pub fn remove_all(self) -> anyhow::Result<()> {
        for link in Link::pinned(&self)? {
            link.detach(&self)?;
        }
        fs::remove_dir_all(&self.root).with_context(|| format!("removing {}", self.root.display()))
    }
}
