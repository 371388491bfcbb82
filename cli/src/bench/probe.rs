//! Measuring the machine's own latency and bandwidth between the ranks' cores, without the library.

use std::ops::Range;
use std::slice;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use anyhow::Result;
use oxccl::DataType;
use oxccl::backend::{Queue, ReduceOp, Reduction, Reuse};
use oxccl_cpu::Cpu;

use super::memory::PAGE;
use super::sampler::{self, Budget, Sampler};
use super::side_channel::SideChannel;
use super::signal_latency::SignalPattern;
use super::trial::repeat;

pub const LINE: usize = 64;

/// From this size it may be faster to write past the cache, so both ways are tried.
const MAY_STREAM: usize = 256 << 10;

/// The longest single copy. For more, the C library might choose non-temporal stores by itself.
const PIECE: usize = 128 << 10;

const TRIPS_PER_SAMPLE: u64 = 32;

/// A way to move a buffer that its owner has just written. A slice is a rank's equal part of one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Probe {
    /// Each core copies its own.
    Own,
    /// Each core copies the next one's.
    Peer,
    /// The first core copies the second one's, while the others rest.
    Alone,
    /// The others copy the first core's.
    Root,
    /// Each core copies a slice from each of the others, who all offer only that one.
    Slices,
    /// Each core adds up its slice of all the buffers.
    Reduce,
}

pub struct Prober<'a> {
    sampler: Sampler<'a>,
    side_channel: &'a SideChannel<'a>,
    budget: Budget,
    cpu: Cpu,
}

impl<'a> Prober<'a> {
    /// Each figure takes about `time`.
    pub fn new(sampler: Sampler<'a>, time: Duration) -> Option<Self> {
        let budget = Budget { warmup: 1, min_samples: 3, time };
        Some(Self { sampler, side_channel: sampler.side_channel?, budget, cpu: Cpu::new(None) })
    }

    /// The seconds in which a cache line goes from rank 0 to the rank farthest from it, and back.
    pub fn round_trip(&self) -> Result<f64> {
        let (rank, mut longest) = (self.sampler.comm.rank(), 0.0);
        for partner in 1..self.sampler.comm.size() {
            let (_, seconds) = self.sampler.median(self.budget, |sample| {
                let flag = self.side_channel.word(partner, sampler::spare_word(sample));
                let first = flag.load(Relaxed) + u64::from(rank == partner);
                let start = self.sampler.start()?;
                if rank == 0 || rank == partner {
                    for expected_value in (0..TRIPS_PER_SAMPLE).map(|trip| first + 2 * trip) {
                        self.side_channel.wait_until(|| flag.load(Acquire) == expected_value)?;
                        flag.store(expected_value + 1, Release);
                    }
                }
                Ok(start.elapsed())
            })?;
            longest = f64::max(longest, seconds / TRIPS_PER_SAMPLE as f64);
        }
        Ok(longest)
    }

    /// The seconds that the slowest core takes to get its `signals`.
    pub fn signal_latency(&self, signals: SignalPattern) -> Result<f64> {
        signals.time(self.sampler, self.side_channel, self.budget)
    }

    /// The seconds that the slowest core takes for buffers as long as `destination`.
    ///
    /// # Safety
    /// Every rank's area in the side channel is at least that long, and all ranks make the same call.
    pub unsafe fn time(&self, probe: Probe, destination: &mut [u8]) -> Result<f64> {
        let (rank, ranks, bytes) = (self.sampler.comm.rank(), self.sampler.comm.size(), destination.len());
        let slice = |rank| slice_of(rank, ranks, bytes);
        let (written, read) = match probe {
            Probe::Own => (0..bytes, vec![(rank, 0..bytes)]),
            Probe::Peer => (0..bytes, vec![((rank + 1) % ranks, 0..bytes)]),
            Probe::Alone | Probe::Root if rank == usize::from(probe == Probe::Alone) => (0..bytes, vec![]),
            Probe::Alone => (0..0, if rank == 0 { vec![(1, 0..bytes)] } else { vec![] }),
            Probe::Root => (0..0, vec![(0, 0..bytes)]),
            Probe::Slices => {
                (slice(rank), (rank + 1..ranks).chain(0..rank).map(|peer| (peer, slice(peer))).collect())
            }
            Probe::Reduce => (0..bytes, (0..ranks).map(|peer| (peer, slice(rank))).collect()),
        };
        let source =
            |(peer, range): &(usize, Range<usize>)| self.side_channel.area(*peer).wrapping_add(range.start);
        let sources: Vec<_> = read.iter().map(|each| source(each).cast_const()).collect();
        let destination = destination.as_mut_ptr();

        let mut least = f64::MAX;
        for reuse in [Reuse::Soon, Reuse::Late].into_iter().take(if bytes < MAY_STREAM { 1 } else { 2 }) {
            let (data_type, count) = (DataType::U32, slice(rank).len() / size_of::<u32>());
            let reduction = Reduction {
                data_type,
                op: ReduceOp::Sum,
                sources: &sources,
                scales: &[],
                destination,
                count,
                reuse,
            };
            // SAFETY: every range is within `bytes`. An area is written before the ranks start, and is
            // then only read until their next barrier.
            let (_, seconds) = self.sampler.median(self.budget, |sample| unsafe {
                let input =
                    slice::from_raw_parts_mut(self.side_channel.area(rank).add(written.start), written.len());
                repeat(&[sample as u8 | 1; PAGE], input);
                let start = self.sampler.start()?;
                if probe == Probe::Reduce {
                    self.cpu.reduce(&reduction)?;
                } else {
                    for (&source, (_, range)) in sources.iter().zip(&read) {
                        for done in (0..range.len()).step_by(PIECE) {
                            let (to, bytes) =
                                (destination.add(range.start + done), PIECE.min(range.len() - done));
                            self.cpu.copy(source.add(done), to, bytes, reuse)?;
                        }
                    }
                }
                Ok(start.elapsed())
            })?;
            least = least.min(seconds);
        }
        Ok(least)
    }
}

fn slice_of(rank: usize, ranks: usize, bytes: usize) -> Range<usize> {
    let length = bytes.div_ceil(ranks).next_multiple_of(LINE);
    (rank * length).min(bytes)..((rank + 1) * length).min(bytes)
}

#[cfg(test)]
mod tests {
    use std::thread;

    use oxccl::Communicator;

    use super::*;

    #[test]
    fn each_probe_moves_what_it_says() {
        const BYTES: usize = 5 * LINE;
        // By rank, the lines that arrive. The slices have 2, 2 and 1.
        let expected = [
            (Probe::Own, [5, 5, 5]),
            (Probe::Peer, [5, 5, 5]),
            (Probe::Alone, [5, 0, 0]),
            (Probe::Root, [0, 5, 5]),
            (Probe::Slices, [3, 3, 4]),
            (Probe::Reduce, [2, 2, 1]),
        ];
        thread::scope(|scope| {
            for comm in Communicator::local(3).unwrap() {
                scope.spawn(move || {
                    let side_channel = SideChannel::new(&comm, BYTES).unwrap();
                    let prober = Prober::new(
                        Sampler { comm: &comm, side_channel: side_channel.as_ref() },
                        Duration::ZERO,
                    )
                    .unwrap();
                    for (probe, lines) in expected {
                        let mut destination = [0; BYTES];
                        // SAFETY: the areas are as long, and each rank does this.
                        unsafe { prober.time(probe, &mut destination) }.unwrap();
                        // The last of the four samples writes 3.
                        let value = if probe == Probe::Reduce { 9 } else { 3 };
                        let arrived = destination.iter().filter(|&&byte| byte == value).count();
                        assert_eq!(arrived, lines[comm.rank()] * LINE, "{probe:?}");
                    }
                });
            }
        });
    }
}
