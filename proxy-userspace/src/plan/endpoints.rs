//! Which endpoints stand behind one Service port, and which of them get traffic.

use std::net::SocketAddr;

use super::{Backend, IpFamily};
use crate::model::{Endpoint, EndpointSlice, ServicePort};

/// The endpoints of one Service port in one family, from all slices. Sorted, each address once.
pub(super) struct PortEndpoints<'a>(Vec<Candidate<'a>>);

struct Candidate<'a> {
    backend: Backend,
    endpoint: &'a Endpoint,
}

impl<'a> PortEndpoints<'a> {
    pub(super) fn gather(
        port: &ServicePort,
        family: IpFamily,
        slices: &[&'a EndpointSlice],
        node_name: &str,
    ) -> Self {
        let mut candidates = Vec::new();
        for slice in slices {
            for target in slice.ports.iter().filter(|target| target.serves(port)) {
                let in_family = |endpoint: &&Endpoint| IpFamily::of(endpoint.address) == family;
                for endpoint in slice.endpoints.iter().filter(in_family) {
                    let backend = Backend {
                        address: SocketAddr::new(endpoint.address, target.port),
                        local: endpoint.node_name.as_deref() == Some(node_name),
                    };
                    candidates.push(Candidate { backend, endpoint });
                }
            }
        }
        // A new pod can take the address of one that is still terminating; the new one counts.
        // The later keys only make the choice independent of the order of slices.
        candidates.sort_unstable_by_key(|Candidate { backend, endpoint }| {
            (
                backend.address,
                endpoint.terminating,
                !endpoint.ready,
                !endpoint.serving,
                !backend.local,
            )
        });
        candidates.dedup_by_key(|candidate| candidate.backend.address);
        Self(candidates)
    }

    /// The ready endpoints or, failing those, the ones that still serve while they terminate.
    pub(super) fn for_new_flows(&self) -> Vec<Backend> {
        let ready: Vec<_> = self.matching(|endpoint| endpoint.ready).collect();
        if !ready.is_empty() {
            return ready;
        }
        self.matching(|endpoint| endpoint.serving && endpoint.terminating)
            .collect()
    }

    /// Ready endpoints count even if they claim not to serve, as under
    /// `publishNotReadyAddresses`: a flow must be able to stay where it was just sent.
    pub(super) fn for_open_flows(&self) -> Vec<SocketAddr> {
        self.matching(|endpoint| endpoint.ready || endpoint.serving)
            .map(|backend| backend.address)
            .collect()
    }

    fn matching(&self, wanted: fn(&Endpoint) -> bool) -> impl Iterator<Item = Backend> {
        self.0
            .iter()
            .filter(move |candidate| wanted(candidate.endpoint))
            .map(|candidate| candidate.backend)
    }
}
