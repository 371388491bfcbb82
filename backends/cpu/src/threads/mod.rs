//! Splits a long copy or reduction among threads.
//!
//! Idle OpenMP threads spin on their cores for up to 200 ms, so threads of our own would compete with them.
//! In a process that has OpenMP we therefore use its [team](openmp), and only otherwise start a [pool](pool).

mod openmp;
mod pool;

use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use crate::allowance::{self, Allowance};
use crate::cache::LINE;
use openmp::{Team, TeamState};
use pool::Pool;

/// A shorter part takes little longer to do than to hand to another core.
const MIN_PART: usize = 16 << 10;

/// Does part `index` of `count`. It never unwinds.
type Parts<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// The threads of one queue.
pub struct Threads {
    allowance: Allowance,
    /// Chosen on first need, since an application may load OpenMP after it has made its communicators.
    helpers: Mutex<Option<Helpers>>,
}

enum Helpers {
    Team(Team, TeamState),
    Pool(Pool),
    None,
}

impl Threads {
    pub fn new(allowance: Allowance) -> Option<Self> {
        (allowance.threads > 1).then(|| Self { allowance, helpers: Mutex::new(None) })
    }

    /// Calls `work` on ranges that partition `0..bytes` and start at multiples of a cache line. `sources`
    /// bytes are read for each byte of a range.
    pub fn split(&self, bytes: usize, sources: usize, work: &(dyn Fn(Range<usize>) + Sync)) {
        let most = self.allowance.threads.min(bytes * sources / MIN_PART);
        let helpers = self.helpers.try_lock().ok().filter(|_| most > 1 && allowance::may_use_helpers());
        let Some(mut helpers) = helpers else { return work(0..bytes) };

        let has_panicked = AtomicBool::new(false);
        let parts = |index, count| {
            if panic::catch_unwind(AssertUnwindSafe(|| work(part(bytes, index, count)))).is_err() {
                has_panicked.store(true, Ordering::Relaxed);
            }
        };
        match helpers.get_or_insert_with(|| self.find_helpers()) {
            Helpers::Team(team, state) => {
                let can_help = team.is_free(self.allowance.cores) && state.is_started(team);
                if can_help { team.run(most, &parts) } else { parts(0, 1) }
            }
            Helpers::Pool(pool) => pool.run(most, bytes * sources, &parts),
            Helpers::None => parts(0, 1),
        }
        drop(helpers);
        assert!(!has_panicked.into_inner(), "a part of a reduction panicked");
    }

    #[cold]
    fn find_helpers(&self) -> Helpers {
        let Allowance { threads, cores, spawn } = self.allowance;
        match Team::loaded() {
            Some(team) if team.is_usable() => Helpers::Team(team, TeamState::RecheckAt(Instant::now())),
            None if cores > 1 => Helpers::Pool(Pool::new(threads.min(cores) - 1, spawn)),
            _ => Helpers::None,
        }
    }
}

fn part(bytes: usize, index: usize, count: usize) -> Range<usize> {
    let length = bytes.div_ceil(count).next_multiple_of(LINE);
    (index * length).min(bytes)..((index + 1) * length).min(bytes)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::AtomicUsize;
    use std::thread;
    use std::time::{Duration, Instant};

    use super::*;

    const BYTES: usize = (4 << 20) + 2;

    fn threads(threads: usize) -> Threads {
        let spawn: allowance::Spawn = |_, body| Ok(thread::spawn(body));
        Threads::new(Allowance { threads, cores: threads, spawn }).unwrap()
    }

    /// Whether all of `count` parts were under way at once, within `timeout`.
    fn parts_overlap(threads: &Threads, count: usize, timeout: Duration) -> bool {
        let (start, inside, have_overlapped) = (Instant::now(), AtomicUsize::new(0), AtomicBool::new(false));
        threads.split(BYTES, 1, &|_| {
            have_overlapped.fetch_or(inside.fetch_add(1, Ordering::SeqCst) + 1 == count, Ordering::SeqCst);
            while !have_overlapped.load(Ordering::SeqCst) && start.elapsed() < timeout {
                thread::sleep(Duration::from_millis(1));
            }
            inside.fetch_sub(1, Ordering::SeqCst);
        });
        have_overlapped.into_inner()
    }

    #[test]
    fn parts_cover_every_byte_once() {
        for (bytes, count) in [(0, 3), (1, 2), (65, 16), (4096, 3), (BYTES, 7)] {
            let end = (0..count).map(|index| part(bytes, index, count)).fold(0, |end, part| {
                assert!(part.start == end && (part.is_empty() || part.start.is_multiple_of(LINE)));
                part.end
            });
            assert_eq!(end, bytes);
        }
    }

    #[test]
    fn every_thread_takes_a_part_and_does_so_again_after_a_rest() {
        let threads = threads(5);
        for _ in 0..3 {
            assert!((0..20).any(|_| parts_overlap(&threads, 5, Duration::from_secs(1))));
            thread::sleep(Duration::from_millis(20));
        }
    }

    #[test]
    fn a_thread_that_works_alone_gets_no_help() {
        crate::work_alone();
        threads(2).split(BYTES, 1, &|part| assert_eq!(part, 0..BYTES));
    }

    #[test]
    fn a_panic_in_any_part_reaches_the_caller() {
        let threads = threads(3);
        let split = || threads.split(BYTES, 1, &|part| assert!(part.end < BYTES));
        assert!(panic::catch_unwind(AssertUnwindSafe(split)).is_err());
    }
}
