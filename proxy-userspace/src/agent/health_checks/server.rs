//! One Service's health check on one address.

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use axum::{
    Json, Router,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use nix::sys::socket::{setsockopt, sockopt::Ipv6V6Only};
use serde_json::json;
use tokio::{
    net::{TcpListener, TcpSocket},
    sync::{mpsc, oneshot, watch},
    task::JoinHandle,
};
use tracing::{info, warn};

use crate::{
    agent::Health,
    model::{Notice, ObjectName, Reason},
    plan::{HealthCheck, IpFamily},
};

const RETRY_AFTER: Duration = Duration::from_secs(1);
const BACKLOG: u32 = 1024;

/// What a server reports on.
#[derive(Clone)]
pub(super) struct Subject {
    pub service: ObjectName,
    pub uid: Option<Arc<str>>,
    pub check: watch::Receiver<HealthCheck>,
    pub health: watch::Receiver<Health>,
}

pub(super) struct Server {
    task: JoinHandle<()>,
    /// Dropping it ends the connections that a load balancer keeps alive.
    _running: oneshot::Sender<()>,
}

impl Server {
    /// Keeps trying while the port cannot be had.
    pub fn start(socket: SocketAddr, subject: Subject, notices: mpsc::Sender<Notice>) -> Self {
        let (running, stopped) = oneshot::channel();
        let task = tokio::spawn(async move {
            let listener = listen_patiently(socket, &subject, &notices).await;
            let family = IpFamily::of(socket.ip());
            let router = Router::new().fallback(async move || subject.answer(family));
            // It never fails: axum waits out errors in accepting.
            _ = axum::serve(listener, router)
                .with_graceful_shutdown(async { _ = stopped.await })
                .await;
        });
        Self {
            task,
            _running: running,
        }
    }

    /// Returns once the port is free.
    pub async fn stop(self) {
        self.task.abort();
        _ = self.task.await;
    }
}

impl Subject {
    fn answer(&self, family: IpFamily) -> Response {
        let count = {
            let counts = &self.check.borrow().local_endpoints;
            // A single-stack Service gives its one count in both families.
            counts
                .get(&family)
                .or(counts.values().next())
                .copied()
                .unwrap_or(0)
        };
        let is_healthy = self.health.borrow().is_good(Instant::now());
        let status = if is_healthy && count > 0 {
            StatusCode::OK
        } else {
            StatusCode::SERVICE_UNAVAILABLE
        };
        let body = json!({
            "service": {"namespace": &*self.service.namespace, "name": &*self.service.name},
            "localEndpoints": count,
            "serviceProxyHealthy": is_healthy,
        });
        let weight = [("x-load-balancing-endpoint-weight", count.to_string())];
        (
            status,
            [(header::X_CONTENT_TYPE_OPTIONS, "nosniff")],
            weight,
            Json(body),
        )
            .into_response()
    }
}

async fn listen_patiently(
    socket: SocketAddr,
    subject: &Subject,
    notices: &mpsc::Sender<Notice>,
) -> TcpListener {
    let service = &subject.service;
    let error = match listen(socket) {
        Ok(listener) => return listener,
        Err(error) => error,
    };
    warn!(%service, address = %socket, %error, "cannot listen for health checks; trying again every second");
    _ = notices.try_send(Notice {
        service: service.clone(),
        uid: subject.uid.clone(),
        reason: Reason::HealthCheckPortUnavailable,
        note: format!("cannot listen for health checks on {socket}: {error}"),
    });
    loop {
        tokio::time::sleep(RETRY_AFTER).await;
        if let Ok(listener) = listen(socket) {
            info!(%service, address = %socket, "listening for health checks");
            return listener;
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() {
        TcpSocket::new_v4()?
    } else {
        let socket = TcpSocket::new_v6()?;
        // Each family has its own count, and its own addresses.
        setsockopt(&socket, Ipv6V6Only, &true)?;
        socket
    };
    // The connections of the last agent may linger.
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
