//! The least time that a collective can take on this machine.
//!
//! Each receiver must learn that its senders have started. Then the busiest rank's core must fetch every byte
//! that the rank receives, once, from where it lies. Staging, all other flags and checks are taken to be
//! free.

use std::collections::btree_map::{BTreeMap, Entry};

use anyhow::Result;
use serde::Serialize;

use super::collective::Collective::*;
use super::plan::Case;
use super::probe::{LINE, Probe, Prober};
use super::signal_latency::SignalPattern;
use super::trial::Placement;

/// What each core copies while all do: from its own memory, and from what the next core has just written.
#[derive(Clone, Copy, Serialize)]
pub struct Copies {
    pub own_gb_per_s: f64,
    pub peer_gb_per_s: f64,
}

pub struct Limits<'a> {
    prober: Prober<'a>,
    ranks: usize,
    signal_latencies: BTreeMap<SignalPattern, f64>,
    /// The seconds of each probe, at each size so far.
    known: BTreeMap<(usize, Probe), f64>,
}

impl<'a> Limits<'a> {
    /// # Safety
    /// Every rank's area in the prober's side channel holds the largest case.
    pub unsafe fn new(prober: Prober<'a>, ranks: usize) -> Self {
        Self { prober, ranks, signal_latencies: BTreeMap::new(), known: BTreeMap::new() }
    }

    /// The lower bound for `case`, in seconds. It is a collective, which may overwrite `scratch`.
    pub fn least(&mut self, case: &Case, placement: Placement, scratch: &mut [u8]) -> Result<f64> {
        let mut least = match self.signal_latencies.entry(signals(case)) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(new) => *new.insert(self.prober.signal_latency(signals(case))?),
        };
        for (probe, bytes) in work(case, self.ranks, placement).into_iter().filter(|&(_, bytes)| bytes > LINE)
        {
            // The first cache line can arrive with the signal. Subtracting it also removes the cost of
            // reading the clock.
            let first_line = self.seconds(probe, &mut scratch[..LINE])?;
            least += (self.seconds(probe, &mut scratch[..bytes])? - first_line).max(0.0);
        }
        Ok(least)
    }

    /// The copy rates at the size of `case`, if that is more than a cache line. It is a collective too.
    pub fn copies(&mut self, case: &Case, scratch: &mut [u8]) -> Result<Option<Copies>> {
        if case.bytes <= LINE {
            return Ok(None);
        }
        let mut rate = |probe| {
            self.seconds(probe, &mut scratch[..case.bytes]).map(|time| case.bytes as f64 / time / 1e9)
        };
        Ok(Some(Copies { own_gb_per_s: rate(Probe::Own)?, peer_gb_per_s: rate(Probe::Peer)? }))
    }

    fn seconds(&mut self, probe: Probe, scratch: &mut [u8]) -> Result<f64> {
        let key = (scratch.len(), probe);
        if !self.known.contains_key(&key) {
            // SAFETY: by the condition of `new`. All ranks have the same cases, and so make the same calls.
            self.known.insert(key, unsafe { self.prober.time(probe, scratch) }?);
        }
        Ok(self.known[&key])
    }
}

fn signals(case: &Case) -> SignalPattern {
    match case.collective {
        AllReduce | ReduceScatter | AllGather | AllToAll | Barrier => SignalPattern::FromAll,
        Reduce | Gather => SignalPattern::ToRoot,
        Broadcast | Scatter => SignalPattern::FromRoot,
        SendRecv => SignalPattern::FromNext,
    }
}

/// What the busiest rank must do: probes, each with its size.
fn work(case: &Case, ranks: usize, placement: Placement) -> Vec<(Probe, usize)> {
    let (all, block) = (case.bytes, case.bytes / ranks);
    let mut work = match case.collective {
        AllReduce => vec![(Probe::Reduce, all), (Probe::Slices, all)],
        ReduceScatter => vec![(Probe::Reduce, all)],
        AllGather => vec![(Probe::Slices, all)],
        Reduce => vec![(Probe::Alone, all)],
        Gather => vec![(Probe::Alone, all - block)],
        Broadcast => vec![(Probe::Root, all)],
        Scatter => vec![(Probe::Peer, block)],
        AllToAll => vec![(Probe::Peer, all - block)],
        SendRecv => vec![(Probe::Peer, all)],
        Barrier => vec![],
    };
    if placement == Placement::OutOfPlace && matches!(case.collective, AllGather | Gather | AllToAll) {
        work.push((Probe::Own, block));
    }
    work
}
