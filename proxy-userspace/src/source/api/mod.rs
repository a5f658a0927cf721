//! Services, EndpointSlices and this node's Node, from the API server.

mod error_log;
mod watch;

use std::path::Path;

use anyhow::{Context, ensure};
use k8s_openapi::api::{
    core::v1::{Node, Service},
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, Client, Config,
    config::{KubeConfigOptions, Kubeconfig},
    runtime::watcher,
};
use tokio::sync::mpsc::Sender;
use tracing::info;

use self::watch::follow;
use super::{
    strip::{HEADLESS_LABEL, PROXY_NAME_LABEL},
    text::OneLine,
};
use crate::model::Event;

/// Checks the configuration, and returns a future that feeds `events` until their receiver is
/// dropped. Without a `kubeconfig` it uses the pod's service account, never `~/.kube/config`.
///
/// An API server that cannot be reached is not an error: the future keeps trying.
pub async fn start(
    kubeconfig: Option<&Path>,
    node_name: &str,
    events: Sender<Event>,
) -> anyhow::Result<impl Future<Output = ()> + Send + use<>> {
    // These characters would change the meaning of the field selector.
    ensure!(
        !node_name.is_empty() && !node_name.contains([',', '=', '!', '\\']),
        "{node_name:?} cannot be the name of a Node; set --hostname-override"
    );
    let config = match kubeconfig {
        Some(path) => read_kubeconfig(path)
            .await
            .with_context(|| format!("cannot use the kubeconfig {}", OneLine(path.display())))?,
        None => Config::incluster()
            .context("found no in-cluster configuration; pass --kubeconfig or --manifests")?,
    };
    let server = config.cluster_url.clone();
    let client = Client::try_from(config).context("cannot set up the API server's client")?;
    info!(%server, "watching the API server");

    let without = |label| watcher::Config::default().labels(&format!("!{label}"));
    let services = without(PROXY_NAME_LABEL);
    let slices = without(HEADLESS_LABEL);
    let own_node = watcher::Config::default().fields(&format!("metadata.name={node_name}"));
    Ok(async move {
        tokio::select! {
            () = follow(Api::<Service>::all(client.clone()), services, &events) => {}
            () = follow(Api::<EndpointSlice>::all(client.clone()), slices, &events) => {}
            () = follow(Api::<Node>::all(client), own_node, &events) => {}
            () = events.closed() => {}
        }
    })
}

async fn read_kubeconfig(path: &Path) -> anyhow::Result<Config> {
    let kubeconfig = Kubeconfig::read_from(path)?;
    Ok(Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?)
}
