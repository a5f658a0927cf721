//! Attaching the programs to devices, by links that are pinned to outlive the agent.

use std::{fmt, fs, path::PathBuf};

use anyhow::Context;
use aya::programs::{
    LinkOrder, TcAttachType, XdpMode,
    links::{FdLink, PinnedLink},
    tc::TcAttachOptions,
};

use super::{Pins, Programs, syscall};

/// In the order of attaching: replies must be restored before any request is translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Egress,
    Ingress,
    Xdp,
}

impl Hook {
    fn name(self) -> &'static str {
        match self {
            Self::Egress => "egress",
            Self::Ingress => "ingress",
            Self::Xdp => "xdp",
        }
    }
}

/// What a device's packets begin with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    Ip,
}

/// One hook of one device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Link {
    pub hook: Hook,
    pub device: u32,
}

/// The name of the link's pin.
impl fmt::Display for Link {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}-{}", self.device, self.hook.name())
    }
}

impl Link {
    /// The links that have a pin, in the order of detaching.
    pub fn pinned(pins: &Pins) -> anyhow::Result<Vec<Self>> {
        let mut links = Vec::new();
        for entry in fs::read_dir(pins.links_folder()).context("listing the pinned links")? {
            links.extend(entry?.file_name().to_str().and_then(Self::from_pin_name));
        }
        links.sort_by(|left, right| right.cmp(left));
        Ok(links)
    }

    fn from_pin_name(name: &str) -> Option<Self> {
        let (device, hook) = name.split_once('-')?;
        let hook = [Hook::Egress, Hook::Ingress, Hook::Xdp]
            .into_iter()
            .find(|known| known.name() == hook)?;
        Some(Self {
            hook,
            device: device.parse().ok()?,
        })
    }

    fn pin(self, pins: &Pins) -> PathBuf {
        pins.links_folder().join(self.to_string())
    }

    /// Puts this build's program on the hook. One that is pinned there is replaced in one step.
    pub fn attach(
        self,
        pins: &Pins,
        programs: &mut Programs,
        framing: Framing,
    ) -> anyhow::Result<()> {
        let pin = self.pin(pins);
        // Before the pin is touched: a program that does not load must leave the old one serving.
        let mut program = Attachable::load(programs, self.hook, framing)?;
        if pin.try_exists()? {
            match program.replace(PinnedLink::from_pin(&pin)?.into()) {
                Ok(()) => return Ok(()),
                // Its device is gone, or someone detached it.
                Err(error) => tracing::debug!(link = %self, "attaching afresh: {error:#}"),
            }
            self.detach(pins)?;
        }
        program.attach(self)?.pin(pin)?;
        Ok(())
    }

    pub fn detach(self, pins: &Pins) -> anyhow::Result<()> {
        let pin = self.pin(pins);
        syscall::detach_pinned_link(&pin)
            .and_then(|()| fs::remove_file(&pin))
            .with_context(|| format!("detaching {}", pin.display()))
    }
}

enum Attachable<'a> {
    Tc(&'a mut aya::programs::SchedClassifier),
    Xdp(&'a mut aya::programs::Xdp),
}

impl<'a> Attachable<'a> {
    fn load(programs: &'a mut Programs, hook: Hook, framing: Framing) -> anyhow::Result<Self> {
        let name = match (hook, framing) {
            (Hook::Xdp, _) => return programs.xdp().map(Self::Xdp),
            (Hook::Ingress, Framing::Ethernet) => "shunt_ingress",
            (Hook::Egress, Framing::Ethernet) => "shunt_egress",
            (Hook::Ingress, Framing::Ip) => "shunt_ip_in",
            (Hook::Egress, Framing::Ip) => "shunt_ip_out",
        };
        programs.classifier(name).map(Self::Tc)
    }

    /// The pin keeps the link, so our descriptor of it is dropped.
    fn replace(&mut self, link: FdLink) -> anyhow::Result<()> {
        match self {
            Self::Tc(program) => {
                let id = program.attach_to_link(link.try_into()?)?;
                drop(program.take_link(id)?);
            }
            Self::Xdp(program) => {
                let id = program.attach_to_link(link.try_into()?)?;
                drop(program.take_link(id)?);
            }
        }
        Ok(())
    }

    fn attach(&mut self, link: Link) -> anyhow::Result<FdLink> {
        match self {
            Self::Tc(program) => {
                // Other programs then see the frontend in both directions, as under kube-proxy.
                let (direction, order) = match link.hook {
                    Hook::Egress => (TcAttachType::Egress, LinkOrder::first()),
                    _ => (TcAttachType::Ingress, LinkOrder::last()),
                };
                let name = nix::net::if_::if_indextoname(link.device)?;
                let id = program.attach_with_options(
                    name.to_str()?,
                    direction,
                    TcAttachOptions::TcxOrder(order),
                )?;
                Ok(program.take_link(id)?.try_into()?)
            }
            Self::Xdp(program) => {
                let id = program.attach_to_if_index(link.device, XdpMode::Driver)?;
                Ok(program.take_link(id)?.try_into()?)
            }
        }
    }
}
