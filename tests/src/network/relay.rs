//! tun and tap devices, and the thread that carries their packets.

use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::thread;

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use crate::Host;

/// Long enough that nothing is lost while the relay waits for a core.
const QUEUE_PACKETS: u32 = 20_000;

/// What a device's packets begin with.
#[derive(Clone, Copy)]
pub enum Framing {
    Ethernet,
    Ip,
}

/// Makes a tap or tun device, which lasts as long as the descriptor.
#[expect(unsafe_code, reason = "nix has no wrapper for TUNSETIFF")]
pub fn open_device(host: &Host, name: &str, framing: Framing) -> Result<OwnedFd> {
    let kind = match framing {
        Framing::Ethernet => libc::IFF_TAP,
        Framing::Ip => libc::IFF_TUN,
    };
    // An `ifreq`: the name, then the flags.
    let mut request = [0; size_of::<libc::ifreq>()];
    request[..name.len()].copy_from_slice(name.as_bytes());
    let flags = i16::try_from(kind | libc::IFF_NO_PI)?;
    request[libc::IFNAMSIZ..][..2].copy_from_slice(&flags.to_ne_bytes());

    let open = || {
        Ok(File::options()
            .read(true)
            .write(true)
            .open("/dev/net/tun")?)
    };
    let file = host.enter(open).context("opening /dev/net/tun")?;
    // SAFETY: the call reads and writes one `ifreq`, and `request` is as large as one.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    Errno::result(result).with_context(|| format!("making {name} on {}", host.name))?;
    host.run(&format!("ip link set {name} txqueuelen {QUEUE_PACKETS}"))?;
    Ok(file.into())
}

/// Copies packets both ways between two descriptors, until dropped.
pub struct Relay {
    _alive: PipeWriter,
}

impl Relay {
    pub fn start(left: OwnedFd, right: OwnedFd) -> Result<Self> {
        let (dropped, alive) = io::pipe()?;
        thread::spawn(move || carry(&left.into(), &right.into(), &dropped));
        Ok(Self { _alive: alive })
    }
}

fn carry(left: &File, right: &File, dropped: &PipeReader) {
    let mut packet = vec![0; 1 << 16];
    loop {
        let watched = [left.as_fd(), right.as_fd(), dropped.as_fd()];
        let mut watched = watched.map(|fd| PollFd::new(fd, PollFlags::POLLIN));
        if poll(&mut watched, PollTimeout::NONE).is_err() {
            continue;
        }
        let [from_left, from_right, ended] = watched.map(|fd| fd.any() == Some(true));
        if ended {
            return;
        }
        for (ready, mut from, mut to) in [(from_left, left, right), (from_right, right, left)] {
            // An end that is not up yet loses the packet, as a wire would.
            if ready && let Ok(length) = from.read(&mut packet) {
                let _ = to.write(&packet[..length]);
            }
        }
    }
}
