//! Decides when the files have changed and are whole again.
//!
//! It polls, because one look at the path covers every way to change what is behind it: writes,
//! renames, swapped links at any depth, and file systems that send no events.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use super::{
    files::{self, FileVersion},
    load::{Manifests, load_files},
    problem::Problem,
    writers::Writers,
};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// How long to wait for a silent writer to close its file: 30 seconds.
const PATIENCE_POLLS: u32 = 150;

pub(super) struct Reloader {
    path: PathBuf,
    node_name: String,
    writers: Writers,
    /// The files at the last poll, or `None` if they could not be listed.
    seen: Option<Vec<FileVersion>>,
    /// For how many polls `seen` has stayed the same without being dealt with.
    pending_polls: Option<u32>,
    /// The last error about `seen`, so that retries do not repeat it.
    reported: Option<String>,
}

impl Reloader {
    pub(super) fn open(path: &Path, node_name: &str) -> Result<(Self, Manifests), Problem> {
        let files = files::list(path)?;
        let mut writers = Writers::new();
        writers.watch(&files);
        let manifests = load_files(path, &files, node_name)?;
        let reloader = Self {
            path: path.into(),
            node_name: node_name.into(),
            writers,
            seen: Some(files),
            pending_polls: None,
            reported: None,
        };
        Ok((reloader, manifests))
    }

    /// The outcome of a reload, once a change has lasted from one poll to the next.
    pub(super) fn poll(&mut self) -> Option<Result<Manifests, Problem>> {
        let listed = files::list(&self.path);
        if listed.as_ref().ok() != self.seen.as_ref() {
            self.seen = listed.ok();
            self.writers.watch(self.seen.as_deref().unwrap_or_default());
            self.pending_polls = Some(0);
            self.reported = None;
            return None;
        }
        let polls = self.pending_polls.as_mut()?;
        *polls = polls.saturating_add(1);
        if self.writers.any_unfinished() && *polls < PATIENCE_POLLS {
            return None;
        }
        self.writers.give_up();

        let outcome = listed.and_then(|files| load_files(&self.path, &files, &self.node_name));
        if files::list(&self.path).ok() != self.seen {
            // What was read may mix two versions. The next poll starts over.
            return None;
        }
        if !outcome.as_ref().is_err_and(Problem::is_io) {
            self.pending_polls = None;
        }
        if let Err(problem) = &outcome {
            let message = problem.to_string();
            if self.reported.replace(message.clone()) == Some(message) {
                return None;
            }
        }
        Some(outcome)
    }
}

#[cfg(test)]
mod tests;
