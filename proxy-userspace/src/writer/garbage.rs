//! Entries that nothing leads to any more.

use std::collections::VecDeque;

use super::{Key, Store};

/// They are deleted in order. None of them may be written again until it has been.
#[derive(Default)]
pub(super) struct Garbage(VecDeque<Key>);

impl Garbage {
    pub fn extend(&mut self, keys: impl IntoIterator<Item = Key>) {
        self.0.extend(keys);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn collect(&mut self, store: &mut impl Store) -> anyhow::Result<()> {
        while let Some(&key) = self.0.front() {
            store.delete(key)?;
            self.0.pop_front();
        }
        Ok(())
    }
}
