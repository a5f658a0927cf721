//! The ways in which tools put a program on a tc hook.

use std::os::fd::OwnedFd;

use anyhow::Result;

use super::syscall::{self, Kind};
use crate::{Host, link};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Attachment {
    TcxFirst,
    TcxLast,
    /// A filter of the `clsact` qdisc, at the priority and handle that tools take by default.
    Classic,
}

impl Attachment {
    /// `hook` is `ingress` or `egress`. A tcx program stays until the returned link is closed.
    pub fn attach(
        self,
        (node, device): (&Host, &str),
        hook: &str,
        instructions: &[[u8; 8]],
    ) -> Result<Option<OwnedFd>> {
        let program = syscall::load(Kind::Classifier, instructions)?;
        if self != Self::Classic {
            let (index, ingress) = (link::index(node, device)?, hook == "ingress");
            let attach = || syscall::attach_tcx(&program, index, ingress, self == Self::TcxFirst);
            return node.enter(attach).map(Some);
        }
        let pin = format!("/sys/fs/bpf/other-{device}-{hook}");
        node.enter(|| syscall::pin(&program, &pin))?;
        node.run(&format!("tc qdisc replace dev {device} clsact"))?;
        node.run(&format!(
            "tc filter add dev {device} {hook} prio 1 handle 1 bpf direct-action pinned {pin}"
        ))?;
        Ok(None)
    }
}
