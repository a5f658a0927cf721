//! Every client with every backend, by every frontend, protocol and family.

use std::net::IpAddr;

use anyhow::{Result, ensure};

use crate::cases::{Client, Clients, Dial, bulk_payload, check_by_protocol};
use crate::{Exposure, Family, Host, Lab, Network, Protocol, Server, Service};

/// Where a backend is, as seen from the first node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backend {
    LocalPod,
    RemotePod,
    /// The pod that is also a client.
    ClientPod,
    /// A host-network process; for the node as a client, itself.
    LocalHost,
    RemoteHost,
    /// The outside host, which is also a client.
    Outside,
}

pub struct Target {
    pub backend: Backend,
    pub server: Server,
    pub service: Service,
}

#[derive(Clone, Copy, Debug)]
pub struct Case {
    pub backend: Backend,
    pub dial: Dial,
}

/// The clients, and a Service for each kind of backend.
pub struct Matrix<'a> {
    pub clients: Clients<'a>,
    pub targets: Vec<Target>,
    /// What each TCP connection carries both ways.
    pub payload: Vec<u8>,
}

impl<'a> Matrix<'a> {
    /// Makes the pods, starts the servers and applies the Services.
    pub fn new(lab: &'a Lab) -> Result<Self> {
        let clients = Clients::new(lab)?;
        let [local, remote] = &lab.nodes;
        let hosts = [
            (Backend::LocalPod, &local.add_pod("local-pod")?),
            (Backend::RemotePod, &remote.add_pod("remote-pod")?),
            (Backend::ClientPod, &clients.pod),
            (Backend::LocalHost, &local.host),
            (Backend::RemoteHost, &remote.host),
            (Backend::Outside, &lab.outside),
        ];
        let target = |(backend, host): (Backend, &Host)| {
            let server = Server::start(host, 8080)?;
            let service = lab.service(&host.name).backed_by(&[&server]);
            Ok(Target {
                backend,
                server,
                service,
            })
        };
        let targets: Vec<_> = hosts.into_iter().map(target).collect::<Result<_>>()?;
        lab.apply(targets.iter().map(|target| &target.service))?;
        Ok(Self {
            clients,
            targets,
            payload: bulk_payload(),
        })
    }

    pub fn target(&self, backend: Backend) -> &Target {
        let target = self.targets.iter().find(|t| t.backend == backend);
        target.expect("each kind of backend has a target")
    }

    /// Every case that the lab's network can carry.
    pub fn cases(&self) -> impl Iterator<Item = Case> {
        // A VPC has no route to ClusterIPs, and would discard a reply that came from one.
        let is_vpc = self.clients.lab.network == Network::Vpc;
        let unroutable = (Client::Outside, Exposure::ClusterIp);
        let dials = Dial::all().into_iter();
        dials
            .filter(move |dial| !(is_vpc && (dial.client, dial.exposure) == unroutable))
            .flat_map(|dial| {
                let backends = self.targets.iter().map(|target| target.backend);
                backends.map(move |backend| Case { backend, dial })
            })
    }

    pub fn check(&self) -> Result<()> {
        self.check_where(|_| true)
    }

    /// Checks the backend reached, the source that it sees, and a bulk transfer.
    pub fn check_where(&self, wanted: impl Fn(&Case) -> bool) -> Result<()> {
        let cases = self.cases().filter(wanted);
        check_by_protocol(
            cases,
            |case| case.dial.protocol,
            |&case| self.check_case(case),
        )
    }

    fn check_case(&self, case: Case) -> Result<()> {
        let target = self.target(case.backend);
        let flow = self.clients.open(case.dial, &target.service)?;
        let first = flow.ask()?;
        ensure!(first.backend == target.server.name, "reached {first:?}");
        let (seen, expected) = (first.source.ip(), self.expected_source(case));
        ensure!(seen == expected, "the backend saw {seen}, not {expected}");

        if case.dial.protocol == Protocol::Tcp {
            flow.echo(&self.payload)?;
        }
        // An established flow may take another path than its first packets did.
        for _ in 0..3 {
            let later = flow.ask()?;
            ensure!(later == first, "{first:?} became {later:?}");
        }
        Ok(())
    }

    /// kube-proxy's rule: only a pod that dials a ClusterIP keeps its address, unless it reaches
    /// itself. All others get the address of the device by which they leave the node, if they do.
    fn expected_source(&self, Case { backend, dial }: Case) -> IpAddr {
        let (lab, family) = (self.clients.lab, dial.family);
        let (node, own) = (&lab.nodes[0], self.clients.host(dial.client).address);
        let keeps_address = dial.client == Client::Pod && dial.exposure == Exposure::ClusterIp;
        let by_second_uplink =
            (lab.network, dial.client, family) == (Network::Vpc, Client::Pod, Family::V4);
        match backend {
            Backend::LocalHost => own[family],
            Backend::LocalPod | Backend::RemotePod if keeps_address => own[family],
            Backend::RemoteHost | Backend::Outside
                if keeps_address && !masquerades_pods(lab.network, backend, family) =>
            {
                own[family]
            }
            Backend::LocalPod | Backend::ClientPod => node.address_toward_local_pods()[family],
            Backend::RemotePod | Backend::RemoteHost if by_second_uplink => node.second_address(),
            Backend::RemotePod => node.address_toward_remote_pods()[family],
            Backend::RemoteHost | Backend::Outside => node.host.address[family],
        }
    }
}

/// Whether the CNI hides a pod's address from a backend that is no pod.
fn masquerades_pods(network: Network, backend: Backend, family: Family) -> bool {
    match network {
        Network::Routed | Network::Tap | Network::Kata | Network::OpenVswitch => false,
        Network::Vpc => (backend, family) == (Backend::Outside, Family::V4),
        Network::Overlay
        | Network::Bridge { .. }
        | Network::Kind
        | Network::Calico
        | Network::Tunnel
        | Network::WireGuard
        | Network::Ipip => true,
    }
}
