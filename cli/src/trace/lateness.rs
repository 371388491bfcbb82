//! Who came late to a communicator's collectives, how often and by how much.

use std::collections::BTreeMap;

use oxccl::trace::{Lane, Outcome, Recording};

use super::pretty;
use crate::counted;

/// Ranks that start within this many nanoseconds of the median are on time.
const MARGIN: i64 = 50_000;

/// The rows of the table. Ranks beyond it were less late.
const MAX_ROWS: usize = 16;

#[derive(Clone, Copy, Default)]
struct Tally {
    times: usize,
    total: i64,
    /// The longest delay, and the number of its collective.
    worst: (i64, u64),
}

/// `ranks` are those of one communicator whose traces were found.
pub fn report(ranks: &[Recording]) -> String {
    let mut starts: BTreeMap<u64, Vec<i64>> = BTreeMap::new();
    for (index, rank) in ranks.iter().enumerate() {
        for call in rank.calls.iter().filter(|call| call.lane == Lane::Collectives) {
            let starts = starts.entry(call.number).or_default();
            if starts.len() == index {
                starts.push(call.arrival);
            }
        }
    }
    starts.retain(|_, starts| starts.len() == ranks.len());
    let Recording { communicator, size, .. } = ranks[0];
    let (size, collectives) = (counted(size, "rank"), counted(starts.len(), "collective"));
    let mut text = format!("Communicator {communicator:016x}: {size}, {collectives} in common\n");
    text += &table(ranks, &tally(ranks.len(), &starts));
    text.extend(remarks(ranks).iter().map(|remark| format!("  {remark}\n")));
    text + "\n"
}

fn tally(ranks: usize, starts: &BTreeMap<u64, Vec<i64>>) -> Vec<Tally> {
    let mut tallies = vec![Tally::default(); ranks];
    for (&number, starts) in starts {
        let mut sorted = starts.clone();
        sorted.sort_unstable();
        // The lower median, so that one of two ranks can be late.
        let median = sorted[(ranks - 1) / 2];
        for (tally, start) in tallies.iter_mut().zip(starts).filter(|(_, start)| **start - median > MARGIN) {
            (tally.times, tally.total) = (tally.times + 1, tally.total.saturating_add(start - median));
            tally.worst = tally.worst.max((start - median, number));
        }
    }
    tallies
}

fn table(ranks: &[Recording], tallies: &[Tally]) -> String {
    let mut rows: Vec<_> = ranks.iter().zip(tallies).filter(|(_, tally)| tally.times > 0).collect();
    rows.sort_by_key(|(_, tally)| -tally.total);
    let Some(&(latest, &Tally { times, total, .. })) = rows.first() else {
        return format!("  No rank was more than {} late.\n", pretty(MARGIN));
    };
    let times = counted(times, "time");
    let mut text = format!("  Rank {} was latest: {times}, by {} in all.\n", latest.rank, pretty(total));
    text += "   rank  times late      total       mean      worst  in collective  host\n";
    for (Recording { rank, host, .. }, &Tally { times, total, worst: (worst, number) }) in
        rows.into_iter().take(MAX_ROWS)
    {
        let [total, mean, worst] = [total, total / times as i64, worst].map(pretty);
        text += &format!("  {rank:5}  {times:10} {total:>10} {mean:>10} {worst:>10}  {number:13}  {host}\n");
    }
    text
}

fn remarks(ranks: &[Recording]) -> Vec<String> {
    let mut remarks = Vec::new();
    let missing: Vec<_> = (0..ranks[0].size)
        .filter(|&rank| ranks.binary_search_by_key(&rank, |each| each.rank).is_err())
        .collect();
    if let Some(first) = missing.first() {
        let more = if missing.len() > 1 { format!(" and {} more", missing.len() - 1) } else { String::new() };
        remarks.push(format!("There is no trace of rank {first}{more}."));
    }
    if ranks.iter().any(|rank| rank.is_partial) {
        remarks.push("Only the last calls were kept; OXCCL_TRACE_SIZE sets how many.".into());
    }
    for Recording { rank, calls, is_closed, .. } in ranks {
        let last = calls.iter().rfind(|call| call.outcome != Outcome::Succeeded).or(calls.last());
        let call = last.map(|call| (call.outcome, format!("call {}, {}", call.number, call.description)));
        remarks.extend(match (call, is_closed) {
            (Some((Outcome::Failed, call)), _) => Some(format!("Rank {rank} failed in {call}.")),
            (Some((Outcome::Unfinished, call)), _) => {
                Some(format!("The trace of rank {rank} breaks off in {call}."))
            }
            (Some((_, call)), false) => Some(format!("The trace of rank {rank} breaks off after {call}.")),
            (None, false) => Some(format!("The trace of rank {rank} breaks off before any call.")),
            (_, true) => None,
        });
    }
    remarks
}
