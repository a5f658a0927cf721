//! Publishes notices as Kubernetes Events.

use std::time::Duration;

use k8s_openapi::{
    api::{core::v1::ObjectReference, events::v1::Event},
    apimachinery::pkg::apis::meta::v1::{MicroTime, ObjectMeta},
    jiff::Timestamp,
};
use kube::{Api, Client, api::PostParams};
use tokio::{sync::mpsc::Receiver, time};
use tracing::warn;

use crate::{
    model::{Notice, Reason},
    source::text::OneLine,
};

/// Every node has the same notices at the same moment.
const PAUSE: Duration = Duration::from_millis(200);
const PATIENCE: Duration = Duration::from_secs(10);
/// The API server's limit for `reportingInstance`.
const MAX_INSTANCE_LENGTH: usize = 128;

/// Tries each notice once: the log has it anyway.
pub(super) async fn publish(client: Client, node_name: &str, mut notices: Receiver<Notice>) {
    while let Some(notice) = notices.recv().await {
        let api = Api::namespaced(client.clone(), &notice.service.namespace);
        let (parameters, event) = (PostParams::default(), event(&notice, node_name));
        let created =
            async { anyhow::Ok(time::timeout(PATIENCE, api.create(&parameters, &event)).await??) };
        if let Err(error) = created.await {
            warn!(service = %notice.service, error = %OneLine(error), "cannot publish an Event");
        }
        time::sleep(PAUSE).await;
    }
}

fn event(notice: &Notice, node_name: &str) -> Event {
    let (reason, action) = match notice.reason {
        Reason::FrontendConflict => ("FrontendConflict", "Serve"),
        // As kube-proxy names it.
        Reason::HealthCheckPortUnavailable => ("FailedToStartServiceHealthcheck", "Listen"),
    };
    let namespace = Some(notice.service.namespace.to_string());
    Event {
        metadata: ObjectMeta {
            generate_name: Some(format!("{}-", notice.service.name)),
            namespace: namespace.clone(),
            ..ObjectMeta::default()
        },
        regarding: Some(ObjectReference {
            api_version: Some("v1".into()),
            kind: Some("Service".into()),
            namespace,
            name: Some(notice.service.name.to_string()),
            uid: notice.uid.as_deref().map(Into::into),
            ..ObjectReference::default()
        }),
        type_: Some("Warning".into()),
        reason: Some(reason.into()),
        action: Some(action.into()),
        note: Some(notice.note.clone()),
        event_time: Some(MicroTime(Timestamp::now())),
        reporting_controller: Some("shunt".into()),
        reporting_instance: Some(node_name.chars().take(MAX_INSTANCE_LENGTH).collect()),
        ..Event::default()
    }
}
