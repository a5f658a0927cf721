//! The routing rules that lead to our two tables.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::Context;
use futures::TryStreamExt;
use rtnetlink::{
    Handle, IpVersion,
    packet_route::{
        AddressFamily,
        route::RouteProtocol,
        rule::{RuleAction, RuleAttribute, RuleMessage, RulePortRange},
    },
};

use crate::plan::IpFamily;

pub const CLUSTER_IP_TABLE: u32 = 21320;
/// It holds only a default route.
pub const PORT_TABLE: u32 = 21321;
/// Ahead of the rules that CNIs add.
const PRIORITY: u32 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rule {
    ClusterIps(IpFamily),
    /// An address, an IP protocol number and a port.
    Port(IpAddr, u8, u16),
}

/// Adds and removes until exactly these lead to our tables.
pub async fn set_rules(requests: &Handle, wanted: &BTreeSet<Rule>) -> anyhow::Result<()> {
    let mut present = BTreeSet::new();
    for (version, family) in [(IpVersion::V4, IpFamily::V4), (IpVersion::V6, IpFamily::V6)] {
        let mut request = requests.rule().get(version);
        // A strict dump takes nothing but the family.
        let header = &mut request.message_mut().header;
        (header.table, header.action) = (0, RuleAction::Unspec);
        // A kernel without IPv6 answers with the other family's rules, or with an error.
        let rules: Vec<_> = request.execute().try_collect().await.unwrap_or_default();
        present.extend(
            rules
                .iter()
                .filter(|rule| rule.header.family == address_family(family))
                .filter_map(|rule| Rule::read(rule, family)),
        );
    }
    for rule in wanted.difference(&present) {
        let mut request = requests.rule().add();
        *request.message_mut() = rule.message();
        request
            .execute()
            .await
            .with_context(|| format!("adding the rule for {rule:?}"))?;
    }
    for rule in present.difference(wanted) {
        requests
            .rule()
            .del(rule.message())
            .execute()
            .await
            .with_context(|| format!("removing the rule for {rule:?}"))?;
    }
    Ok(())
}

impl Rule {
    fn message(self) -> RuleMessage {
        let mut message = RuleMessage::default();
        message.header.action = RuleAction::ToTable;
        // systemd-networkd removes foreign rules, but for the kernel's.
        message.attributes = vec![
            RuleAttribute::Priority(PRIORITY),
            RuleAttribute::Protocol(RouteProtocol::Kernel),
        ];
        match self {
            Self::ClusterIps(family) => {
                message.header.family = address_family(family);
                message
                    .attributes
                    .push(RuleAttribute::Table(CLUSTER_IP_TABLE));
            }
            Self::Port(address, protocol, port) => {
                message.header.family = address_family(IpFamily::of(address));
                message.header.dst_len = ipnet::IpNet::from(address).prefix_len();
                message.attributes.extend([
                    RuleAttribute::Table(PORT_TABLE),
                    // A forwarded packet has its backend by now, which may have the same address and port.
                    RuleAttribute::Iifname("lo".into()),
                    RuleAttribute::Destination(address),
                    RuleAttribute::IpProtocol(protocol.into()),
                    RuleAttribute::DestinationPortRange(RulePortRange {
                        start: port,
                        end: port,
                    }),
                ]);
            }
        }
        message
    }

    /// `None` for someone else's.
    fn read(message: &RuleMessage, family: IpFamily) -> Option<Self> {
        let (mut table, mut address, mut protocol, mut port) = (0, None, None, None);
        for attribute in &message.attributes {
            match *attribute {
                RuleAttribute::Table(id) => table = id,
                RuleAttribute::Destination(destination) => address = Some(destination),
                RuleAttribute::IpProtocol(number) => protocol = Some(number.into()),
                RuleAttribute::DestinationPortRange(range) => port = Some(range.start),
                _ => {}
            }
        }
        match table {
            CLUSTER_IP_TABLE => Some(Self::ClusterIps(family)),
            PORT_TABLE => Some(Self::Port(address?, protocol?, port?)),
            _ => None,
        }
    }
}

fn address_family(family: IpFamily) -> AddressFamily {
    match family {
        IpFamily::V4 => AddressFamily::Inet,
        IpFamily::V6 => AddressFamily::Inet6,
    }
}
