//! Logs the failures of one watch without flooding.

use std::{
    error::Error,
    iter,
    time::{Duration, Instant},
};

use kube::runtime::watcher;
use tracing::{debug, info, warn};

use crate::source::text::OneLine;

const WARNING_INTERVAL: Duration = Duration::from_mins(1);

pub(super) struct ErrorLog<'a> {
    kind: &'a str,
    last_warning: Option<Instant>,
    /// Failures since the last success.
    failures: u64,
    /// Whether the last thing said about this watch is that it fails.
    reported_down: bool,
}

impl<'a> ErrorLog<'a> {
    pub(super) fn new(kind: &'a str) -> Self {
        Self {
            kind,
            last_warning: None,
            failures: 0,
            reported_down: false,
        }
    }

    pub(super) fn failed(&mut self, error: &watcher::Error, now: Instant) {
        let kind = self.kind;
        self.failures += 1;
        let (error, failures) = (OneLine(describe(error)), self.failures);
        if (self.last_warning).is_some_and(|last| now.duration_since(last) < WARNING_INTERVAL) {
            debug!(%kind, %error, failures, "the watch failed again");
            return;
        }
        warn!(%kind, %error, failures, "cannot watch; keeping the last state and retrying");
        self.last_warning = Some(now);
        self.reported_down = true;
    }

    pub(super) fn succeeded(&mut self) {
        if self.reported_down {
            info!(kind = %self.kind, failures = self.failures, "the watch works again");
        }
        self.reported_down = false;
        self.failures = 0;
    }
}

/// kube's messages repeat their direct cause but not the root, such as "connection refused".
fn describe(error: &watcher::Error) -> String {
    let message = error.to_string();
    let root = iter::successors(error.source(), |&cause| cause.source()).last();
    match root.map(ToString::to_string) {
        Some(root) if !message.contains(&root) => format!("{message}: {root}"),
        _ => message,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flapping_watch_warns_once_per_interval() {
        let start = Instant::now();
        let mut log = ErrorLog::new("Service");
        let warned_at = (0..150).filter(|&second| {
            log.succeeded();
            let now = start + Duration::from_secs(second);
            log.failed(&watcher::Error::NoResourceVersion, now);
            log.reported_down
        });
        assert_eq!(warned_at.collect::<Vec<_>>(), [0, 60, 120]);
    }
}
