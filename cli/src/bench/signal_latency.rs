//! How long ranks that start together take to signal each other, with bare flags in shared memory.

use std::hint;
use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::Result;

use super::sampler::{self, Budget, Sampler};
use super::side_channel::SideChannel;

/// Polling a flag too early delays its writer, so each of these pauses is tried. They are in spins for every
/// two ranks.
const PAUSES: [usize; 5] = [0, 1, 2, 3, 6];

/// Which ranks must wait for which. The root is rank 0.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum SignalPattern {
    FromAll,
    FromRoot,
    ToRoot,
    FromNext,
}

impl SignalPattern {
    fn sources(self, rank: usize, ranks: usize) -> Range<usize> {
        match self {
            Self::ToRoot if rank > 0 => 0..0,
            Self::FromAll | Self::ToRoot => 0..ranks,
            Self::FromRoot => 0..1,
            Self::FromNext => (rank + 1) % ranks..(rank + 1) % ranks + 1,
        }
    }

    /// The seconds of the slowest rank. All ranks make the same call.
    pub fn time(self, sampler: Sampler<'_>, side_channel: &SideChannel<'_>, budget: Budget) -> Result<f64> {
        let (rank, ranks) = (sampler.comm.rank(), sampler.comm.size());
        let mut least = f64::MAX;
        for pause in PAUSES {
            let (_, seconds) = sampler.median(budget, |sample| {
                let flag = |rank| side_channel.word(rank, sampler::spare_word(sample));
                let (own, awaited) = (flag(rank), self.sources(rank, ranks).map(flag).collect::<Vec<_>>());
                let spins = if awaited.is_empty() { 0 } else { pause * ranks / 2 };
                // This also brings its line to this core.
                own.store(0, Relaxed);
                let start = sampler.start()?;
                own.store(1, Release);
                (0..spins).for_each(|_| hint::spin_loop());
                // Every flag is read each time, so that the cache misses overlap.
                side_channel
                    .wait_until(|| awaited.iter().fold(1, |all, flag| all & flag.load(Acquire)) == 1)?;
                Ok(start.elapsed())
            })?;
            least = least.min(seconds);
        }
        Ok(least)
    }
}

#[cfg(test)]
mod tests {
    use super::SignalPattern::*;

    #[test]
    fn each_rank_waits_for_those_that_it_needs() {
        let sources = |signals: super::SignalPattern| [0, 1, 2].map(|rank| signals.sources(rank, 3));
        assert_eq!(sources(FromAll), [0..3, 0..3, 0..3]);
        assert_eq!(sources(FromRoot), [0..1, 0..1, 0..1]);
        assert_eq!(sources(ToRoot), [0..3, 0..0, 0..0]);
        assert_eq!(sources(FromNext), [1..2, 2..3, 0..1]);
    }
}
