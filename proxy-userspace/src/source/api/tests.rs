//! The source against a stand-in for the API server, on loopback.

use std::{collections::BTreeSet, time::Duration};

use axum::{
    Json, Router,
    extract::Request,
    http::StatusCode,
    response::{IntoResponse, Response},
    routing::post,
};
use serde_json::{Value, json};
use tokio::{net::TcpListener, sync::mpsc, time::timeout};

use super::*;
use crate::model::{Cluster, ObjectName, Reason};

/// Only so that a broken test ends.
const GIVE_UP_AFTER: Duration = Duration::from_mins(1);

struct Session {
    events: Receiver<Event>,
    notices: Sender<Notice>,
    published: Receiver<Value>,
}

/// Lists one ServiceCIDR, or refuses to with `refusal`, and nothing of any other kind.
async fn answer(request: Request, refusal: Option<StatusCode>) -> Response {
    if request
        .uri()
        .query()
        .is_some_and(|query| query.contains("watch=true"))
    {
        return pending().await;
    }
    let items = match (request.uri().path(), refusal) {
        ("/apis/networking.k8s.io/v1/servicecidrs", Some(status)) => return status.into_response(),
        ("/apis/networking.k8s.io/v1/servicecidrs", None) => {
            json!([{"metadata": {"name": "kubernetes"}, "spec": {"cidrs": ["10.96.0.0/16"]}}])
        }
        _ => json!([]),
    };
    Json(json!({"metadata": {"resourceVersion": "1"}, "items": items})).into_response()
}

async fn connect(refusal: Option<StatusCode>) -> Session {
    let (created, published) = mpsc::channel(8);
    let create = async move |Json(event): Json<Value>| {
        created.send(event.clone()).await.unwrap();
        Json(event)
    };
    let router = Router::new()
        .route(
            "/apis/events.k8s.io/v1/namespaces/shop/events",
            post(create),
        )
        .fallback(move |request| answer(request, refusal));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let kubeconfig = json!({
        "current-context": "test",
        "contexts": [{"name": "test", "context": {"cluster": "test"}}],
        "clusters": [{"name": "test", "cluster": {"server": format!("http://{}", listener.local_addr().unwrap())}}],
    });
    tokio::spawn(axum::serve(listener, router).into_future());

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let (events, notices) = (mpsc::channel(8), mpsc::channel(8));
    let source = start(
        Some(file.path()),
        "node-a",
        ProxyMode::Nftables,
        events.0,
        notices.1,
    );
    tokio::spawn(source.await.unwrap());
    Session {
        events: events.1,
        notices: notices.0,
        published,
    }
}

#[tokio::test]
async fn service_cidrs_are_listed_where_offered_and_count_as_none_elsewhere() {
    for (refusal, expected) in [
        (None, BTreeSet::from(["10.96.0.0/16".parse().unwrap()])),
        (Some(StatusCode::NOT_FOUND), BTreeSet::new()),
        (Some(StatusCode::FORBIDDEN), BTreeSet::new()),
    ] {
        let mut session = connect(refusal).await;
        let mut cluster = Cluster::new("node-a", ProxyMode::Nftables);
        while cluster.unlisted().next().is_some() || cluster.guarded_ranges().is_none() {
            cluster.apply(
                timeout(GIVE_UP_AFTER, session.events.recv())
                    .await
                    .unwrap()
                    .unwrap(),
            );
        }
        assert_eq!(cluster.guarded_ranges(), Some(expected), "{refusal:?}");
    }
}

#[tokio::test]
async fn a_notice_becomes_a_warning_on_its_service() {
    let mut session = connect(None).await;
    let notice = Notice {
        service: ObjectName::new("shop", "web"),
        uid: Some("1234".into()),
        reason: Reason::FrontendConflict,
        note: "the note".into(),
    };
    session.notices.send(notice).await.unwrap();

    let event = timeout(GIVE_UP_AFTER, session.published.recv())
        .await
        .unwrap()
        .unwrap();
    assert_eq!(
        event["regarding"],
        json!({"apiVersion": "v1", "kind": "Service", "namespace": "shop", "name": "web", "uid": "1234"})
    );
    let fields = ["type", "reason", "note", "reportingInstance"].map(|field| &event[field]);
    assert_eq!(
        fields,
        ["Warning", "FrontendConflict", "the note", "node-a"]
    );
}

#[tokio::test]
async fn a_broken_kubeconfig_is_named_but_not_quoted() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "users:\n- user: {token: hunter2}\n  name: [\n").unwrap();
    let (events, _receiver) = mpsc::channel(1);
    let (_sender, notices) = mpsc::channel(1);

    let error = start(
        Some(file.path()),
        "node-a",
        ProxyMode::Iptables,
        events,
        notices,
    )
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
