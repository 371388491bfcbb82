//! The free ranges of an arena: best fit, in logarithmic time.

use std::collections::BTreeSet;

/// No two ranges touch.
#[derive(Default)]
pub(crate) struct FreeRanges {
    /// Each range's start and length.
    by_start: BTreeSet<(usize, usize)>,
    /// Its length and start.
    by_length: BTreeSet<(usize, usize)>,
}

impl FreeRanges {
    /// Takes `length` from the shortest range that has it, and returns the start.
    pub fn take(&mut self, length: usize) -> Option<usize> {
        let &(found, start) = self.by_length.range((length, 0)..).next()?;
        self.remove(start, found);
        if found > length {
            self.add(start + length, found - length);
        }
        Some(start)
    }

    /// The range overlaps none that is free.
    pub fn give(&mut self, mut start: usize, length: usize) {
        let mut end = start + length;
        if let Some(&(before, length)) = self.by_start.range(..(start, 0)).next_back()
            && before + length == start
        {
            self.remove(before, length);
            start = before;
        }
        if let Some(&(after, length)) = self.by_start.range((end, 0)..).next()
            && after == end
        {
            self.remove(after, length);
            end += length;
        }
        self.add(start, end - start);
    }

    fn add(&mut self, start: usize, length: usize) {
        self.by_start.insert((start, length));
        self.by_length.insert((length, start));
    }

    fn remove(&mut self, start: usize, length: usize) {
        self.by_start.remove(&(start, length));
        self.by_length.remove(&(length, start));
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn ranges_never_overlap_and_merge_again() {
        const TOTAL: usize = 500;
        let (mut free, mut is_taken, mut taken) = (FreeRanges::default(), [false; TOTAL], Vec::new());
        free.give(0, TOTAL);
        for step in 0..20_000usize {
            let random = step.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 40;
            let length = 1 + random % 40;
            if let Some(start) = free.take(length) {
                assert!(!is_taken[start..][..length].contains(&true));
                is_taken[start..][..length].fill(true);
                taken.push((start, length));
            } else {
                assert!(is_taken.windows(length).all(|run| run.contains(&true)), "{length} would fit");
                let (start, length) = taken.swap_remove(random / 40 % taken.len());
                is_taken[start..][..length].fill(false);
                free.give(start, length);
            }
        }
        taken.into_iter().for_each(|(start, length)| free.give(start, length));
        assert_eq!(free.take(TOTAL), Some(0));
    }
}
