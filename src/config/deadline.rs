//! Deadlines and warnings for start-up.

use std::cell::Cell;
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result, error};

use crate::config::format::{list, pretty_duration};
use crate::config::log::{Level, log};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A thread that waits for a deadline checks it at least this often.
pub(crate) const LONGEST_SLEEP: Duration = Duration::from_millis(200);

/// A longer gap between two checks means that this rank was suspended, and does not count against its peers.
const LONGEST_GAP: Duration = Duration::from_millis(400);

/// This thread's clock, which leaves out the time in which it was suspended.
fn time_awake() -> Duration {
    thread_local! {
        static LAST: Cell<Option<(Instant, Duration)>> = const { Cell::new(None) };
    }
    let now = Instant::now();
    let awake = LAST.get().map_or(Duration::ZERO, |(then, awake)| awake + (now - then).min(LONGEST_GAP));
    LAST.set(Some((now, awake)));
    awake
}

/// A deadline on the clock of the thread that created it, which stops while the process is suspended.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    start: Duration,
    timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        Self { start: time_awake(), timeout }
    }

    pub fn timeout(self) -> Duration {
        self.timeout
    }

    pub fn elapsed(self) -> Duration {
        time_awake().saturating_sub(self.start)
    }

    pub fn left(self) -> Duration {
        self.timeout.saturating_sub(self.elapsed())
    }

    /// Fails if the time is up while waiting for `rank`.
    pub fn check(self, rank: usize) -> Result<()> {
        if self.left().is_zero() { Err(self.missed(&[rank])) } else { Ok(()) }
    }

    pub fn missed(self, ranks: &[usize]) -> Error {
        let (timeout, ranks) = (pretty_duration(self.timeout), names(ranks));
        error!(Timeout, "set-up timed out after {timeout} (OXCCL_TIMEOUT), waiting for {ranks}")
    }
}

/// Warns once that a start-up is taking long, and says what it waits for.
pub(crate) struct LongWait {
    /// `None` once it has warned.
    after: Option<Duration>,
}

impl LongWait {
    pub fn new(warn_after: Duration, timeout: Duration) -> Self {
        Self { after: Some(warning_time(warn_after, timeout)) }
    }

    pub fn is_due(&self, deadline: Deadline) -> bool {
        self.after.is_some_and(|after| deadline.elapsed() >= after)
    }

    pub fn warn(&mut self, awaited: &str) {
        if let Some(after) = self.after.take() {
            log!(Level::Warn, "start-up has waited {} for {awaited}", pretty_duration(after));
        }
    }
}

/// The timeout of a wait that must end even if `OXCCL_TIMEOUT` is off: a shrink's, and that of a rank that leaves.
pub fn finite_timeout(timeout: Duration) -> Duration {
    if timeout == Duration::MAX { DEFAULT_TIMEOUT } else { timeout }
}

/// How long a wait lasts before its warning, which comes well before the timeout unless it is off.
pub(crate) fn warning_time(warn_after: Duration, timeout: Duration) -> Duration {
    if warn_after == Duration::MAX { warn_after } else { warn_after.min(timeout / 2) }
}

pub(crate) fn names(ranks: &[usize]) -> String {
    list(ranks, &|rank| format!("rank {rank}"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Settings;

    #[test]
    fn a_finite_timeout_is_the_default_one_only_if_the_setting_is_off() {
        for (text, seconds) in [("off", 1800), ("2s", 2), ("7200s", 7200)] {
            let mut settings = Settings::default();
            settings.set("OXCCL_TIMEOUT", text).unwrap();
            assert_eq!(finite_timeout(settings.timeout()), Duration::from_secs(seconds));
        }
    }
}
