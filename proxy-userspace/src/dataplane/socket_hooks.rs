//! Attaching the programs that translate the node's own sockets, by pinned cgroup links.

use std::{
    fs::File,
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::MetadataExt,
    },
    path::{Path, PathBuf},
};

use anyhow::Context;
use aya::programs::{CgroupAttachMode, links::FdLink};
use nix::sys::statfs::{CGROUP2_SUPER_MAGIC, statfs};

use proxy_common::Address;

use super::{Pins, Programs, family_map, links::remove_link, syscall};

/// In the order of attaching: no socket is translated before it can be shown the frontend again.
pub const PROGRAMS: [&str; 8] = [
    "shunt_recvmsg4",
    "shunt_recvmsg6",
    "shunt_peer4",
    "shunt_peer6",
    "shunt_sendmsg4",
    "shunt_sendmsg6",
    "shunt_connect4",
    "shunt_connect6",
];

/// The top of the version 2 hierarchy, as far as this process can see it.
pub fn find_cgroup() -> anyhow::Result<&'static Path> {
    let places = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new);
    let is_version_2 = |place: &&Path| {
        statfs(*place).is_ok_and(|mount| mount.filesystem_type() == CGROUP2_SUPER_MAGIC)
    };
    places.into_iter().find(is_version_2).context(
        "neither /sys/fs/cgroup nor /sys/fs/cgroup/unified is a cgroup v2 hierarchy; in a container, mount the node's /sys/fs/cgroup there, read-only",
    )
}

/// Whether the links in a state's folder of hooks are all attached to some cgroup.
pub fn are_attached(folder: &Path) -> bool {
    (PROGRAMS.iter())
        .all(|name| syscall::cgroup_of_link(&pin(folder, name)).is_ok_and(|id| id != 0))
}

/// Puts this build's programs on the cgroup, each in one step where an earlier build's is there.
pub fn attach(pins: &Pins, programs: &mut Programs, cgroup: &Path) -> anyhow::Result<()> {
    let cgroup = File::open(cgroup).with_context(|| format!("opening {}", cgroup.display()))?;
    // A cgroup's id is its folder's inode number.
    let (id, folder) = (cgroup.metadata()?.ino(), pins.hooks_folder());
    for name in PROGRAMS {
        let (program, pin) = (programs.socket_program(name)?, pin(&folder, name));
        let attached = if syscall::cgroup_of_link(&pin).is_ok_and(|known| known == id) {
            syscall::update_link(&pin, program.fd()?).map_err(anyhow::Error::from)
        } else {
            remove_link(&pin)?;
            let link = program.attach(&cgroup, CgroupAttachMode::Single);
            link.map_err(anyhow::Error::from).and_then(|link| {
                FdLink::try_from(program.take_link(link)?)?.pin(&pin)?;
                Ok(())
            })
        };
        attached.with_context(|| format!("attaching {name} to the cgroup"))?;
    }
    Ok(())
}

pub fn is_pin(name: &str) -> bool {
    (PROGRAMS.iter()).any(|program| pin(Path::new(""), program) == Path::new(name))
}

fn pin(folder: &Path, program: &str) -> PathBuf {
    folder.join(program.trim_start_matches("shunt_"))
}

/// The map of what is kept with each socket.
pub fn open_storage<A: Address>(pins: &Pins) -> anyhow::Result<OwnedFd> {
    let map = pins.open_data(&family_map::<A>("sockets"))?;
    Ok(map.fd().as_fd().try_clone_to_owned()?)
}
