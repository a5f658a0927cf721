//! The three ways to write a firewall.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use anyhow::Result;
use shunt_lab::{Dual, Family, Host};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tool {
    Nftables,
    IptablesNft,
    IptablesLegacy,
}

impl Tool {
    pub const IPTABLES: [Self; 2] = [Self::IptablesNft, Self::IptablesLegacy];

    /// The program that writes the rules of `family`.
    pub fn program(self, family: Family) -> String {
        let iptables = Dual {
            v4: "iptables",
            v6: "ip6tables",
        }[family];
        match self {
            Self::Nftables => "nft".into(),
            Self::IptablesNft => format!("{iptables}-nft"),
            Self::IptablesLegacy => format!("{iptables}-legacy"),
        }
    }

    /// Runs `check` while the iptables rule that `describe` gives in each family is first in `chain`.
    pub fn with_rule(
        self,
        node: &Host,
        (table, chain): (&str, &str),
        describe: impl Fn(Family) -> Vec<String>,
        check: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let change = |action| {
            for family in Family::ALL {
                for rule in describe(family) {
                    let program = self.program(family);
                    node.run(&format!("{program} -w -t {table} {action} {chain} {rule}"))?;
                }
            }
            anyhow::Ok(())
        };
        change("-I")?;
        let checked = check().map_err(|error| {
            let rules = describe(Family::V4);
            error.context(format!("{self:?}, {table} {chain}: {rules:?}"))
        });
        change("-D").and(checked)
    }
}

/// The word before `saddr` and `daddr` in nftables.
pub fn nft_family(family: Family) -> &'static str {
    Dual {
        v4: "ip",
        v6: "ip6",
    }[family]
}

/// One of many scattered addresses that nobody in the lab has, to fill a set with.
pub fn stranger(number: u16, family: Family) -> IpAddr {
    match family {
        Family::V4 => Ipv4Addr::from_bits(0x6440_0000 + 3 * u32::from(number)).into(),
        Family::V6 => Ipv6Addr::new(0x2001, 0xdb8, 0x64, 0, 0, 0, number, 1).into(),
    }
}
