//! IP addresses as Kubernetes reads them.

use std::net::{IpAddr, Ipv4Addr};

/// Unlike the standard parser, this reads leading zeros as decimal, and takes an IPv4-mapped
/// address for IPv4. Older API servers have stored both.
pub(in crate::source) fn parse_ip(text: &str) -> Option<IpAddr> {
    match text.parse::<IpAddr>() {
        Ok(address) => Some(address.to_canonical()),
        Err(_) => parse_zero_padded(text).map(IpAddr::V4),
    }
}

fn parse_zero_padded(text: &str) -> Option<Ipv4Addr> {
    let octet = |part: &str| {
        let digits_only = part.bytes().all(|byte| byte.is_ascii_digit());
        part.parse::<u8>().ok().filter(|_| digits_only)
    };
    let octets: Vec<u8> = text.split('.').map(octet).collect::<Option<_>>()?;
    <[u8; 4]>::try_from(octets).ok().map(Ipv4Addr::from)
}

/// Whether the address names no single host beyond one link. Kubernetes forbids such endpoints.
pub(super) fn is_special(address: IpAddr) -> bool {
    let link_local = match address {
        IpAddr::V4(address) => address.is_link_local(),
        IpAddr::V6(address) => address.is_unicast_link_local(),
    };
    link_local || address.is_unspecified() || address.is_loopback() || address.is_multicast()
}

#[cfg(test)]
mod tests {
    use super::parse_ip;

    #[test]
    fn leading_zeros_are_decimal_and_mapped_addresses_are_ipv4() {
        for text in ["10.0.0.17", "010.000.00.017", "::ffff:10.0.0.17"] {
            assert_eq!(parse_ip(text), Some([10, 0, 0, 17].into()), "{text}");
        }
    }

    #[test]
    fn near_misses_are_not_addresses() {
        for text in [
            "",
            "1.2.3",
            "1.2.3.4.5",
            "1.2.3.256",
            "1.2.3.+4",
            "1.2..4",
            "1.2.3.4/32",
        ] {
            assert_eq!(parse_ip(text), None, "{text}");
        }
    }
}
