//! The command line. Flags that kube-proxy has too are spelled as it spells them.

use std::{
    net::{IpAddr, SocketAddr},
    path::PathBuf,
};

use anyhow::{Context, bail, ensure};
use clap::Parser;
use ipnet::IpNet;

/// Serves Kubernetes Services on this node with tc and XDP programs, in place of kube-proxy.
#[derive(Debug, Parser)]
#[command(name = "shunt", version, args_override_self = true)]
pub struct Options {
    /// How to reach the API server [default: the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,

    /// Take Services from this YAML or JSON file or folder, in place of an API server
    #[arg(long, value_name = "PATH", conflicts_with = "kubeconfig")]
    pub manifests: Option<PathBuf>,

    /// The name of this Node [default: the hostname]
    #[arg(long, value_name = "NAME")]
    hostname_override: Option<String>,

    /// The cluster's pod range, one per IP family, with a comma between. Other clients of a
    /// ClusterIP are masqueraded
    #[arg(long, value_name = "CIDRS", default_value = "", hide_default_value = true, value_parser = pod_ranges)]
    pub cluster_cidr: PodRanges,

    /// Forward with XDP on uplinks, and short-cut established flows. Such packets skip the node's
    /// firewall, traffic shaping and other tc programs
    #[arg(long)]
    pub accelerate: bool,

    /// Where /healthz listens
    #[arg(long, value_name = "IP:PORT", default_value = "0.0.0.0:10256", value_parser = bind_address::<10256>)]
    pub healthz_bind_address: SocketAddr,

    /// Where /metrics listens
    #[arg(long, value_name = "IP:PORT", default_value = "127.0.0.1:10249", value_parser = bind_address::<10249>)]
    pub metrics_bind_address: SocketAddr,

    /// Only 0, which leaves the conntrack limit alone
    #[arg(long, value_name = "0", allow_negative_numbers = true, value_parser = leave_alone)]
    conntrack_max_per_core: Option<()>,

    /// Only 0, which leaves the OOM score alone
    #[arg(long, value_name = "0", allow_negative_numbers = true, value_parser = leave_alone)]
    oom_score_adj: Option<()>,

    /// How much to log: 2 adds every change, 4 every new flow
    #[arg(short = 'v', long = "v", value_name = "LEVEL", default_value_t = 0)]
    verbosity: u8,

    /// Detach every program, remove every pin, and exit
    #[arg(long)]
    pub cleanup: bool,
}

/// At most one range per IP family.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct PodRanges(pub Vec<IpNet>);

impl Options {
    /// Trimmed and in lower case, as kubelet registers it.
    pub fn node_name(&self) -> anyhow::Result<String> {
        let name = match self.hostname_override.as_deref() {
            Some(name) if !name.is_empty() => name.to_owned(),
            _ => nix::unistd::gethostname()
                .context("reading the hostname")?
                .to_string_lossy()
                .into_owned(),
        };
        ensure!(
            !name.trim().is_empty(),
            "the node's name is blank; set --hostname-override"
        );
        Ok(name.trim().to_lowercase())
    }

    pub fn logs_flows(&self) -> bool {
        self.verbosity >= 4
    }

    pub fn log_filter(&self) -> String {
        // A target matches by prefix, so `shunt` covers the kernel programs' `shunt_bpf` too.
        let level = if self.verbosity >= 2 { "debug" } else { "info" };
        format!("warn,shunt={level},{}", crate::source::api::QUIET_KUBE)
    }
}

fn pod_ranges(text: &str) -> anyhow::Result<PodRanges> {
    let mut ranges: Vec<IpNet> = Vec::new();
    for part in text
        .split(',')
        .map(str::trim)
        .filter(|part| !part.is_empty())
    {
        let range = part
            .parse::<IpNet>()
            .ok()
            .with_context(|| format!("{part:?} is not a CIDR such as 10.244.0.0/16"))?;
        if let Some(other) = ranges
            .iter()
            .find(|other| other.addr().is_ipv4() == range.addr().is_ipv4())
        {
            bail!("{other} and {range} are of one IP family; give one range for each");
        }
        ranges.push(range.trunc());
    }
    Ok(PodRanges(ranges))
}

fn bind_address<const DEFAULT_PORT: u16>(text: &str) -> anyhow::Result<SocketAddr> {
    let without_port = || {
        text.parse::<IpAddr>()
            .map(|address| (address, DEFAULT_PORT).into())
    };
    text.parse()
        .or_else(|_| without_port())
        .ok()
        .context("expected an IP address, with or without a port")
}

fn leave_alone(text: &str) -> anyhow::Result<()> {
    ensure!(
        text.parse() == Ok(0),
        "shunt does not change this setting, so it takes only 0"
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(arguments: &str) -> Result<Options, String> {
        Options::try_parse_from(["shunt"].into_iter().chain(arguments.split(' ')))
            .map_err(|error| error.to_string())
    }

    #[test]
    fn kube_proxys_spellings_are_taken() {
        let options = parse(
            "--kubeconfig=/k --hostname-override=Node-1 --cluster-cidr=10.244.1.1/16,fd00::/56 \
             --conntrack-max-per-core=0 --oom-score-adj 0 --v=2 --metrics-bind-address=::",
        )
        .unwrap();
        assert_eq!(options.node_name().unwrap(), "node-1");
        assert_eq!(
            options.cluster_cidr.0,
            [
                "10.244.0.0/16".parse::<IpNet>().unwrap(),
                "fd00::/56".parse().unwrap()
            ]
        );
        assert_eq!(options.metrics_bind_address.to_string(), "[::]:10249");
        assert_eq!(options.healthz_bind_address.to_string(), "0.0.0.0:10256");
    }

    #[test]
    fn a_wrong_value_is_refused_with_its_cause() {
        for (arguments, cause) in [
            ("--cluster-cidr=10.244.0.0", "is not a CIDR"),
            (
                "--cluster-cidr=10.0.0.0/8,172.16.0.0/12",
                "of one IP family",
            ),
            ("--conntrack-max-per-core=32768", "takes only 0"),
            ("--oom-score-adj -999", "takes only 0"),
            (
                "--healthz-bind-address=localhost:1",
                "expected an IP address",
            ),
            ("--kubeconfig=a --manifests=b", "cannot be used with"),
        ] {
            let error = parse(arguments).unwrap_err();
            assert!(error.contains(cause), "{arguments}: {error}");
        }
    }
}
