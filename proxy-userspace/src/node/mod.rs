//! Following the node's devices and addresses, and keeping the programs attached to them.

mod channels;
mod config;
mod layout;
mod netlink;
mod topology;
mod xdp_features;

use std::{
    collections::BTreeSet,
    fs,
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    time::Duration,
};

use anyhow::{Context, anyhow};
use proxy_common::PortPool;

use tracing::{debug, info, warn};

pub use self::{
    channels::{Destination, DestinationChange, NodeHandle, NodeInbox, NodeObject, channels},
    config::{NodeConfig, NodePortAddresses, PodDetection},
};
use self::{layout::Layout, netlink::Netlink};
use crate::dataplane::{Hook, Link, NodeMaps, Pins, Programs};

/// Not every change has an event: IPv4 routes go silently with their device.
const REREAD_EVERY: Duration = Duration::from_secs(30);
const RETRY_AFTER: Duration = Duration::from_secs(1);

/// The unprivileged ports. Ephemeral ones and the usual NodePorts are the last resort.
pub fn source_ports() -> anyhow::Result<PortPool> {
    const USUAL_NODE_PORTS: RangeInclusive<u16> = 30000..=32767;
    const SYSCTL: &str = "/proc/sys/net/ipv4/ip_local_port_range";
    let text = fs::read_to_string(SYSCTL).with_context(|| format!("reading {SYSCTL}"))?;
    let bounds = text
        .split_whitespace()
        .map(str::parse)
        .collect::<Result<Vec<u16>, _>>()?;
    let avoid = || {
        bounds
            .iter()
            .chain([USUAL_NODE_PORTS.start(), USUAL_NODE_PORTS.end()])
            .copied()
    };
    Ok(PortPool::new(
        &(1024..=u16::MAX),
        &(avoid().min().unwrap_or(0)..=avoid().max().unwrap_or(0)),
    ))
}

pub struct Node {
    pins: Arc<Pins>,
    programs: Arc<Mutex<Programs>>,
    accelerate: bool,
    netlink: Netlink,
    maps: NodeMaps,
    inbox: NodeInbox,
    /// Links that run this build's programs.
    attached: BTreeSet<Link>,
    /// Uplinks that were named in the log for going without XDP. Trying again would reset their queues.
    without_xdp: BTreeSet<u32>,
}

impl Node {
    /// Attaches to the devices that are there now.
    pub async fn start(
        pins: Arc<Pins>,
        programs: Arc<Mutex<Programs>>,
        config: NodeConfig,
        inbox: NodeInbox,
    ) -> anyhow::Result<Self> {
        let ranges = if let PodDetection::ClusterCidr(ranges) = &config.pods {
            &ranges[..]
        } else {
            &[]
        };
        crate::dataplane::write_settings(&pins, ranges, source_ports()?)?;
        let mut node = Self {
            maps: NodeMaps::open(&pins)?,
            netlink: Netlink::connect().await?,
            pins,
            programs,
            accelerate: config.accelerate,
            inbox,
            attached: BTreeSet::new(),
            without_xdp: BTreeSet::new(),
        };
        node.reconcile()?;
        Ok(node)
    }

    /// Ends only if netlink fails.
    pub async fn follow(mut self) -> anyhow::Result<()> {
        let mut wait = REREAD_EVERY;
        loop {
            tokio::select! {
                changed = self.netlink.changed() => changed?,
                Ok(()) = self.inbox.object.changed() => {}
                () = tokio::time::sleep(wait) => self.netlink.mark_stale(),
            }
            self.netlink.catch_up().await?;
            wait = match self.reconcile() {
                Ok(()) => REREAD_EVERY,
                Err(error) => {
                    warn!("{error:#}; trying again");
                    RETRY_AFTER
                }
            };
        }
    }

    /// Does all that it can, and returns the first failure.
    fn reconcile(&mut self) -> anyhow::Result<()> {
        let mut layout = Layout::of(
            self.netlink.topology(),
            &self
                .inbox
                .object
                .borrow_and_update()
                .clone()
                .unwrap_or_default()
                .addresses,
            self.accelerate,
        );
        self.without_xdp.retain(|&device| {
            layout.links.contains_key(&Link {
                hook: Hook::Xdp,
                device,
            })
        });
        self.attached.retain(|link| layout.links.contains_key(link));
        self.write_devices(&mut layout)?;
        self.maps.set_addresses(&layout.addresses)?;

        let mut result = Ok(());
        for link in Link::pinned(&self.pins)? {
            if !layout.links.contains_key(&link) {
                debug!(%link, "detaching");
                result = result.and(link.detach(&self.pins));
            }
        }
        let had_xdp = self.xdp_devices().count();
        for (&link, &framing) in &layout.links {
            if self.attached.contains(&link)
                || (link.hook == Hook::Xdp && self.without_xdp.contains(&link.device))
            {
                continue;
            }
            let device = self.netlink.topology().name_of(link.device);
            let mut programs = self
                .programs
                .lock()
                .map_err(|_| anyhow!("another thread has panicked"))?;
            match link.attach(&self.pins, &mut programs, framing) {
                Ok(()) => {
                    debug!(device, hook = ?link.hook, "attached");
                    self.attached.insert(link);
                }
                // It went away meanwhile, and the event that says so is on its way.
                Err(_) if !is_present(link.device) => {}
                Err(error) if link.hook == Hook::Xdp => {
                    warn!(
                        device,
                        "no native XDP, so tc does all the work here: {error:#}"
                    );
                    self.without_xdp.insert(link.device);
                }
                Err(error) => {
                    result = result.and(Err(error.context(format!("attaching to {device}"))))
                }
            }
        }
        if self.xdp_devices().count() != had_xdp {
            self.write_devices(&mut layout)?;
            for index in self.xdp_devices() {
                let device = self.netlink.topology().name_of(index);
                if layout.devices.get(&index).is_some_and(|device| device.xdp) {
                    info!(device, "XDP forwards here");
                } else {
                    warn!(
                        device,
                        "the device cannot send from XDP, so tc does all the work here; a veth needs GRO on its peer"
                    );
                }
            }
        }
        result
    }

    fn xdp_devices(&self) -> impl Iterator<Item = u32> {
        self.attached
            .iter()
            .filter(|link| link.hook == Hook::Xdp)
            .map(|link| link.device)
    }

    fn write_devices(&mut self, layout: &mut Layout) -> anyhow::Result<()> {
        for index in self.xdp_devices() {
            if let Some(device) = layout.devices.get_mut(&index) {
                device.xdp = xdp_features::can_send(index).unwrap_or_else(|error| {
                    debug!(index, "reading a device's XDP features: {error:#}");
                    false
                });
            }
        }
        self.maps.set_devices(&layout.devices)
    }
}

fn is_present(device: u32) -> bool {
    nix::net::if_::if_indextoname(device).is_ok_and(|name| !name.is_empty())
}
