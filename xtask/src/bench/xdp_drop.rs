//! An XDP program that only drops. It shows what veth charges for running any XDP program.

#![expect(unsafe_code, reason = "two bpf(2) calls do not warrant a BPF loader")]

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;
use nix::net::if_::if_nametoindex;
use shunt_lab::Host;

const BPF_PROG_LOAD: libc::c_long = 5;
const BPF_LINK_CREATE: libc::c_long = 28;
const BPF_PROG_TYPE_XDP: u32 = 6;
const BPF_XDP: u32 = 37;
const XDP_FLAGS_DRV_MODE: u32 = 4;

/// `r0 = XDP_DROP; exit`, little-endian.
static PROGRAM: [[u8; 8]; 2] = [[0xb7, 0, 0, 0, 1, 0, 0, 0], [0x95, 0, 0, 0, 0, 0, 0, 0]];

#[repr(C)]
struct ProgLoad {
    kind: u32,
    instruction_count: u32,
    instructions: u64,
    license: u64,
}

#[repr(C)]
struct LinkCreate {
    program: i32,
    device: u32,
    hook: u32,
    flags: u32,
}

/// Drops all that arrives at `device` until the returned link is closed.
pub fn attach(host: &Host, device: &str) -> Result<OwnedFd> {
    host.enter(|| {
        let load = ProgLoad {
            kind: BPF_PROG_TYPE_XDP,
            instruction_count: PROGRAM.len().try_into()?,
            instructions: PROGRAM.as_ptr() as u64,
            license: c"Dual MIT/GPL".as_ptr() as u64,
        };
        let program = bpf(BPF_PROG_LOAD, &load).context("loading the drop-only program")?;
        let link = LinkCreate {
            program: program.as_raw_fd(),
            device: if_nametoindex(device)?,
            hook: BPF_XDP,
            flags: XDP_FLAGS_DRV_MODE,
        };
        bpf(BPF_LINK_CREATE, &link).context("attaching the drop-only program")
    })
}

fn bpf<T>(command: libc::c_long, attributes: &T) -> Result<OwnedFd> {
    let pointer = std::ptr::from_ref(attributes);
    // SAFETY: both commands only read the attributes, and the statics that those point to.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, pointer, size_of::<T>()) };
    let descriptor = Errno::result(result)?.try_into()?;
    // SAFETY: both commands return a new descriptor, which nothing else owns.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}
