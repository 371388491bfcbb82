//! How long ranks that start together take to hear from each other, with flags and nothing else.

use std::hint;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::Result;

use super::board::Board;
use super::sampler::{self, Budget, Sampler};

/// To look at a flag too early delays its writer. So these pauses are tried, in spins for every two ranks.
const PAUSES: [usize; 5] = [0, 1, 2, 3, 6];

/// Who must hear from whom. The root is rank 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum News {
    FromAll,
    FromRoot,
    ToRoot,
    FromNext,
}

impl News {
    fn sources(self, rank: usize, ranks: usize) -> Range<usize> {
        match self {
            Self::ToRoot if rank > 0 => 0..0,
            Self::FromAll | Self::ToRoot => 0..ranks,
            Self::FromRoot => 0..1,
            Self::FromNext => (rank + 1) % ranks..(rank + 1) % ranks + 1,
        }
    }

    /// The seconds of the slowest rank. All ranks make the same call.
    pub fn time(self, sampler: Sampler<'_>, board: &Board<'_>, budget: Budget) -> Result<f64> {
        let (rank, ranks) = (sampler.comm.rank(), sampler.comm.size());
        let mut least = f64::MAX;
        for pause in PAUSES {
            let (_, seconds) = sampler.median(budget, |sample| {
                let flag = |rank| board.word(rank, sampler::spare_word(sample));
                let (own, awaited) = (flag(rank), self.sources(rank, ranks).map(flag).collect::<Vec<_>>());
                let spins = if awaited.is_empty() { 0 } else { pause * ranks / 2 };
                // This also brings its line to this core.
                own.store(0, Relaxed);
                let start = sampler.start()?;
                own.store(1, Release);
                (0..spins).for_each(|_| hint::spin_loop());
                // Every flag is read each time, so that the cache misses overlap.
                board.wait_until(|| awaited.iter().fold(1, |all, flag| all & flag.load(Acquire)) == 1)?;
                Ok(start.elapsed())
            })?;
            least = least.min(seconds);
        }
        Ok(least)
    }
}

#[cfg(test)]
mod tests {
    use super::News::*;

    #[test]
    fn each_rank_waits_for_those_that_it_needs() {
        let sources = |news: super::News| [0, 1, 2].map(|rank| news.sources(rank, 3));
        assert_eq!(sources(FromAll), [0..3, 0..3, 0..3]);
        assert_eq!(sources(FromRoot), [0..1, 0..1, 0..1]);
        assert_eq!(sources(ToRoot), [0..3, 0..0, 0..0]);
        assert_eq!(sources(FromNext), [1..2, 2..3, 0..1]);
    }
}
