//! Our classic tc filter: the last at the ingress of a device that has someone else's qdisc there.

use std::mem;

use aya::programs::{
    Link as _, SchedClassifier, TcAttachType,
    tc::{NlOptions, SchedClassifierLink, TcAttachOptions, TcHandle},
};
use nix::net::if_::if_indextoname;

const PRIORITY: u16 = u16::MAX;
/// Any number that others are unlikely to pick. This one spells "SH".
const HANDLE: TcHandle = TcHandle::new(0, 0x5348);

/// Adds the filter, or gives the one that is there this program.
pub fn attach(program: &mut SchedClassifier, device: u32) -> anyhow::Result<()> {
    let name = if_indextoname(device)?.into_string()?;
    let options = TcAttachOptions::Netlink(NlOptions {
        priority: PRIORITY,
        handle: HANDLE,
        classid: None,
    });
    let id = match program.attach_with_options(&name, TcAttachType::Ingress, options) {
        Ok(id) => id,
        Err(_) => program.attach_to_link(existing(&name)?)?,
    };
    // It holds no resource, but dropping it would remove the filter.
    mem::forget(program.take_link(id)?);
    Ok(())
}

/// The filter goes with its qdisc or its device, so failing to find it is no error.
pub fn detach(device: u32) {
    let detach = || anyhow::Ok(existing(if_indextoname(device)?.to_str()?)?.detach()?);
    if let Err(error) = detach() {
        tracing::debug!(device, "no classic filter to remove: {error:#}");
    }
}

fn existing(device: &str) -> std::io::Result<SchedClassifierLink> {
    SchedClassifierLink::attached(device, TcAttachType::Ingress, PRIORITY, HANDLE, None)
}
