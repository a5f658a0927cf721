//! From the real kube-proxy to shunt and back, on the first node. `cargo xtask e2e` does it with pods.

mod drain;
mod round_trip;
mod takeover;

use std::process::Output;

use anyhow::{Context, Result, ensure};
use nix::sys::signal::Signal;
use shunt_lab::cases::{Clients, Dial, OpenFlow, check_all, expect_backend, pod_server};
use shunt_lab::{
    Agent, Host, Lab, Metrics, Network, Node, Process, Protocol, Proxy, Server, Service, Source,
    eventually, paths,
};

struct Stage<'a> {
    lab: &'a Lab,
    node: &'a Node,
    clients: Clients<'a>,
    /// On the first node, and on the second.
    near: Server,
    far: Server,
    /// Backed by `far` at first.
    service: Service,
}

impl Stage<'_> {
    fn run(
        network: Network,
        source: Source,
        body: impl FnOnce(&Stage) -> Result<()>,
    ) -> Result<()> {
        Lab::run(network, source, |lab| {
            let (near, far) = (pod_server(lab, 0, "near")?, pod_server(lab, 1, "far")?);
            let service = lab.service("web").backed_by(&[&far]);
            lab.apply([&service])?;
            body(&Stage {
                lab,
                node: &lab.nodes[0],
                clients: Clients::new(lab)?,
                near,
                far,
                service,
            })
        })
    }

    /// With a log of its own, since two proxies run at once. Their ports say nothing of which is up.
    fn spawn(&self, proxy: Proxy, flags: &[&str]) -> Result<Process> {
        let mut command = self.lab.proxy_command(self.node, proxy)?;
        if proxy.is_shunt() {
            Ok(Agent::spawn(self.node, proxy, command.args(flags))?.process)
        } else {
            Process::start(&self.node.host, "kube-proxy", command.args(flags))
        }
    }

    fn start_shunt(&self, proxy: Proxy, flags: &[&str]) -> Result<Process> {
        let mut shunt = self.spawn(proxy, flags)?;
        shunt.wait_for_log(" serving ")?;
        Ok(shunt)
    }

    fn start_kube_proxy(&self, mode: Proxy) -> Result<Process> {
        let kube_proxy = self.spawn(mode, &[])?;
        // A SYN ahead of its rules would leave a conntrack entry without NAT, for a later one to meet.
        eventually("kube-proxy has synced", || {
            Metrics::fetch(&self.node.host)?.expect_kube_proxy_synced()
        })?;
        self.clients.wait_for(&self.service, &self.far)?;
        Ok(kube_proxy)
    }

    /// What the Job of `move-node.sh` does.
    fn remove_kube_proxy(&self, kube_proxy: Process) -> Result<()> {
        kube_proxy.stop(Signal::SIGTERM)?;
        self.node.host.run("kube-proxy --cleanup")?;
        let rules = self.node.host.run("nft list ruleset")?;
        ensure!(
            !rules.contains("KUBE-SERVICES") && !rules.contains("kube-proxy"),
            "{rules}"
        );
        Ok(())
    }

    /// Returns its log.
    fn wait_for_flows(&self, deadline: &str) -> Result<String> {
        let mut command = Host::command(paths::shunt_binary()?);
        command.args(["wait-for-flows", "--deadline", deadline]);
        let Output { status, stderr, .. } = self.node.host.output(&mut command, "")?;
        let log = String::from_utf8(stderr)?;
        ensure!(status.success(), "{log}");
        Ok(log)
    }

    fn open(&self, protocol: Protocol, server: &Server) -> Result<Vec<OpenFlow>> {
        (self.clients).open_all(Dial::over(protocol), &self.service, server)
    }

    /// Waits until new flows reach `server`.
    fn move_to(&self, server: &Server) -> Result<()> {
        self.lab.apply([&self.service.backed_by(&[server])])?;
        self.clients.wait_for(&self.service, server)
    }
}

fn expect_all(what: &str, flows: &[OpenFlow], server: &Server) -> Result<()> {
    check_all(flows, |open| expect_backend(&open.flow, server)).context(what.to_owned())
}

/// A datagram on its way when its conntrack entry goes is lost, under kube-proxy too.
fn wait_for_all(what: &str, flows: &[OpenFlow], server: &Server) -> Result<()> {
    eventually(what, || expect_all(what, flows, server))
}
