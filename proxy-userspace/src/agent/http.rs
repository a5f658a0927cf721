//! The health and metrics ports.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    http::{StatusCode, header},
    routing::get,
};
use serde_json::json;
use tokio::{net::TcpListener, sync::watch};
use tracing::warn;

use super::{Health, Metrics};

pub async fn serve_health(address: SocketAddr, health: watch::Receiver<Health>) {
    let answer = async move || {
        let healthy = health.borrow().is_good(Instant::now());
        let status = if healthy {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        (
            status,
            [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")],
            Json(json!({ "healthy": healthy })),
        )
    };
    serve(address, Router::new().route("/healthz", get(answer))).await;
}

pub async fn serve_metrics(address: SocketAddr, metrics: Arc<Metrics>) {
    const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    let scrape = async move || match metrics.render() {
        Ok(text) => Ok(([(header::CONTENT_TYPE, OPEN_METRICS)], text)),
        Err(_) => Err(StatusCode::INTERNAL_SERVER_ERROR),
    };
    serve(address, Router::new().route("/metrics", get(scrape))).await;
}

/// A port that is taken, as by kube-proxy, is no reason to stop serving Services.
async fn serve(address: SocketAddr, router: Router) {
    let mut has_warned = false;
    loop {
        let listen = async { axum::serve(TcpListener::bind(address).await?, router.clone()).await };
        if let Err(error) = listen.await
            && !std::mem::replace(&mut has_warned, true)
        {
            warn!(%address, "cannot listen: {error}; trying again every second");
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
