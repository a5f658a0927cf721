//! Services, EndpointSlices and this node's Node, from the API server.

mod error_log;
mod watch;

use std::path::Path;

use anyhow::{Context, bail, ensure};
use k8s_openapi::api::{
    core::v1::{Node, Service},
    discovery::v1::EndpointSlice,
};
use kube::{
    Api, Client, Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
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

/// Log filter directives that stop kube from logging every failed attempt. This module reports
/// those failures itself, with their cause and at a bounded rate.
pub const QUIET_KUBE: &str = "kube_client::client::builder=off,kube_runtime::watcher=error";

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
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_broken_kubeconfig_is_named_but_not_quoted() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, "users:\n- user: {token: hunter2}\n  name: [\n").unwrap();
        let (events, _receiver) = tokio::sync::mpsc::channel(1);

        let error = start(Some(file.path()), "node-a", events)
            .await
            .err()
            .unwrap();
        let message = format!("{error:#}");
        assert!(message.contains(file.path().to_str().unwrap()), "{message}");
        assert!(
            message.contains("line 3") && !message.contains("hunter2"),
            "{message}"
        );
    }
}
