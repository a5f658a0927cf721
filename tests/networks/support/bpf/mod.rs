//! Another tool's tc programs, small enough to write as instructions.

mod assembler;
mod policy;
mod syscall;

pub use policy::{Attachment, Policy, Verdict};
