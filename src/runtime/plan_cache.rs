//! The plans of recent collectives, so that a training step's mix of calls is planned only once.

use oxccl_backend::Reuse;

use crate::plan::call::Signature;
use crate::plan::{Plan, Steps};

const MAX_ENTRIES: usize = 128;

/// A call with more steps keeps only its plan, and writes its steps as it goes.
const MAX_STEP_BYTES: usize = 32 << 10;

/// All that decides the steps of a call whose counts all ranks know.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Key {
    pub signature: Signature,
    pub in_place: bool,
    /// Whether the input lies in a window, and the output.
    pub is_shared: [bool; 2],
    pub is_on_device: bool,
    pub is_network_only: bool,
}

pub(super) struct Entry {
    pub plan: Plan,
    /// Of the output.
    pub reuse: Reuse,
    /// The steps of all rounds, unless there are too many.
    pub steps: Option<Steps>,
}

#[derive(Default)]
pub(super) struct PlanCache {
    /// Apart from the entries, so that a search reads few cache lines.
    keys: Vec<Key>,
    pub entries: Vec<Entry>,
    /// Where the last search ended. Calls mostly come in the order in which they first came.
    last: usize,
    evictions: u64,
}

impl PlanCache {
    pub fn find(&mut self, key: Key) -> Option<usize> {
        let mut indices = (self.last..self.keys.len()).chain(0..self.last);
        self.last = indices.find(|&index| self.keys[index] == key)?;
        Some(self.last)
    }

    /// When it is full, an entry at random makes room. To evict the oldest would miss every call of a longer cycle.
    pub fn insert(&mut self, key: Key, plan: Plan, reuse: Reuse, steps: Option<&Steps>) {
        let is_short =
            |steps: &&Steps| size_of_val(&*steps.all) + size_of_val(&*steps.operands) <= MAX_STEP_BYTES;
        if self.keys.len() < MAX_ENTRIES {
            self.last = self.keys.len();
            self.keys.push(key);
            self.entries.push(Entry { plan, reuse, steps: None });
        } else {
            self.evictions += 1;
            self.last = oxccl_backend::mix(0, self.evictions) as usize % MAX_ENTRIES;
        }
        let entry = &mut self.entries[self.last];
        let steps = steps.filter(is_short).map(|steps| {
            let mut kept = entry.steps.take().unwrap_or_default();
            kept.all.clone_from(&steps.all);
            kept.operands.clone_from(&steps.operands);
            kept
        });
        (self.keys[self.last], *entry) = (key, Entry { plan, reuse, steps });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::plan::Task;

    /// How many calls are planned in the last of ten training steps, each of so many different calls.
    fn misses_in_a_step(calls: u64) -> usize {
        let (mut cache, plan) = (PlanCache::default(), Plan::new(&Task { size: 1, ..Task::default() }, None));
        let mut is_missed = |count: &u64| {
            let (_, signature) = Signature::from_entry([0, 1, *count]);
            let key = Key {
                signature,
                in_place: false,
                is_shared: [false; 2],
                is_on_device: false,
                is_network_only: false,
            };
            cache.find(key).is_none().then(|| cache.insert(key, plan, Reuse::Soon, None)).is_some()
        };
        (0..10).fold(0, |_, _| (0..calls).filter(&mut is_missed).count())
    }

    #[test]
    fn a_cycle_of_calls_is_planned_once_and_a_longer_one_mostly_once() {
        assert_eq!(misses_in_a_step(MAX_ENTRIES as u64), 0);
        assert!((10..50).contains(&misses_in_a_step(MAX_ENTRIES as u64 + 10)));
    }
}
