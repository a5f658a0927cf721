//! Attaching the programs to devices, by links that are pinned to outlive the agent.

use std::{fmt, fs, path::PathBuf};

use anyhow::Context;
use aya::programs::{
    LinkOrder, SchedClassifier, TcAttachType, Xdp, XdpMode,
    links::{FdLink, PinnedLink},
    tc::TcAttachOptions,
};
use aya_obj::generated::bpf_attach_type;

use super::{Pins, Programs, classic, syscall};

/// In the order of attaching: replies must be restored before any request is translated.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Egress,
    /// On a device whose ingress is ours alone.
    Ingress,
    /// Behind other tcx programs.
    Late,
    /// Behind classic filters, which come after all of tcx.
    Classic,
    /// Ahead of the others, where there is a late or a classic program.
    Early,
    Xdp,
}

impl Hook {
    pub const ALL: [Self; 6] = [
        Self::Egress,
        Self::Ingress,
        Self::Late,
        Self::Classic,
        Self::Early,
        Self::Xdp,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Egress => "egress",
            Self::Ingress => "ingress",
            Self::Late => "late",
            Self::Classic => "classic",
            Self::Early => "early",
            Self::Xdp => "xdp",
        }
    }

    pub fn program(self, framing: Framing) -> String {
        let role = if self == Self::Classic {
            Self::Late
        } else {
            self
        }
        .name();
        format!(
            "shunt_{role}{}",
            if framing == Framing::Ip { "_ip" } else { "" }
        )
    }

    /// Whether the program belongs at the head of its tcx chain, not at its end.
    pub fn leads(self) -> bool {
        matches!(self, Self::Egress | Self::Early)
    }
}

/// What a device's packets begin with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Framing {
    Ethernet,
    Ip,
}

/// The kernel's number for a link. A classic filter has none.
pub type LinkId = Option<u32>;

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
        let hook = Hook::ALL.into_iter().find(|known| known.name() == hook)?;
        Some(Self {
            hook,
            device: device.parse().ok()?,
        })
    }

    fn pin(self, pins: &Pins) -> PathBuf {
        pins.links_folder().join(self.to_string())
    }

    pub fn id(self, pins: &Pins) -> anyhow::Result<LinkId> {
        if self.hook == Hook::Classic {
            return Ok(None);
        }
        Ok(Some(
            FdLink::from(PinnedLink::from_pin(self.pin(pins))?)
                .info()?
                .id(),
        ))
    }

    /// The tcx chain that this link belongs in: ours, and everyone else's.
    pub fn chain(self) -> anyhow::Result<Vec<u32>> {
        let direction = match self.hook {
            Hook::Egress => bpf_attach_type::BPF_TCX_EGRESS,
            _ => bpf_attach_type::BPF_TCX_INGRESS,
        };
        syscall::tcx_chain(self.device, direction).context("listing the device's tc programs")
    }

    /// Puts this build's program on the hook. One that is pinned there is replaced in one step.
    pub fn attach(
        self,
        pins: &Pins,
        programs: &mut Programs,
        framing: Framing,
    ) -> anyhow::Result<()> {
        let pin = self.pin(pins);
        if self.hook == Hook::Classic {
            // A filter cannot be pinned, so a folder says that there is one.
            fs::create_dir_all(&pin)?;
            let attached = classic::attach(
                programs.classifier(&self.hook.program(framing))?,
                self.device,
            );
            return attached.inspect_err(|_| _ = fs::remove_dir(pin));
        }
        // Before the pin is touched: a program that does not load must leave the old one serving.
        let mut program = self.load(programs, framing)?;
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

    /// Puts a pinned tcx link at its end of the chain again. The old one goes only afterwards.
    pub fn move_to_its_end(
        self,
        pins: &Pins,
        programs: &mut Programs,
        framing: Framing,
    ) -> anyhow::Result<()> {
        let link = self.load(programs, framing)?.attach(self).or_else(|_| {
            // A chain takes no program twice, so this needs another copy. Links keep theirs.
            programs.classifier(&self.hook.program(framing))?.unload()?;
            self.load(programs, framing)?.attach(self)
        })?;
        self.detach(pins)?;
        link.pin(self.pin(pins))?;
        Ok(())
    }

    pub fn detach(self, pins: &Pins) -> anyhow::Result<()> {
        let pin = self.pin(pins);
        let detached = if self.hook == Hook::Classic {
            classic::detach(self.device);
            if pin.try_exists()? {
                fs::remove_dir(&pin)
            } else {
                Ok(())
            }
        } else {
            syscall::detach_pinned_link(&pin).and_then(|()| fs::remove_file(&pin))
        };
        detached.with_context(|| format!("detaching {}", pin.display()))
    }

    fn load(self, programs: &mut Programs, framing: Framing) -> anyhow::Result<Attachable<'_>> {
        match self.hook {
            Hook::Xdp => programs.xdp().map(Attachable::Xdp),
            hook => programs
                .classifier(&hook.program(framing))
                .map(Attachable::Tc),
        }
    }
}

enum Attachable<'a> {
    Tc(&'a mut SchedClassifier),
    Xdp(&'a mut Xdp),
}

impl Attachable<'_> {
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
                let direction = if link.hook == Hook::Egress {
                    TcAttachType::Egress
                } else {
                    TcAttachType::Ingress
                };
                let order = if link.hook.leads() {
                    LinkOrder::first()
                } else {
                    LinkOrder::last()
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
