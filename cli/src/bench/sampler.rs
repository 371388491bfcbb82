//! Times one thing at a time, as an application meets it: all ranks start together, and the slowest counts.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::{Communicator, Op};

use super::board::Board;

/// Rank 0's first words on the board.
const ARRIVALS: usize = 0;
const GATE: usize = 1;
const WORDS_IN_USE: usize = 2;

/// Added to an arrival by a rank that has had enough.
const OBJECTION: u64 = 1 << 32;

const MAX_TIMED_SAMPLES: u64 = 100_000;

/// A word of the board for a sample's own use. They take turns, since how far a line travels depends on its address.
pub fn spare_word(sample: u64) -> usize {
    WORDS_IN_USE + sample as usize % (Board::WORDS - WORDS_IN_USE)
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
    /// Without one, the barrier is the library's, whose ranks leave it further apart.
    pub board: Option<&'a Board<'a>>,
}

impl Sampler<'_> {
    /// Waits for all ranks, and starts the clock.
    #[inline]
    pub fn start(&self) -> Result<Instant> {
        self.meet(true).map(|_| Instant::now())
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
            if !self.meet(samples < budget.min_samples || has_time)? {
                break;
            }
        }
        self.comm.all_reduce(&mut seconds, Op::Max)?;
        seconds.sort_by(f64::total_cmp);
        Ok((seconds.len() as u64, seconds[seconds.len() / 2].max(1e-9)))
    }

    /// A barrier, which says whether all ranks agree.
    fn meet(&self, agrees: bool) -> Result<bool> {
        let Some(board) = self.board else {
            let mut all_agree = [u8::from(agrees)];
            self.comm.all_reduce(&mut all_agree, Op::And)?;
            return Ok(all_agree == [1]);
        };
        // The gate holds twice the number of meetings so far, plus one if the last had no objection.
        let (arrivals, gate) = (board.word(0, ARRIVALS), board.word(0, GATE));
        let (closed, own) = (gate.load(Relaxed), if agrees { 1 } else { 1 + OBJECTION });
        let arrived = arrivals.fetch_add(own, AcqRel) + own;
        if arrived % OBJECTION == self.comm.size() as u64 {
            arrivals.store(0, Relaxed);
            gate.store((closed | 1) + 1 + u64::from(arrived < OBJECTION), Release);
        }
        board.wait_until(|| gate.load(Acquire) != closed)?;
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
                    let board = Board::new(&comm, 0).unwrap().unwrap();
                    for board in [Some(&board), None] {
                        let sampler = Sampler { comm: &comm, board };
                        let sample =
                            |number| sampler.start().map(|_| Duration::from_secs(seconds[number as usize]));
                        assert_eq!(sampler.median(budget, sample).unwrap(), (5, 7.0));
                    }
                });
            }
        });
    }
}
