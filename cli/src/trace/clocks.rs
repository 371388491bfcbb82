//! Putting hosts on one clock.
//!
//! Ranks end a meeting at about the same time, however late one came, and none before all have started.
//! So the meetings that two hosts share show how far their clocks differ, and how that drifts.

use std::collections::HashMap;

use oxccl::trace::{Lane, Outcome, Recording};

use super::pretty;

/// Each stretch of this many nanoseconds gets an estimate of its own, if it has enough meetings.
const STRETCH: i64 = 1_000_000_000;
const ENOUGH: usize = 9;

/// One meeting, as a known clock and another saw it: the start and the end on each.
#[derive(Clone, Copy)]
struct Meeting {
    known: [i64; 2],
    other: [i64; 2],
}

/// What to add to a clock at some of its times, in order.
struct Correction(Vec<(i64, i64)>);

impl Correction {
    fn estimate(mut meetings: Vec<Meeting>) -> Self {
        meetings.sort_by_key(|meeting| meeting.other[1]);
        let (mut points, mut rest) = (Vec::new(), &meetings[..]);
        while let Some(first) = rest.first() {
            let length =
                rest.partition_point(|meeting| meeting.other[1] - first.other[1] < STRETCH).max(ENOUGH);
            let (stretch, later) =
                rest.split_at(if rest.len() < length + ENOUGH { rest.len() } else { length });
            let mut gaps: Vec<_> =
                stretch.iter().map(|meeting| meeting.known[1] - meeting.other[1]).collect();
            gaps.sort_unstable();
            let least =
                stretch.iter().map(|meeting| meeting.known[0] - meeting.other[1]).fold(i64::MIN, i64::max);
            let most =
                stretch.iter().map(|meeting| meeting.known[1] - meeting.other[0]).fold(i64::MAX, i64::min);
            let median = gaps[gaps.len() / 2];
            // Drift within the stretch can make the bounds cross.
            points.push((
                stretch[stretch.len() / 2].other[1],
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

/// The start and the end of each of a rank's meetings, by communicator and number.
fn meetings(recording: &Recording) -> impl Iterator<Item = ((u64, u64), [i64; 2])> {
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
        for (key, times) in recordings.iter().filter(|each| each.clock == clock).flat_map(meetings) {
            known.entry(key).or_insert(times);
        }
        let shared = |clock: &str| -> Vec<_> {
            let own = recordings.iter().filter(|each| each.clock == clock).flat_map(meetings);
            own.filter_map(|(key, other)| Some(Meeting { known: *known.get(&key)?, other })).collect()
        };
        let mut candidates = pending.iter().map(|(clock, _)| shared(clock)).enumerate();
        if let Some((index, meetings)) = candidates.find(|(_, meetings)| !meetings.is_empty()) {
            let ((clock, host), correction) = (pending.remove(index), Correction::estimate(meetings));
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
        let meeting = |index: i64| {
            let start = 10_000_000_000 + index * 20_000_000;
            let (late, end) = (start + 5_000_000, start + 5_040_000);
            Meeting { known: [start, end], other: [on_other(late), on_other(end + index % 5 * 1000)] }
        };
        let correction = Correction::estimate((0..3000).map(meeting).collect());
        for time in [11_000_000_000, 40_000_000_000, 69_000_000_000] {
            let error = on_other(time) + correction.at(on_other(time)) - time;
            assert!(error.abs() < 30_000, "{error} ns at {time}");
        }
    }

    #[test]
    fn no_rank_ends_a_meeting_before_another_starts_it() {
        // The other rank is mostly slow to end, which misleads the median.
        let meeting = |index: i64| {
            let start = index * 1_000_000;
            Meeting {
                known: [start, start + 100],
                other: [start, start + if index == 3 { 100 } else { 9000 }],
            }
        };
        assert_eq!(Correction::estimate((0..9).map(meeting).collect()).at(0), -100);
    }
}
