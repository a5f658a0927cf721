//! Keeping the programs on every device, and in their places among other people's.
//!
//! Other tc programs must see the frontend in both directions, as they did under kube-proxy. So
//! shunt translates last at ingress and first at egress.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use anyhow::Context;
use tracing::{debug, info, warn};

use super::{
    layout::{Edge, Layout},
    topology::Topology,
    xdp_features,
};
use crate::dataplane::{Framing, Hook, Link, LinkId, Pins, Programs};

/// No event tells of a new tcx program, so the chains are polled: often while a CNI may still be
/// setting up a new device, and seldom after that.
const SETTLING: Duration = Duration::from_secs(5);
const POLL_WHILE_SETTLING: Duration = Duration::from_millis(50);
const POLL: Duration = Duration::from_secs(2);
const RETRY_AFTER: Duration = Duration::from_secs(5);

pub struct Attacher {
    pins: Arc<Pins>,
    programs: Arc<Mutex<Programs>>,
    pinned: BTreeMap<Link, LinkId>,
    /// Those of `pinned` that run this build's programs.
    current: BTreeSet<Link>,
    /// Optional links that the kernel refused. Trying XDP again would reset the device's queues.
    refused: BTreeSet<Link>,
    /// What the log last said of each uplink with XDP: whether it can send.
    xdp_senders: BTreeMap<u32, bool>,
    last_new_device: Instant,
    has_failed: bool,
}

impl Attacher {
    pub fn adopt(pins: Arc<Pins>, programs: Arc<Mutex<Programs>>) -> anyhow::Result<Self> {
        // No device can do without these two, whereas one that refuses them affects only itself.
        for hook in [Hook::Egress, Hook::Ingress] {
            lock(&programs).classifier(&hook.program(Framing::Ethernet))?;
        }
        let pinned = Link::pinned(&pins)?
            .into_iter()
            .map(|link| Ok((link, link.id(&pins)?)))
            .collect::<anyhow::Result<_>>()?;
        Ok(Self {
            pins,
            programs,
            pinned,
            current: BTreeSet::new(),
            refused: BTreeSet::new(),
            xdp_senders: BTreeMap::new(),
            last_new_device: Instant::now(),
            has_failed: false,
        })
    }

    /// Someone has deleted classic filters on these devices, perhaps ours among them.
    pub fn forget_filters(&mut self, devices: BTreeSet<u32>) {
        for device in devices {
            self.current.remove(&Link {
                hook: Hook::Classic,
                device,
            });
        }
    }

    /// Does all that it can, and returns the first failure.
    pub fn reconcile(&mut self, layout: &Layout, topology: &Topology) -> anyhow::Result<()> {
        let mut result = Ok(());
        for (&device, edge) in &layout.edges {
            let name = topology.name_of(device);
            // If it went away meanwhile, the event that says so is on its way.
            if let Err(error) = self.attach_device(device, *edge, name)
                && is_present(device)
            {
                result = result.and(Err(error.context(format!("attaching to {name}"))));
            }
        }
        let gone: Vec<_> = self
            .pinned
            .keys()
            .rev()
            .filter(|link| !layout.edges.contains_key(&link.device))
            .copied()
            .collect();
        for link in gone {
            result = result.and(self.detach(link));
        }
        self.refused.retain(|link| {
            layout.edges.get(&link.device).is_some_and(|edge| {
                if link.hook == Hook::Xdp {
                    edge.xdp
                } else {
                    edge.has_classic_ingress
                }
            })
        });
        self.has_failed = result.is_err();
        result
    }

    /// Waits until someone has attached a program around ours or detached one of ours, or until it is
    /// time to try a failed device again.
    pub async fn out_of_order(&self, layout: &Layout) {
        if self.has_failed {
            return tokio::time::sleep(RETRY_AFTER).await;
        }
        loop {
            let is_settling = self.last_new_device.elapsed() < SETTLING;
            tokio::time::sleep(if is_settling {
                POLL_WHILE_SETTLING
            } else {
                POLL
            })
            .await;
            let mut links = self
                .current
                .iter()
                .filter(|link| layout.edges.contains_key(&link.device));
            if links.any(|&link| self.is_in_place(link).is_ok_and(|is_in_place| !is_in_place)) {
                return;
            }
        }
    }

    fn attach_device(&mut self, device: u32, edge: Edge, name: &str) -> anyhow::Result<()> {
        let link = |hook| Link { hook, device };
        let ours: Vec<_> = Hook::ALL
            .iter()
            .filter_map(|&hook| *self.pinned.get(&link(hook))?)
            .collect();
        if ours.is_empty() {
            self.last_new_device = Instant::now();
        }
        // Once shared, always shared: on the way back, two programs would translate one packet.
        let is_shared = edge.has_classic_ingress
            || self.pinned.contains_key(&link(Hook::Early))
            || link(Hook::Ingress)
                .chain()?
                .iter()
                .any(|id| !ours.contains(id));
        self.ensure(link(Hook::Egress), edge, name)?;
        let mut wanted = vec![Hook::Egress];
        let mut rest = if is_shared {
            vec![Hook::Late, Hook::Early]
        } else {
            vec![Hook::Ingress]
        };
        if edge.has_classic_ingress && self.try_optional(link(Hook::Classic), edge, name) {
            rest[0] = Hook::Classic;
        }
        for hook in rest {
            self.ensure(link(hook), edge, name)?;
            wanted.push(hook);
        }
        if edge.xdp && self.try_optional(link(Hook::Xdp), edge, name) {
            wanted.push(Hook::Xdp);
        }
        let unwanted = Hook::ALL.into_iter().filter(|hook| !wanted.contains(hook));
        unwanted.map(link).try_for_each(|link| self.detach(link))
    }

    /// For the hooks that shunt can do without. Says whether the link is attached.
    fn try_optional(&mut self, link: Link, edge: Edge, name: &str) -> bool {
        if self.refused.contains(&link) {
            return false;
        }
        let Err(error) = self.ensure(link, edge, name) else {
            return true;
        };
        if link.hook == Hook::Xdp {
            warn!(
                device = name,
                "no native XDP, so tc does all the work here: {error:#}"
            );
        } else {
            warn!(
                device = name,
                "cannot go behind the classic tc filters, which will see backends in place of frontends: {error:#}"
            );
        }
        self.refused.insert(link);
        false
    }

    fn ensure(&mut self, link: Link, edge: Edge, name: &str) -> anyhow::Result<()> {
        if !self.current.contains(&link) {
            link.attach(&self.pins, &mut lock(&self.programs), edge.framing)?;
            self.note_attached(link)?;
            debug!(device = name, hook = ?link.hook, "attached");
        }
        if !self.is_in_place(link)? {
            link.move_to_its_end(&self.pins, &mut lock(&self.programs), edge.framing)?;
            self.note_attached(link)?;
            info!(device = name, hook = ?link.hook, "put a program back in its place");
        }
        Ok(())
    }

    fn note_attached(&mut self, link: Link) -> anyhow::Result<()> {
        self.pinned
            .insert(link, link.id(&self.pins).context("reading a link")?);
        self.current.insert(link);
        Ok(())
    }

    fn is_in_place(&self, link: Link) -> anyhow::Result<bool> {
        let Some(&Some(id)) = self.pinned.get(&link).filter(|_| link.hook != Hook::Xdp) else {
            return Ok(true);
        };
        let chain = link.chain()?;
        Ok(match link.hook {
            Hook::Ingress => chain == [id],
            hook if hook.leads() => chain.first() == Some(&id),
            _ => chain.last() == Some(&id),
        })
    }

    fn detach(&mut self, link: Link) -> anyhow::Result<()> {
        if self.pinned.contains_key(&link) {
            debug!(%link, "detaching");
            self.current.remove(&link);
            link.detach(&self.pins)?;
            self.pinned.remove(&link);
        }
        Ok(())
    }

    /// Sets `xdp` on the devices that can send from XDP, and says whether there are any.
    pub fn mark_xdp_senders(&mut self, layout: &mut Layout, topology: &Topology) -> bool {
        let is_wanted = |link: &&Link| {
            link.hook == Hook::Xdp && layout.edges.get(&link.device).is_some_and(|edge| edge.xdp)
        };
        let mut senders = BTreeMap::new();
        for &Link { device, .. } in self.pinned.keys().filter(is_wanted) {
            let can_send = xdp_features::can_send(device).unwrap_or_else(|error| {
                debug!(device, "reading a device's XDP features: {error:#}");
                false
            });
            layout
                .devices
                .entry(device)
                .and_modify(|device| device.xdp = can_send);
            senders.insert(device, can_send);
            match (
                self.xdp_senders.get(&device) == Some(&can_send),
                can_send,
                topology.name_of(device),
            ) {
                (true, ..) => {}
                (false, true, device) => info!(device, "XDP forwards here"),
                (false, false, device) => warn!(
                    device,
                    "the device cannot send from XDP, so tc does all the work here; a veth needs GRO on its peer"
                ),
            }
        }
        self.xdp_senders = senders;
        !self.xdp_senders.is_empty()
    }
}

fn lock(programs: &Mutex<Programs>) -> MutexGuard<'_, Programs> {
    // A thread that panics ends the agent, and leaves the programs whole.
    programs.lock().unwrap_or_else(PoisonError::into_inner)
}

fn is_present(device: u32) -> bool {
    nix::net::if_::if_indextoname(device).is_ok_and(|name| !name.is_empty())
}
