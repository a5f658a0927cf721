//! The modes of kube-proxy.

/// The mode of kube-proxy to behave as, where its modes differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum ProxyMode {
    #[value(alias = "")]
    Iptables,
    Ipvs,
    Nftables,
}

impl ProxyMode {
    /// Whether an address in a ServiceCIDR that no Service has is dropped.
    pub fn guards_service_cidrs(self) -> bool {
        self == Self::Nftables
    }
}
