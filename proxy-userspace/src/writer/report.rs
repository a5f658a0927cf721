//! What others need to know of the writer's work.

use super::FrontendAddress;
use crate::{
    model::ObjectName,
    node::{Destination, DestinationChange},
};

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// In the order of the writes.
    pub destinations: Vec<DestinationChange>,
    /// Each once, as it arises.
    pub conflicts: Vec<Conflict>,
}

/// Two Services claim one frontend.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Conflict {
    pub frontend: FrontendAddress,
    pub winner: ObjectName,
    pub loser: ObjectName,
}

impl Report {
    /// Notes what one entry stood for before a write, and after it.
    pub(super) fn note(&mut self, before: Option<Destination>, after: Option<Destination>) {
        if before != after {
            self.destinations
                .extend(before.map(DestinationChange::Removed));
            self.destinations
                .extend(after.map(DestinationChange::Added));
        }
    }
}
