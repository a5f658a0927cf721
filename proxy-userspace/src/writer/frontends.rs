//! Who owns each frontend. Two Services may claim one, and every node must pick the same.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
};

use proxy_common::{Frontend, FrontendKind, ServiceId};

use super::{Entry, FrontendAddress, Key, Store};
use crate::model::ObjectName;

/// The least claim wins: a ClusterIP, then the older Service, then by name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Claim {
    pub kind: FrontendKind,
    pub created: i64,
    pub service: ObjectName,
    pub port: Arc<str>,
    pub id: ServiceId,
}

#[derive(Default)]
struct Slot {
    written: Option<Frontend>,
    claims: Vec<Claim>,
}

#[derive(Default)]
pub(super) struct Frontends {
    slots: HashMap<FrontendAddress, Slot>,
    /// Those whose entry may differ from their winning claim.
    unsettled: BTreeSet<FrontendAddress>,
}

impl Frontends {
    /// Notes an entry that is in the map. The next [`Self::write`] removes it unless it is claimed.
    pub fn adopt(&mut self, address: FrontendAddress, written: Frontend) {
        self.touch(address).written = Some(written);
    }

    pub fn claim(&mut self, claims: &[(FrontendAddress, Claim)]) {
        for (address, claim) in claims {
            self.touch(*address).claims.push(claim.clone());
        }
    }

    pub fn withdraw(&mut self, claims: &[(FrontendAddress, Claim)]) {
        for (address, claim) in claims {
            self.touch(*address).claims.retain(|other| other != claim);
        }
    }

    fn touch(&mut self, address: FrontendAddress) -> &mut Slot {
        self.unsettled.insert(address);
        self.slots.entry(address).or_default()
    }

    /// Whether a write that failed has left a frontend with a port that gave it up.
    pub fn still_lead_to(&self, id: ServiceId) -> bool {
        self.unsettled.iter().any(|address| {
            self.slots[address]
                .written
                .is_some_and(|written| written.service == id)
        })
    }

    /// Writes all that it can, and returns the first failure.
    pub fn write(&mut self, store: &mut impl Store) -> anyhow::Result<()> {
        let mut addresses: Vec<_> = self.unsettled.iter().copied().collect();
        // Removals first, since a full map needs the room.
        addresses.sort_by_key(|address| !self.slots[address].claims.is_empty());
        addresses.into_iter().fold(Ok(()), |result, address| {
            result.and(self.settle(store, address))
        })
    }

    fn settle(&mut self, store: &mut impl Store, address: FrontendAddress) -> anyhow::Result<()> {
        let slot = self.slots.entry(address).or_default();
        slot.claims.sort();
        if let Some((winner, losers)) = slot.claims.split_first() {
            let frontend = Frontend::new(winner.id, winner.kind, false);
            if slot.written != Some(frontend) {
                store.put(&Entry::Frontend(address, frontend))?;
                slot.written = Some(frontend);
            }
            for loser in losers {
                tracing::warn!(frontend = %address, served = %winner.service, unserved = %loser.service, "two Services claim one frontend");
            }
        } else {
            if slot.written.is_some() {
                store.delete(Key::Frontend(address))?;
            }
            self.slots.remove(&address);
        }
        self.unsettled.remove(&address);
        Ok(())
    }
}
