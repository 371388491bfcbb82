//! Helpers from a rayon pool.
//!
//! A call comes as a stream of pieces that each take one core some tens of microseconds, which is about what
//! it takes to wake a thread. So a helper stays at its desk from piece to piece, and the caller never waits
//! for one to arrive: it takes back whatever no helper has begun.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::Parts;
use crate::allowance::Spawn;

/// How long a helper looks for more work before it gives its core back.
const LINGER: Duration = Duration::from_micros(100);

/// Helpers are woken once so much has been read with no pause. A shorter call would be over before they came.
const WAKE_AFTER: usize = 1 << 20;

/// After so many looks, the helper that is awaited may have lost its core.
const BUSY_LOOKS: u32 = 4096;

pub struct Pool {
    desks: Arc<[Desk]>,
    spawn: Spawn,
    /// Started on first need. If that fails, the caller does everything.
    workers: Option<Option<Workers>>,
    /// The bytes read since the last pause, and when the last piece ended.
    streak: (usize, Instant),
}

/// Where one helper finds its part. It always has the same one, which may still be in its cache.
#[derive(Default)]
#[repr(align(128))]
struct Desk {
    /// Null, a [`Job`] on offer, or [`TAKEN`].
    job: AtomicPtr<Job<'static>>,
    /// A helper is here, or on its way.
    is_staffed: AtomicBool,
}

struct Job<'a> {
    parts: Parts<'a>,
    count: usize,
}

const TAKEN: *mut Job<'static> = ptr::dangling_mut();

impl Pool {
    pub fn new(helpers: usize, spawn: Spawn) -> Self {
        let desks = (0..helpers).map(|_| Desk::default()).collect();
        Self { desks, spawn, workers: None, streak: (0, Instant::now()) }
    }

    /// Does a piece, which reads `bytes`, in at most `most` parts.
    pub fn run(&mut self, most: usize, bytes: usize, parts: Parts<'_>) {
        let streak = if self.streak.1.elapsed() < LINGER { self.streak.0 } else { 0 }.saturating_add(bytes);
        let helpers = self.desks.len().min(most - 1);
        let is_absent = |desk: &Desk| !desk.is_staffed.load(Relaxed);
        if streak >= WAKE_AFTER && self.desks[..helpers].iter().any(is_absent) {
            self.wake(helpers);
        }

        let (desks, job) = (&self.desks[..helpers], Job { parts, count: helpers + 1 });
        for desk in desks {
            desk.job.store(ptr::from_ref(&job).cast_mut().cast(), Release);
        }
        parts(helpers, job.count);
        for (index, desk) in desks.iter().enumerate().rev() {
            desk.serve(index);
        }
        desks.iter().for_each(Desk::await_helper);
        self.streak = (streak, Instant::now());
    }

    /// The caller pays for one wake-up, and the first helper for the rest.
    #[cold]
    fn wake(&mut self, helpers: usize) {
        let workers = self.workers.get_or_insert_with(|| Workers::start(self.desks.len(), self.spawn));
        let Some(Workers { pool, .. }) = workers else { return };
        let absent = (0..helpers).filter(|&index| !self.desks[index].is_staffed.swap(true, Relaxed));
        let (absent, desks) = (absent.collect::<Vec<_>>(), Arc::clone(&self.desks));
        pool.spawn(move || {
            for index in absent {
                let desks = Arc::clone(&desks);
                rayon_core::spawn(move || desks[index].staff(index));
            }
        });
    }
}

impl Desk {
    /// Does the part on offer, if there is one.
    fn serve(&self, index: usize) -> bool {
        let offered = self.job.load(Relaxed);
        let is_on_offer = !offered.is_null() && offered != TAKEN;
        // What the exchange returns is the job of now, even if an earlier one lay at the same address.
        let taken = is_on_offer.then(|| self.job.compare_exchange(offered, TAKEN, Acquire, Relaxed));
        let Some(Ok(job)) = taken else { return false };
        // SAFETY: `Pool::run` keeps the job, and all that it borrows, until every desk is null again. It
        // cannot unwind before that, since parts do not.
        let Job { parts, count } = unsafe { job.read() };
        parts(index, count);
        self.job.store(ptr::null_mut(), Release);
        true
    }

    fn staff(&self, index: usize) {
        let mut last_part = Instant::now();
        loop {
            if self.serve(index) {
                last_part = Instant::now();
            } else if last_part.elapsed() > LINGER {
                return self.is_staffed.store(false, Relaxed);
            }
            hint::spin_loop();
        }
    }

    fn await_helper(&self) {
        let mut looks = 0;
        while !self.job.load(Acquire).is_null() {
            if looks < BUSY_LOOKS {
                looks += 1;
                hint::spin_loop();
            } else {
                thread::yield_now();
            }
        }
    }
}

struct Workers {
    /// Dropped first, which tells the threads to end.
    pool: ThreadPool,
    _threads: Vec<Joined>,
}

struct Joined(Option<JoinHandle<()>>);

impl Workers {
    fn start(count: usize, spawn: Spawn) -> Option<Self> {
        let mut threads = Vec::new();
        let builder = ThreadPoolBuilder::new().num_threads(count).spawn_handler(|worker| {
            let thread =
                spawn("oxccl-helper", Box::new(|| worker.run())).map_err(|_| io::ErrorKind::Other)?;
            threads.push(Joined(Some(thread)));
            Ok(())
        });
        Some(Self { pool: builder.build().ok()?, _threads: threads })
    }
}

impl Drop for Joined {
    fn drop(&mut self) {
        self.0.take().map(JoinHandle::join);
    }
}
