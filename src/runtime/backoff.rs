//! What a thread does between polls that move nothing: it spins, then yields its core, and at last sleeps.
//!
//! A yield costs little on a core of its own, and is the fastest way to hand a shared core to a peer. But beside a
//! busy process it gives away a whole time slice, whereas a thread that sleeps gets the core back when it is
//! woken. So a thread whose yield comes back late stops yielding for a while.

use std::cell::Cell;
use std::thread;
use std::time::{Duration, Instant};

/// Polls without a system call, which cover a peer that is at most some microseconds behind.
const BUSY_POLLS: u32 = 512;

/// With more ranks than cores, a wait yields about as often as costs the CPU time of a sleep and a wake-up. More
/// would use up a cgroup's quota.
const CROWDED_YIELDS: u32 = 64;

/// A yield that takes this long has given the core to a thread that does not wait.
const LATE_YIELD: Duration = Duration::from_micros(500);

/// The time without yields grows by this factor, up to the limit, for as long as the core stays busy.
const GROWTH: u32 = 4;
const LONGEST_WITHOUT_YIELDS: Duration = Duration::from_secs(1);

/// A late yield within this time of the last period without yields shows that the core is still busy.
const STILL_BUSY_WITHIN: Duration = Duration::from_millis(20);

/// Work that sends no wake-up is polled between naps, which grow with the wait from the first to the second.
const NAPS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));
/// The share of a wait that its last nap may add.
const NAP_DIVISOR: u32 = 64;

thread_local! {
    static BUSY_CORE: Cell<Option<BusyCore>> = const { Cell::new(None) };
}

/// A period in which a thread does not yield.
#[derive(Clone, Copy)]
struct BusyCore {
    length: Duration,
    end: Instant,
}

impl BusyCore {
    /// The period that follows a yield from `start` to `end`. One late yield may be chance, and costs little.
    fn after(last: Option<Self>, start: Instant, end: Instant) -> Self {
        let length = match last {
            Some(last) if start < last.end + STILL_BUSY_WITHIN => last.length * GROWTH,
            _ => end - start,
        };
        let length = length.min(LONGEST_WITHOUT_YIELDS);
        Self { length, end: end + length }
    }
}

/// How long a wait stays awake.
#[derive(Clone, Copy)]
pub(crate) struct Spin {
    /// `OXCCL_SPIN`.
    pub time: Duration,
    /// The job has more ranks than cores, so a peer may be waiting for this one.
    pub is_crowded: bool,
}

impl Spin {
    /// Whether a wait may poll without giving up its core.
    pub fn is_busy(self) -> bool {
        !self.time.is_zero() && !self.is_crowded
    }
}

/// The state of one wait, since something last moved.
pub(super) struct Backoff {
    spin: Spin,
    busy_polls: u32,
    yields: u32,
    idle_since: Option<Instant>,
}

impl Backoff {
    #[inline(always)]
    pub fn new(spin: Spin) -> Self {
        Self { spin, busy_polls: if spin.is_busy() { BUSY_POLLS } else { 0 }, yields: 0, idle_since: None }
    }

    /// Pauses briefly, unless the time for busy polling is over.
    #[inline(always)]
    pub fn spin(&mut self) -> bool {
        let spins = self.busy_polls > 0;
        if spins {
            self.busy_polls -= 1;
            std::hint::spin_loop();
        }
        spins
    }

    /// Yields the core. If it is time to sleep instead, this gives the length of a nap for work that must be polled.
    pub fn yield_or_nap(&mut self) -> Option<Duration> {
        let (start, busy_core) = (Instant::now(), BUSY_CORE.get());
        let waited = start - *self.idle_since.get_or_insert(start);
        if waited >= self.spin.time
            || self.spin.is_crowded && self.yields == CROWDED_YIELDS
            || busy_core.is_some_and(|period| start < period.end)
        {
            return Some((waited / NAP_DIVISOR).clamp(NAPS.0, NAPS.1));
        }
        self.yields = self.yields.saturating_add(1);
        thread::yield_now();
        let end = Instant::now();
        if end - start >= LATE_YIELD {
            BUSY_CORE.set(Some(BusyCore::after(busy_core, start, end)));
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SLICE: Duration = Duration::from_millis(3);

    #[test]
    fn yields_cost_under_one_percent_beside_a_busy_process_and_resume_when_it_ends() {
        let (start, mut last, mut lost) = (Instant::now(), None, Duration::ZERO);
        let mut now = start;
        while now - start < Duration::from_secs(10) {
            let period = BusyCore::after(last, now, now + SLICE);
            (now, last, lost) = (period.end, Some(period), lost + SLICE);
        }
        assert!(lost < (now - start) / 100, "{lost:?}");
        let later = now + 2 * STILL_BUSY_WITHIN;
        assert_eq!(BusyCore::after(last, later, later + SLICE).length, SLICE);
    }

    #[test]
    fn a_thread_on_a_busy_core_sleeps_at_once() {
        let (spin, now) = (Spin { time: Duration::MAX, is_crowded: false }, Instant::now());
        assert_eq!(Backoff::new(spin).yield_or_nap(), None);
        BUSY_CORE.set(Some(BusyCore { length: SLICE, end: now + Duration::from_secs(3600) }));
        assert_eq!(Backoff::new(spin).yield_or_nap(), Some(NAPS.0));
    }
}
