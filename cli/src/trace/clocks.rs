//! Aligning the hosts' clocks.
//!
//! Ranks finish a synchronising collective, such as an all-reduce, at about the same time, and none before
//! all have started it. So the ones that two hosts share show how far their clocks differ, and how that
//! drifts.

use std::collections::HashMap;

use oxccl::trace::{Lane, Outcome, Recording};

use super::pretty;

/// Each interval of this many nanoseconds gets an estimate of its own, if it has enough synchronising
/// collectives.
const INTERVAL: i64 = 1_000_000_000;
const MIN_SYNC_POINTS: usize = 9;

/// One synchronising collective: its start and end on an aligned clock, and on the clock to be aligned.
#[derive(Clone, Copy)]
struct SyncPoint {
    known: [i64; 2],
    other: [i64; 2],
}

/// What to add to a clock at some of its times, in order.
struct Correction(Vec<(i64, i64)>);

impl Correction {
    fn estimate(mut sync_points: Vec<SyncPoint>) -> Self {
        sync_points.sort_by_key(|sync_point| sync_point.other[1]);
        let (mut points, mut rest) = (Vec::new(), &sync_points[..]);
        while let Some(first) = rest.first() {
            let length = rest
                .partition_point(|sync_point| sync_point.other[1] - first.other[1] < INTERVAL)
                .max(MIN_SYNC_POINTS);
            let (interval, later) =
                rest.split_at(if rest.len() < length + MIN_SYNC_POINTS { rest.len() } else { length });
            let mut gaps: Vec<_> =
                interval.iter().map(|sync_point| sync_point.known[1] - sync_point.other[1]).collect();
            gaps.sort_unstable();
            let least = interval
                .iter()
                .map(|sync_point| sync_point.known[0] - sync_point.other[1])
                .fold(i64::MIN, i64::max);
            let most = interval
                .iter()
                .map(|sync_point| sync_point.known[1] - sync_point.other[0])
                .fold(i64::MAX, i64::min);
            let median = gaps[gaps.len() / 2];
            // Drift within the interval can make the bounds cross.
            points.push((
                interval[interval.len() / 2].other[1],
                if least <= most { median.clamp(least, most) } else { median },
            ));
            rest = later;
        }
        Self(points)
    }

    fn at(&self, time: i64) -> i64 {
        let next = self.0.partition_point(|&(at, _)| at <= time);
        match (next.checked_sub(1).map(|before| self.0[before]), self.0.get(next)) {
            (Some((start, from)), Some(&(end, to))) => {
                from + ((to as f64 - from as f64) * (time - start) as f64 / (end - start) as f64) as i64
            }
            (Some((_, only)), None) | (None, Some(&(_, only))) => only,
            (None, None) => 0,
        }
    }

    fn apply(&self, recording: &mut Recording) {
        let correct = |time: &mut i64| *time = time.saturating_add(self.at(*time)).clamp(0, (1 << 62) - 1);
        for call in &mut recording.calls {
            let steps = call.steps.iter_mut().flat_map(|step| [&mut step.start, &mut step.end]);
            steps.chain([&mut call.start, &mut call.arrival, &mut call.end]).for_each(correct);
        }
    }
}

/// The start and the end of each of a rank's synchronising collectives, by communicator and number.
fn sync_points(recording: &Recording) -> impl Iterator<Item = ((u64, u64), [i64; 2])> {
    let calls = recording.calls.iter();
    calls
        .filter(|call| {
            call.is_meeting && call.lane == Lane::Collectives && call.outcome == Outcome::Succeeded
        })
        .map(|call| ((recording.communicator, call.number), [call.start, call.end]))
}

/// Moves all times to the clock of the first recording, and says what it did.
pub fn align(recordings: &mut [Recording]) -> String {
    let mut pending: Vec<(String, String)> = Vec::new();
    for Recording { clock, host, .. } in &*recordings {
        if pending.iter().all(|(known, _)| known != clock) {
            pending.push((clock.clone(), host.clone()));
        }
    }
    let (mut known, mut text) = (HashMap::new(), String::new());
    let mut aligned = Some(pending.remove(0).0);
    while let Some(clock) = aligned.take() {
        for (key, times) in recordings.iter().filter(|each| each.clock == clock).flat_map(sync_points) {
            known.entry(key).or_insert(times);
        }
        let shared = |clock: &str| -> Vec<_> {
            let own = recordings.iter().filter(|each| each.clock == clock).flat_map(sync_points);
            own.filter_map(|(key, other)| Some(SyncPoint { known: *known.get(&key)?, other })).collect()
        };
        let mut candidates = pending.iter().map(|(clock, _)| shared(clock)).enumerate();
        if let Some((index, sync_points)) = candidates.find(|(_, sync_points)| !sync_points.is_empty()) {
            let ((clock, host), correction) = (pending.remove(index), Correction::estimate(sync_points));
            recordings.iter_mut().filter(|each| each.clock == clock).for_each(|each| correction.apply(each));
            text += &format!("The clock of {host} was moved by {}.\n", pretty(correction.0[0].1));
            aligned = Some(clock);
        }
    }
    for (_, host) in pending {
        text += &format!(
            "The clock of {host} is taken as it is: no finished collective without a root ties it to the others.\n"
        );
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_offset_and_a_drift_are_found_though_one_side_is_always_late() {
        // The other clock is 3 s behind and loses 50 us a second. Its rank comes 5 ms late.
        let on_other = |time: i64| time - 3_000_000_000 - time / 20_000;
        let sync_point = |index: i64| {
            let start = 10_000_000_000 + index * 20_000_000;
            let (late, end) = (start + 5_000_000, start + 5_040_000);
            SyncPoint { known: [start, end], other: [on_other(late), on_other(end + index % 5 * 1000)] }
        };
        let correction = Correction::estimate((0..3000).map(sync_point).collect());
        for time in [11_000_000_000, 40_000_000_000, 69_000_000_000] {
            let error = on_other(time) + correction.at(on_other(time)) - time;
            assert!(error.abs() < 30_000, "{error} ns at {time}");
        }
    }

    #[test]
    fn no_rank_ends_a_collective_before_another_starts_it() {
        // The other rank is mostly slow to end, which misleads the median.
        let sync_point = |index: i64| {
            let start = index * 1_000_000;
            SyncPoint {
                known: [start, start + 100],
                other: [start, start + if index == 3 { 100 } else { 9000 }],
            }
        };
        assert_eq!(Correction::estimate((0..9).map(sync_point).collect()).at(0), -100);
    }
}
