//! Another tool's tc programs, small enough to write as instructions.

mod assembler;
mod attachment;
mod policy;
mod syscall;

pub use attachment::Attachment;
pub use policy::{Policy, Verdict, end_chain_for_tcp};
