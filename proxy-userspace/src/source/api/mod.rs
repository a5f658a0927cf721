//! Services, EndpointSlices, ServiceCIDRs and this node's Node from the API server, and Events to it.

mod error_log;
mod kinds;
mod publish;
mod watch;

use std::{future::pending, path::Path};

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::{
    core::v1::{Node, Service},
    discovery::v1::EndpointSlice,
    networking::v1::ServiceCIDR,
};
use kube::{
    Api, Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
    runtime::watcher,
};
use tokio::sync::mpsc::{Receiver, Sender};
use tracing::info;

use self::{publish::publish, watch::follow};
use super::{strip::HEADLESS_LABEL, text::OneLine};
use crate::model::{Event, Notice, ProxyMode};

/// Log filter directives that stop kube from logging every failed attempt. This module reports
/// those failures itself, with their cause and at a bounded rate.
pub const QUIET_KUBE: &str = "kube_client::client::builder=off,kube_runtime::watcher=error";

/// Checks the configuration, and returns a future that feeds `events` until their receiver is
/// dropped, and publishes `notices`.
/// Without a `kubeconfig` it uses the pod's service account, never `~/.kube/config`.
///
/// An API server that cannot be reached is not an error: the future keeps trying.
pub async fn start(
    kubeconfig: Option<&Path>,
    node_name: &str,
    mode: ProxyMode,
    events: Sender<Event>,
    notices: Receiver<Notice>,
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

    let all = watcher::Config::default;
    let slices = all().labels(&format!("!{HEADLESS_LABEL}"));
    let own_node = all().fields(&format!("metadata.name={node_name}"));
    let node_name = node_name.to_owned();
    Ok(async move {
        let optional = async {
            let service_cidrs = async {
                if mode.guards_service_cidrs() {
                    follow(Api::<ServiceCIDR>::all(client.clone()), all(), &events).await;
                }
            };
            tokio::join!(service_cidrs, publish(client.clone(), &node_name, notices));
            // The source goes on without either.
            pending::<()>().await;
        };
        tokio::select! {
            () = follow(Api::<Service>::all(client.clone()), all(), &events) => {}
            () = follow(Api::<EndpointSlice>::all(client.clone()), slices, &events) => {}
            () = follow(Api::<Node>::all(client.clone()), own_node, &events) => {}
            () = optional => {}
            () = events.closed() => {}
        }
    })
}

async fn read_kubeconfig(path: &Path) -> anyhow::Result<Config> {
    let kubeconfig = match Kubeconfig::read_from(path) {
        // The rest of the message quotes the file, and with it perhaps a token or key.
        Err(error @ KubeconfigError::Parse(_)) => {
            bail!("{}", error.to_string().lines().next().unwrap_or_default())
        }
        other => other?,
    };
    Ok(Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await?)
}

#[cfg(test)]
mod tests;
