//! The few commands of bpf(2) that such programs need.

#![expect(
    unsafe_code,
    reason = "a loader would want an ELF file, and so a BPF build of the tests"
)]

use std::ffi::CString;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use anyhow::{Context, Result};
use nix::errno::Errno;
use nix::libc;

const MAP_CREATE: libc::c_long = 0;
const MAP_LOOKUP: libc::c_long = 1;
const MAP_UPDATE: libc::c_long = 2;
const MAP_DELETE: libc::c_long = 3;
const PROG_LOAD: libc::c_long = 5;
const OBJ_PIN: libc::c_long = 6;
const TEST_RUN: libc::c_long = 10;
const PROG_BY_ID: libc::c_long = 13;
const LINK_CREATE: libc::c_long = 28;

/// A map whose values are counts.
pub struct Map<const KEY_BYTES: usize>(pub OwnedFd);

impl Map<4> {
    /// An array of one count, whose key is all zeros.
    pub fn single() -> Result<Self> {
        const ARRAY: u32 = 2;
        // SAFETY: the attributes hold no pointer, and the command returns a descriptor.
        Ok(Self(unsafe { open(MAP_CREATE, &[ARRAY, 4, 8, 1]) }?))
    }
}

impl<const KEY_BYTES: usize> Map<KEY_BYTES> {
    pub fn new() -> Result<Self> {
        const HASH: u32 = 1;
        let attributes = [HASH, KEY_BYTES.try_into()?, 8, 4096];
        // SAFETY: the attributes hold no pointer, and the command returns a descriptor.
        Ok(Self(unsafe { open(MAP_CREATE, &attributes) }?))
    }

    pub fn insert_zero(&self, key: &[u8; KEY_BYTES]) -> Result<()> {
        self.access(MAP_UPDATE, key).map(drop)
    }

    pub fn get(&self, key: &[u8; KEY_BYTES]) -> Result<u64> {
        self.access(MAP_LOOKUP, key)
    }

    pub fn remove(&self, key: &[u8; KEY_BYTES]) -> Result<()> {
        #[repr(C)]
        struct Attributes(i32, u32, u64);
        let attributes = Attributes(self.0.as_raw_fd(), 0, key.as_ptr() as u64);
        // SAFETY: the key has the size that the map was made with.
        unsafe { call(MAP_DELETE, &attributes) }.map(drop)
    }

    fn access(&self, command: libc::c_long, key: &[u8; KEY_BYTES]) -> Result<u64> {
        #[repr(C)]
        struct Attributes(i32, u32, u64, u64);
        let mut value = 0_u64;
        let (key, value_at) = (key.as_ptr() as u64, (&raw mut value) as u64);
        // SAFETY: the key and the value have the sizes that the map was made with.
        unsafe { call(command, &Attributes(self.0.as_raw_fd(), 0, key, value_at)) }?;
        Ok(value)
    }
}

/// The type of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Classifier = 3,
    Xdp = 6,
}

pub fn load(kind: Kind, instructions: &[[u8; 8]]) -> Result<OwnedFd> {
    #[repr(C)]
    struct Attributes(u32, u32, u64, u64);
    let (count, license) = (instructions.len().try_into()?, c"Dual MIT/GPL".as_ptr());
    let attributes = Attributes(
        kind as u32,
        count,
        instructions.as_ptr() as u64,
        license as u64,
    );
    // SAFETY: the kernel reads `count` instructions and a C string, and returns a descriptor.
    unsafe { open(PROG_LOAD, &attributes) }.context("loading a program")
}

pub fn program_by_id(id: u32) -> Result<OwnedFd> {
    // SAFETY: the attributes hold no pointer, and the command returns a descriptor.
    unsafe { open(PROG_BY_ID, &id) }.with_context(|| format!("opening program {id}"))
}

/// What [`test_run`] did with a frame.
pub struct Run {
    pub verdict: i32,
    /// By the kernel's clock, around the program alone.
    pub nanoseconds: u32,
}

/// Runs `program` once on `frame`, which it may change but not lengthen. The devices that `context`
/// names are those of the calling thread's namespace.
pub fn test_run(program: &OwnedFd, context: &[u32], frame: &mut [u8]) -> Result<Run> {
    #[derive(Default)]
    #[repr(C)]
    struct Attributes {
        program: i32,
        verdict: i32,
        frame_sizes: [u32; 2],
        frames: [u64; 2],
        repeat: u32,
        nanoseconds: u32,
        context_sizes: [u32; 2],
        contexts: [u64; 2],
    }
    let mut attributes = Attributes {
        program: program.as_raw_fd(),
        frame_sizes: [frame.len().try_into()?; 2],
        frames: [frame.as_mut_ptr() as u64; 2],
        repeat: 1,
        context_sizes: [size_of_val(context).try_into()?, 0],
        contexts: [context.as_ptr() as u64, 0],
        ..Attributes::default()
    };
    let (pointer, size) = (&raw mut attributes, size_of::<Attributes>());
    // SAFETY: the kernel reads the context, and writes to the attributes and the frame, each
    // within the size that it is given.
    let result = unsafe { libc::syscall(libc::SYS_bpf, TEST_RUN, pointer, size) };
    Errno::result(result).context("running a program on a frame")?;
    Ok(Run {
        verdict: attributes.verdict,
        nanoseconds: attributes.nanoseconds,
    })
}

pub fn pin(program: &OwnedFd, path: &str) -> Result<()> {
    #[repr(C)]
    struct Attributes(u64, i32, u32);
    let path = CString::new(path)?;
    // SAFETY: the kernel only reads the C string.
    unsafe {
        call(
            OBJ_PIN,
            &Attributes(path.as_ptr() as u64, program.as_raw_fd(), 0),
        )
    }?;
    Ok(())
}

/// Attaches at one end of a tcx chain, until the returned link is closed.
pub fn attach_tcx(program: &OwnedFd, device: u32, ingress: bool, first: bool) -> Result<OwnedFd> {
    const TCX_INGRESS: u32 = 46;
    const TCX_EGRESS: u32 = 47;
    const BEFORE: u32 = 1 << 3;
    let hook = if ingress { TCX_INGRESS } else { TCX_EGRESS };
    let flags = if first { BEFORE } else { 0 };
    let attributes = [program.as_raw_fd().try_into()?, device, hook, flags];
    // SAFETY: the attributes hold no pointer, and the command returns a descriptor.
    unsafe { open(LINK_CREATE, &attributes) }.context("attaching by tcx")
}

/// Attaches in the driver, until the returned link is closed.
pub fn attach_xdp(program: &OwnedFd, device: u32) -> Result<OwnedFd> {
    const XDP: u32 = 37;
    const DRIVER_MODE: u32 = 4;
    let attributes = [program.as_raw_fd().try_into()?, device, XDP, DRIVER_MODE];
    // SAFETY: the attributes hold no pointer, and the command returns a descriptor.
    unsafe { open(LINK_CREATE, &attributes) }.context("attaching to XDP")
}

/// # Safety
/// As for [`call`], and `command` must return a new descriptor.
unsafe fn open<T>(command: libc::c_long, attributes: &T) -> Result<OwnedFd> {
    // SAFETY: the caller vouches for the attributes, and nothing else owns a new descriptor.
    unsafe { Ok(OwnedFd::from_raw_fd(call(command, attributes)?.try_into()?)) }
}

/// # Safety
/// Every pointer in `attributes` must be valid for what `command` does with it.
unsafe fn call<T>(command: libc::c_long, attributes: &T) -> Result<libc::c_long> {
    let pointer = std::ptr::from_ref(attributes);
    // SAFETY: these commands do not write to the attributes. The caller vouches for the rest.
    let result = unsafe { libc::syscall(libc::SYS_bpf, command, pointer, size_of::<T>()) };
    Ok(Errno::result(result)?)
}
