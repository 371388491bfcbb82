//! A communicator's windows, by number and by address. No operation's cost is linear in how many there are.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use crate::config::backends::shm::View;
use oxccl_backend::{Result, error};

/// Each rank's part of a window, as this rank sees it. `None` where that part is not shared memory.
pub(crate) type Views = Arc<[Option<View>]>;

/// A window has the same number on every rank.
pub(crate) type Number = u16;

const MAX_WINDOWS: usize = (1 << 15) - 1;

/// Where more windows of like size overlap than this, a buffer may be copied although one of them holds it.
const MAX_CANDIDATES: usize = 16;

/// No address in user space has these bits.
const CLASS_SHIFT: u32 = usize::BITS - 6;

#[derive(Default)]
struct Entry {
    views: Option<Views>,
    /// The addresses that this rank's peers may read in place.
    own: Range<usize>,
    /// The ranks that have not yet said that they are done with it.
    holders: usize,
}

#[derive(Default)]
pub(crate) struct Windows {
    /// By number.
    entries: Vec<Entry>,
    /// The same on every rank.
    free: Vec<Number>,
    /// Those that this rank has closed, and has not told the others of.
    closed: Vec<Number>,
    /// The [`key`] and number of each window whose buffers this rank may share.
    by_address: BTreeSet<(usize, usize)>,
    /// A bit for each size class that `by_address` has had since it was last empty.
    classes: usize,
}

/// Orders windows by size class, which is the logarithm of the length, and then by start. Only the last few of
/// a class that start before an address can reach it, however many small windows lie inside a large one.
fn key(class: u32, start: usize) -> usize {
    (class as usize) << CLASS_SHIFT | start
}

impl Windows {
    /// Numbers a window of `holders` ranks. From now on, peers may share buffers in it.
    pub fn install(&mut self, views: Views, holders: usize) -> Result<Number> {
        let number = match self.free.pop() {
            Some(number) => number,
            None if self.entries.len() == MAX_WINDOWS => {
                return Err(error!(InvalidUsage, "a communicator can have {MAX_WINDOWS} windows"));
            }
            None => {
                self.entries.push(Entry::default());
                (self.entries.len() - 1) as Number
            }
        };
        self.entries[number as usize] = Entry { views: Some(views), own: 0..0, holders };
        Ok(number)
    }

    /// From now on, this rank may share buffers at these addresses.
    pub fn open(&mut self, number: Number, addresses: Range<usize>) {
        if let Some(class) = addresses.len().checked_ilog2() {
            self.by_address.insert((key(class, addresses.start), number.into()));
            self.classes |= 1 << class;
        }
        self.entries[number as usize].own = addresses;
    }

    /// No later call of this rank shares a buffer in the window. Its peers' calls still may.
    pub fn close(&mut self, number: Number) {
        let own = &self.entries[number as usize].own;
        if let Some(class) = own.len().checked_ilog2() {
            self.by_address.remove(&(key(class, own.start), number.into()));
        }
        if self.by_address.is_empty() {
            self.classes = 0;
        }
        self.closed.push(number);
    }

    /// The closed windows that this rank is done with: all but those `in_use` by calls that had started.
    pub fn take_closed(&mut self, in_use: &[Number]) -> Vec<Number> {
        self.closed.extract_if(.., |number| !in_use.contains(number)).collect()
    }

    /// Counts a rank as done with a window, and unmaps the window if that was the last. All ranks make these
    /// calls in the same order.
    pub fn release(&mut self, number: Number) {
        let entry = &mut self.entries[number as usize];
        entry.holders -= 1;
        if entry.holders == 0 {
            entry.views = None;
            self.free.push(number);
        }
    }

    /// An open window that holds all of `buffer`, and the buffer's offset in it.
    pub fn find(&self, buffer: Range<usize>) -> Option<(Number, usize)> {
        if buffer.start >> CLASS_SHIFT != 0 {
            return None;
        }
        let mut classes = self.classes & usize::MAX << buffer.len().checked_ilog2()?;
        while classes != 0 {
            let class = classes.trailing_zeros();
            classes &= classes - 1;
            let first = (key(class, buffer.end.saturating_sub(2 << class)), 0);
            let before = self.by_address.range(..(key(class, buffer.start), usize::MAX)).rev();
            for &(_, number) in before.take_while(|&&candidate| candidate >= first).take(MAX_CANDIDATES) {
                let own = &self.entries[number].own;
                if buffer.end <= own.end {
                    return Some((number as Number, buffer.start - own.start));
                }
            }
        }
        None
    }

    /// The part of `rank`, if this rank has mapped it.
    pub fn view(&self, number: Number, rank: usize) -> Option<&View> {
        self.entries.get(number as usize)?.views.as_ref()?[rank].as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(windows: &mut Windows, addresses: Range<usize>) -> Number {
        let number = windows.install(Arc::new([]), 1).unwrap();
        windows.open(number, addresses);
        number
    }

    #[test]
    fn a_buffer_is_found_exactly_when_an_open_window_holds_it() {
        let (mut rng, mut windows, mut model) = (fastrand::Rng::with_seed(1), Windows::default(), Vec::new());
        let range = |rng: &mut fastrand::Rng| {
            let (start, longest) = (rng.usize(..4000), 1 << rng.u32(..12));
            start..start + rng.usize(1..=longest)
        };
        let mut found = 0;
        for _ in 0..20_000 {
            if model.len() == MAX_CANDIDATES {
                let (number, _) = model.swap_remove(rng.usize(..model.len()));
                windows.close(number);
                windows.take_closed(&[]).into_iter().for_each(|number| windows.release(number));
            }
            let (addresses, buffer) = (range(&mut rng), range(&mut rng));
            model.push((open(&mut windows, addresses.clone()), addresses));
            let holders = model.iter().filter(|(_, own)| own.start <= buffer.start && buffer.end <= own.end);
            let right: Vec<_> = holders.map(|(number, own)| (*number, buffer.start - own.start)).collect();
            let answer = windows.find(buffer);
            assert!(
                answer.map_or(right.is_empty(), |answer| right.contains(&answer)),
                "{answer:?}, {right:?}"
            );
            found += usize::from(answer.is_some());
        }
        assert!((2000..18_000).contains(&found), "{found}");
        assert_eq!(windows.entries.len(), MAX_CANDIDATES);
    }

    #[test]
    fn a_large_window_is_found_behind_many_small_ones_inside_it() {
        let mut windows = Windows::default();
        let large = open(&mut windows, 100..1_000_000);
        (1..1000).for_each(|index| _ = open(&mut windows, 100 * index..100 * index + 50));
        assert_eq!(windows.find(99_940..99_960), Some((large, 99_840)));
    }
}
