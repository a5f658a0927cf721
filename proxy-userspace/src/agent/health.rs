//! Whether the maps follow the cluster, as every health port reports it.

use std::time::{Duration, Instant};

/// Twice kube-proxy's default sync period, which is its own limit.
const PATIENCE: Duration = Duration::from_mins(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Health {
    /// No complete list of Services is in the maps yet.
    Starting,
    /// All that the source has said is written. A silent source changes nothing here.
    Current,
    /// Some change has been waiting since then.
    Behind(Instant),
}

impl Health {
    pub fn is_good(self, now: Instant) -> bool {
        match self {
            Self::Starting => false,
            Self::Current => true,
            Self::Behind(since) => now.duration_since(since) < PATIENCE,
        }
    }

    pub fn after_pass(self, is_finished: bool, now: Instant) -> Self {
        match self {
            _ if is_finished => Self::Current,
            Self::Behind(_) => self,
            Self::Starting | Self::Current => Self::Behind(now),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_minute_of_failing_passes_is_unhealthy() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        let failing = Health::Current
            .after_pass(false, at(0))
            .after_pass(false, at(50));
        assert!(failing.is_good(at(59)));
        assert!(!failing.is_good(at(60)));
        assert!(failing.after_pass(true, at(70)).is_good(at(1000)));
    }
}
