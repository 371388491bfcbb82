//! Times one call at a time, as an application sees it: all ranks start together, and the slowest counts.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::{Communicator, Op};

use super::side_channel::SideChannel;

/// The barrier's words, which are rank 0's first in the side channel.
const ARRIVALS: usize = 0;
const GATE: usize = 1;
const WORDS_IN_USE: usize = 2;

/// Added to the arrival count by a rank that votes no.
const NO_VOTE: u64 = 1 << 32;

const MAX_TIMED_SAMPLES: u64 = 100_000;

/// A word of the side channel for a sample's own use. Samples rotate through the words, since a cache line's
/// latency depends on its address.
pub fn spare_word(sample: u64) -> usize {
    WORDS_IN_USE + sample as usize % (SideChannel::WORDS - WORDS_IN_USE)
}

#[derive(Clone, Copy)]
pub struct Budget {
    /// Samples that do not count.
    pub warmup: u64,
    pub min_samples: u64,
    /// More are taken until this has passed.
    pub time: Duration,
}

#[derive(Clone, Copy)]
pub struct Sampler<'a> {
    pub comm: &'a Communicator,
    /// Without one, the library's barrier is used, which releases the ranks less evenly.
    pub side_channel: Option<&'a SideChannel<'a>>,
}

impl Sampler<'_> {
    /// Waits for all ranks, and starts the clock.
    #[inline]
    pub fn start(&self) -> Result<Instant> {
        self.barrier_and(true).map(|_| Instant::now())
    }

    /// The number of samples, and the median of the slowest rank's seconds in each. `sample` is given the
    /// number of the sample, and calls [`start`](Self::start) once it is ready.
    pub fn median(
        &self,
        budget: Budget,
        mut sample: impl FnMut(u64) -> Result<Duration>,
    ) -> Result<(u64, f64)> {
        let (began, mut seconds) = (Instant::now(), Vec::new());
        for number in 0.. {
            let taken = sample(number)?.as_secs_f64();
            if number >= budget.warmup {
                seconds.push(taken);
            }
            let samples = seconds.len() as u64;
            let has_time = samples < MAX_TIMED_SAMPLES && began.elapsed() < budget.time;
            // It also keeps a rank from preparing its next sample while another is still being timed.
            if !self.barrier_and(samples < budget.min_samples || has_time)? {
                break;
            }
        }
        self.comm.all_reduce(&mut seconds, Op::Max)?;
        seconds.sort_by(f64::total_cmp);
        Ok((seconds.len() as u64, seconds[seconds.len() / 2].max(1e-9)))
    }

    /// A barrier that returns the logical and of the ranks' `agrees`.
    fn barrier_and(&self, agrees: bool) -> Result<bool> {
        let Some(side_channel) = self.side_channel else {
            let mut all_agree = [u8::from(agrees)];
            self.comm.all_reduce(&mut all_agree, Op::And)?;
            return Ok(all_agree == [1]);
        };
        // The gate holds twice the number of barriers so far, plus one if all ranks agreed in the last.
        let (arrivals, gate) = (side_channel.word(0, ARRIVALS), side_channel.word(0, GATE));
        let (closed, own) = (gate.load(Relaxed), if agrees { 1 } else { 1 + NO_VOTE });
        let arrived = arrivals.fetch_add(own, AcqRel) + own;
        if arrived % NO_VOTE == self.comm.size() as u64 {
            arrivals.store(0, Relaxed);
            gate.store((closed | 1) + 1 + u64::from(arrived < NO_VOTE), Release);
        }
        side_channel.wait_until(|| gate.load(Acquire) != closed)?;
        Ok(gate.load(Relaxed) & 1 == 1)
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    #[test]
    fn the_figure_is_the_median_of_the_slowest_rank_after_the_warm_up() {
        let seconds = [[90, 1, 7, 2, 2, 50], [90, 3, 1, 1, 9, 1], [90, 1, 1, 4, 1, 1]];
        let budget = Budget { warmup: 1, min_samples: 5, time: Duration::ZERO };
        thread::scope(|scope| {
            for (comm, seconds) in Communicator::local(3).unwrap().into_iter().zip(seconds) {
                scope.spawn(move || {
                    let side_channel = SideChannel::new(&comm, 0).unwrap().unwrap();
                    for side_channel in [Some(&side_channel), None] {
                        let sampler = Sampler { comm: &comm, side_channel };
                        let sample =
                            |number| sampler.start().map(|_| Duration::from_secs(seconds[number as usize]));
                        assert_eq!(sampler.median(budget, sample).unwrap(), (5, 7.0));
                    }
                });
            }
        });
    }
}
