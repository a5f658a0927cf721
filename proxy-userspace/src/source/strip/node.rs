//! Strips a Node.

use std::net::IpAddr;

use k8s_openapi::api::core::v1 as core;

use super::{FlawKind, Flaws, parse_ip};
use crate::model::Node;

/// Keeps the first address of each family, internal addresses before external ones.
pub(in crate::source) fn node(node: &core::Node, flaws: &mut Flaws) -> Node {
    let status = node.status.as_ref();
    let listed = status.and_then(|status| status.addresses.as_deref());
    let mut addresses: Vec<IpAddr> = Vec::new();
    for wanted in ["InternalIP", "ExternalIP"] {
        for (index, entry) in listed.unwrap_or_default().iter().enumerate() {
            if entry.type_ != wanted {
                continue;
            }
            match parse_ip(&entry.address) {
                Some(new) if addresses.iter().any(|old| old.is_ipv4() == new.is_ipv4()) => {}
                Some(new) => addresses.push(new),
                None => flaws.note(
                    format_args!("status.addresses.{index}.address"),
                    FlawKind::BadAddress(entry.address.clone()),
                ),
            }
        }
    }
    Node { addresses }
}
