//! Sleeping and waking, at no cost to ranks that never sleep.
//!
//! A rank that is about to sleep takes a ticket from its own [`Notifier`], adds itself to the [`Watchers`] of
//! each rank that it waits for, checks its condition again, and sleeps. A rank that has set a flag fences,
//! and notifies each of its watchers. With a fence on both sides, at least one of the two sees the other's
//! write.

use std::time::Duration;

use crate::MAX_RANKS;
use crate::sync::{AtomicU64, Futex, Ordering, fence};

/// What one rank's threads sleep on.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Notifier(Futex);

impl Notifier {
    /// The count of notifications. Read it before the last check of the awaited condition.
    pub fn ticket(&self) -> u32 {
        self.0.0.load(Ordering::Acquire)
    }

    /// Sleeps for at most `timeout`, unless there has been a notification since `ticket` was taken.
    pub fn sleep(&self, ticket: u32, timeout: Duration) {
        self.0.wait(ticket, timeout);
    }

    /// Wakes every sleeper, with a system call.
    pub fn notify(&self) {
        self.0.0.fetch_add(1, Ordering::Release);
        self.0.wake_all();
    }
}

/// The set of ranks that sleep until one rank signals.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Watchers([AtomicU64; MAX_RANKS / 64]);

impl Watchers {
    pub fn add(&self, rank: usize) {
        self.0[rank / 64].fetch_or(1 << (rank % 64), Ordering::AcqRel);
        fence(Ordering::SeqCst);
    }

    #[inline(always)]
    pub fn any(&self) -> bool {
        self.0.iter().fold(0, |any, word| any | word.load(Ordering::Relaxed)) != 0
    }

    /// Empties the set into `wake`.
    pub fn take(&self, mut wake: impl FnMut(usize)) {
        for (index, word) in self.0.iter().enumerate() {
            let mut ranks =
                if word.load(Ordering::Relaxed) == 0 { 0 } else { word.swap(0, Ordering::AcqRel) };
            while ranks != 0 {
                wake(index * 64 + ranks.trailing_zeros() as usize);
                ranks &= ranks - 1;
            }
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use super::*;

    #[test]
    fn a_notification_that_wraps_the_count_still_ends_a_sleep() {
        let notifier = Notifier::default();
        notifier.0.0.store(u32::MAX, Ordering::Relaxed);
        let (ticket, start) = (notifier.ticket(), std::time::Instant::now());
        notifier.notify();
        notifier.sleep(ticket, Duration::from_secs(60));
        assert!(notifier.ticket() == 0 && start.elapsed() < Duration::from_secs(60));
    }
}
