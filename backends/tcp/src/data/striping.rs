//! How many connections a session sends on, and how fast each is. It does no I/O, and reads no clock.
//!
//! While the network holds long messages back, the throughput is measured, and four times as many connections are tried.
//! They stay in use if they are faster. They also stay if the network is no longer the limit: the ranks wait for each
//! other, so no gain may show until all have widened. After a trial that has failed, the next comes later each time.

use std::time::{Duration, Instant};

use super::MAX_FLOWS;

/// The least time between two samples.
const INTERVAL: Duration = Duration::from_millis(4);

/// A measurement has at least this many samples, and bytes.
const SAMPLES: u32 = 5;
const BYTES: u64 = 3 << 20;

/// New connections have this many round trips to get up to speed.
const SLOW_START: u32 = 8;

/// About how many samples an estimated rate remembers.
const SMOOTHING: f32 = 16.0;

const GROWTH: usize = 4;

/// More connections must be this much faster. Those that first bring other interfaces in must only be no slower.
const GAIN: f32 = 1.1;
const GAIN_OF_PATHS: f32 = 0.9;

/// At this many bytes a second, the thread that copies is the limit, and not the network.
const CPU_BOUND: f32 = 2e9;

/// After so many samples in a row in which nothing was held back: one connection needs no help, and several are too many.
const CALM_SAMPLES: (u32, u32) = (16, 256);

/// The first pause between trials, and how often it doubles.
const PAUSE: Duration = Duration::from_millis(100);
const DOUBLINGS: u32 = 7;

/// One connection at one moment.
#[derive(Clone, Copy, Default)]
pub(super) struct Sample {
    /// The same for connections to one address, and below [`MAX_FLOWS`].
    pub path: usize,
    pub written: u64,
    pub acknowledged: u64,
    /// It has bytes on the wire.
    pub is_busy: bool,
    /// Its bytes wait although the receiver has room for them. So it waits for the network, and not for either process.
    pub is_held_back: bool,
}

/// For the connections that are `chosen`: how many bytes have arrived between two samples, and whether some connection
/// was busy in each.
fn progress(before: &[Sample], after: &[Sample], chosen: &dyn Fn(usize, &Sample) -> bool) -> (u64, bool) {
    let (mut bytes, mut was_busy, mut is_busy) = (0, false, false);
    for (_, (before, after)) in
        before.iter().zip(after).enumerate().filter(|(index, (_, flow))| chosen(*index, flow))
    {
        bytes += after.acknowledged.saturating_sub(before.acknowledged);
        (was_busy, is_busy) = (was_busy | before.is_busy, is_busy | after.is_busy);
    }
    (bytes, was_busy && is_busy)
}

/// Estimates in bytes a second. One that is unknown is 0, and counts as the fastest.
#[derive(Default)]
struct Rates {
    each: [f32; MAX_FLOWS],
    fastest: f32,
}

impl Rates {
    fn get(&self, index: usize) -> f32 {
        if self.each[index] > 0.0 { self.each[index] } else { self.fastest.max(1.0) }
    }

    fn learn(&mut self, index: usize, (bytes, was_busy): (u64, bool), time: Duration) {
        let (rate, seen) = (self.get(index), bytes as f32 / time.as_secs_f32());
        // What has kept up may be faster than it has had to show.
        let seen = if was_busy { seen } else { seen.max((rate * 1.25).min(self.fastest)) };
        self.each[index] = (rate + (seen - rate) / SMOOTHING).max(self.fastest / 1024.0);
        self.fastest = self.each.into_iter().fold(0.0, f32::max);
    }
}

#[derive(Default)]
struct Measurement {
    bytes: u64,
    time: Duration,
    samples: u32,
    held_back: u32,
}

#[derive(Default)]
pub(super) struct Striping {
    /// How often the width has grown.
    level: u32,
    /// Of each connection, and of each path.
    flows: Rates,
    paths: Rates,
    /// One connection carries all that a thread can copy.
    pub is_cpu_bound: bool,
    /// When the next sample is due, while long messages flow.
    pub due: Option<Instant>,
    last: Option<(Instant, Vec<Sample>)>,
    measured: Measurement,
    /// Nothing is measured before this.
    not_before: Option<Instant>,
    /// Nor before so many bytes have arrived, which were queued under another width.
    backlog: u64,
    /// During a trial, the throughput before it.
    baseline: Option<f32>,
    calm: u32,
    /// How many pauses there have been.
    pauses: u32,
}

impl Striping {
    /// How many connections to send on, if there are as many.
    #[inline]
    pub fn width(&self) -> usize {
        1 << (self.level * GROWTH.ilog2())
    }

    /// Of the connections that have room, the one that would deliver `bytes` first: on the path that would, since its
    /// connections share a link. Each connection has a path, some bytes queued, and room or not.
    pub fn choose(&self, flows: &[(usize, u64, bool)], bytes: usize) -> Option<usize> {
        let mut on_path = [0; MAX_FLOWS];
        flows.iter().for_each(|&(path, queued, _)| on_path[path] += queued);
        let delay = |queued: u64, rate: f32| ((queued + bytes as u64) as f32 / rate).to_bits();
        (0..flows.len()).filter(|&index| flows[index].2).min_by_key(|&index| {
            let (path, queued, _) = flows[index];
            (delay(on_path[path], self.paths.get(path)), delay(queued, self.flows.get(index)))
        })
    }

    /// A long message is being sent. Returns whether that has made a sample due.
    pub fn start(&mut self, now: Instant) -> bool {
        let is_wanted = self.due.is_none() && (self.level > 0 || self.not_before <= Some(now));
        if is_wanted {
            self.due = Some(now);
        }
        is_wanted
    }

    /// Returns whether the width has grown, and so needs more connections.
    pub fn sample(&mut self, now: Instant, flows: Vec<Sample>, round_trip: Duration) -> bool {
        self.due = Some(now + INTERVAL.max(round_trip));
        let Some((then, before)) = self.last.replace((now, flows.clone())) else { return false };
        if before.len() != flows.len() {
            self.wait(now, self.baseline.map_or(Duration::ZERO, |_| round_trip * SLOW_START));
            return false;
        }
        let (bytes, was_busy) = progress(&before, &flows, &|_, _| true);
        for which in 0..flows.len().min(self.width()) {
            self.flows.learn(which, progress(&before, &flows, &|index, _| index == which), now - then);
            if flows[which].path == which {
                self.paths.learn(which, progress(&before, &flows, &|_, flow| flow.path == which), now - then);
            }
        }
        let is_held_back = flows.iter().any(|flow| flow.is_held_back);
        self.calm = if is_held_back { 0 } else { self.calm + 1 };
        let is_fast = self.level == 0 && bytes as f32 >= CPU_BOUND * (now - then).as_secs_f32();
        self.is_cpu_bound |= is_fast;
        if is_fast || self.level == 0 && self.calm >= CALM_SAMPLES.0 {
            self.give_up(now);
        } else if self.calm >= CALM_SAMPLES.1 {
            (self.level, self.baseline, self.calm) = (self.level - 1, None, 0);
            self.wait(now, Duration::ZERO);
        }
        let is_idle = bytes == 0 && !flows.iter().any(|flow| flow.is_busy);
        if is_idle || self.level == 0 && self.not_before > Some(now) {
            (self.due, self.last) = (None, None);
        }
        let was_settling = self.backlog > 0;
        self.backlog = self.backlog.saturating_sub(bytes);
        if !was_busy || was_settling || self.not_before > Some(then) {
            return false;
        }
        let measured = &mut self.measured;
        (measured.bytes, measured.time) = (measured.bytes + bytes, measured.time + (now - then));
        (measured.samples, measured.held_back) =
            (measured.samples + 1, measured.held_back + u32::from(is_held_back));
        measured.samples >= SAMPLES && measured.bytes >= BYTES && self.conclude(now, &flows, round_trip)
    }

    fn conclude(&mut self, now: Instant, flows: &[Sample], round_trip: Duration) -> bool {
        let Measurement { bytes, time, samples, held_back } = std::mem::take(&mut self.measured);
        let (rate, is_limited) = (bytes as f32 / time.as_secs_f32(), 2 * held_back > samples);
        let gain = if self.level == 1 && flows.iter().any(|flow| flow.path != flows[0].path) {
            GAIN_OF_PATHS
        } else {
            GAIN
        };
        let has_more = flows.len() * GROWTH > self.width();
        self.backlog = flows.iter().map(|flow| flow.written - flow.acknowledged).sum();
        match self.baseline.take() {
            Some(former) if !has_more || is_limited && rate < gain * former => {
                self.level -= 1;
                self.give_up(now);
            }
            _ if is_limited && self.width() < MAX_FLOWS => {
                (self.level, self.baseline, self.is_cpu_bound) = (self.level + 1, Some(rate), false);
                self.wait(now, INTERVAL + round_trip * SLOW_START);
                return true;
            }
            _ if self.level == 0 => self.give_up(now),
            _ => {}
        }
        false
    }

    fn wait(&mut self, now: Instant, time: Duration) {
        (self.not_before, self.measured) = (self.not_before.max(Some(now + time)), Measurement::default());
    }

    fn give_up(&mut self, now: Instant) {
        self.wait(now, PAUSE * (1 << self.pauses.min(DOUBLINGS)));
        (self.pauses, self.calm) = (self.pauses + 1, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The state after a simulated minute, for how many milliseconds it used each width, and how many samples it took.
    struct Outcome {
        striping: Striping,
        widths: [u32; MAX_FLOWS + 1],
        samples: u32,
    }

    /// The network is the limit for the first `limited` milliseconds. `rate` gives a connection's bytes a millisecond,
    /// for its index and the width.
    fn simulate(limited: u64, rate: impl Fn(usize, usize) -> u64) -> Outcome {
        simulate_on(1, limited, rate)
    }

    fn simulate_on(paths: usize, limited: u64, rate: impl Fn(usize, usize) -> u64) -> Outcome {
        let (mut striping, mut flows) = (Striping::default(), vec![Sample::default()]);
        let (start, mut widths, mut samples) = (Instant::now(), [0; MAX_FLOWS + 1], 0);
        for time in 0..60_000 {
            let now = start + Duration::from_millis(time);
            striping.start(now);
            widths[striping.width()] += 1;
            for (index, flow) in flows.iter_mut().enumerate() {
                (flow.path, flow.is_busy) = (index % paths, index < striping.width());
                flow.is_held_back = flow.is_busy && time < limited;
                flow.acknowledged += if flow.is_busy { rate(index, striping.width()) } else { 0 };
                flow.written = flow.acknowledged;
            }
            if striping.due.is_some_and(|due| due <= now) {
                samples += 1;
                if striping.sample(now, flows.clone(), Duration::from_micros(100)) {
                    flows.resize(flows.len().max(striping.width()), Sample::default());
                }
            }
        }
        Outcome { striping, widths, samples }
    }

    #[test]
    fn a_limit_on_each_flow_is_met_with_all_connections_within_a_tenth_of_a_second() {
        let Outcome { widths, .. } = simulate(u64::MAX, |_, _| 125_000);
        assert!(widths[MAX_FLOWS] > 59_900, "{widths:?}");
    }

    #[test]
    fn connections_stop_growing_where_the_link_is_full() {
        for (link, best) in [(125_000, 1), (400_000, 4)] {
            let Outcome { widths, .. } = simulate(u64::MAX, |_, width| (link / width as u64).min(125_000));
            assert!(widths[best] > 59_400, "{widths:?}");
        }
    }

    #[test]
    fn a_connection_that_waits_for_a_process_or_is_fast_gets_no_help_and_is_seldom_sampled() {
        for (limited, rate) in [(0, 125_000), (u64::MAX, 3_000_000)] {
            let Outcome { striping, widths, samples } = simulate(limited, |_, _| rate);
            assert!(widths[1] == 60_000 && samples < 100, "{widths:?}, {samples}");
            assert_eq!(striping.is_cpu_bound, limited > 0);
        }
    }

    #[test]
    fn connections_go_out_of_use_when_the_network_stops_being_the_limit() {
        let Outcome { widths, .. } = simulate(1000, |_, _| 125_000);
        assert!(widths[MAX_FLOWS] > 900 && widths[1] > 56_000, "{widths:?}");
    }

    #[test]
    fn another_interface_is_used_unless_that_is_slower() {
        for (together, best) in [(125_000, 4), (100_000, 1)] {
            let rate = |_, width| if width == 1 { 125_000 } else { together / width as u64 };
            let Outcome { widths, .. } = simulate_on(2, u64::MAX, rate);
            assert!(widths[best] > 59_400, "{widths:?}");
        }
    }

    #[test]
    fn pieces_are_dealt_in_proportion_to_the_rates_of_connections_and_of_paths() {
        for paths in [1, 2] {
            let Outcome { striping, .. } =
                simulate_on(paths, u64::MAX, |index, _| [400_000, 100_000][index % 2]);
            let mut flows: Vec<_> = (0..MAX_FLOWS).map(|index| (index % paths, 0, true)).collect();
            for _ in 0..4000 {
                let index = striping.choose(&flows, 1).unwrap();
                flows[index].1 += 1;
            }
            assert!(
                flows.chunks(2).all(|pair| pair[0].1.abs_diff(400) < 5 && pair[1].1.abs_diff(100) < 5),
                "{flows:?}"
            );
        }
    }
}
