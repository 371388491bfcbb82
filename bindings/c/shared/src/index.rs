//! Handles by a key, such as an owner or an address, so that no call scans a table.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard};

use oxccl::internal::{PerProcess, lock};

use crate::table::Handle;

/// A key may have many handles. It is empty in a forked child, where the parent's lock may be held for ever.
pub struct Index(PerProcess<Mutex<BTreeSet<(usize, usize)>>>);

impl Index {
    pub const fn new() -> Self {
        Self(PerProcess::new())
    }

    pub fn add(&'static self, key: usize, handle: Handle) {
        self.pairs().insert((key, handle.0 as usize));
    }

    pub fn remove(&'static self, key: usize, handle: Handle) {
        self.pairs().remove(&(key, handle.0 as usize));
    }

    pub fn first(&'static self, key: usize) -> Option<Handle> {
        self.pairs().range((key, 0)..).next().filter(|pair| pair.0 == key).map(|pair| Handle(pair.1 as u64))
    }

    /// Removes the least of the key's handles.
    pub fn pop(&'static self, key: usize) -> Option<Handle> {
        let mut pairs = self.pairs();
        let pair = *pairs.range((key, 0)..).next().filter(|pair| pair.0 == key)?;
        pairs.remove(&pair);
        Some(Handle(pair.1 as u64))
    }

    fn pairs(&'static self) -> MutexGuard<'static, BTreeSet<(usize, usize)>> {
        lock(self.0.get())
    }
}
