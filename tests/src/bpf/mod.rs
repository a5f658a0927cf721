//! Other tools' BPF programs, small enough to write as instructions.

mod admission;
pub mod assembler;
mod attachment;
mod policy;
pub mod syscall;

pub use admission::Admission;
pub use attachment::Attachment;
pub use policy::{Policy, Verdict, end_chain_for_tcp};
