//! One pipeline per hook, and the ways off the stack's path that they share.

mod deliver;
pub mod egress;
pub mod errand;
pub mod handover;
pub mod hops;
pub mod ingress;
pub mod ipsec;
mod probe;
mod refuse;
pub mod shared;
mod short_cut;
pub mod socket;
pub mod xdp;

/// Calls a function that is generic over the IP family, by a frame's ether type.
macro_rules! by_family {
    ($ether_type:expr, $function:ident($($argument:expr),*), else $other:expr) => {{
        use proxy_common::{Ipv4, Ipv6};
        use crate::{kernel::maps::scratch, packet::Family};
        match $ether_type {
            Ipv4::ETHER_TYPE if let Some(scratch) = scratch::<Ipv4>() => $function(scratch, $($argument),*),
            Ipv6::ETHER_TYPE if let Some(scratch) = scratch::<Ipv6>() => $function(scratch, $($argument),*),
            _ => $other,
        }
    }};
}
use by_family;
