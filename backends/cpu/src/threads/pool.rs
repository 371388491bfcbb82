//! Helper threads from a rayon pool.
//!
//! A call arrives as a series of chunks that each take one core some tens of microseconds, which is about as
//! long as it takes to wake a thread. So a helper keeps polling its mailbox between chunks, and the caller
//! never waits for one to wake: it takes back any part that no helper has begun.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{hint, io, ptr};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

use super::Parts;
use crate::allowance::Spawn;

/// How long a helper polls for more work before it sleeps.
const IDLE_TIMEOUT: Duration = Duration::from_micros(100);

/// Helpers are woken once this many bytes have been read with no pause. A shorter call would end before they
/// woke.
const WAKE_AFTER: usize = 1 << 20;

/// How many times to spin before yielding, in case the awaited helper has lost its core.
const SPINS: u32 = 4096;

pub struct Pool {
    mailboxes: Arc<[Mailbox]>,
    spawn: Spawn,
    /// Started on first need. If that fails, the caller does everything.
    workers: Option<Option<Workers>>,
    /// The bytes read since the last pause, and when the last chunk ended.
    burst: (usize, Instant),
}

/// Where one helper gets its work. It always gets the same part of a chunk, which may still be in its cache.
#[derive(Default)]
#[repr(align(128))]
struct Mailbox {
    /// Null, a [`Job`] on offer, or [`TAKEN`].
    job: AtomicPtr<Job<'static>>,
    /// A helper is polling this mailbox, or is being woken to do so.
    has_helper: AtomicBool,
}

struct Job<'a> {
    parts: Parts<'a>,
    count: usize,
}

const TAKEN: *mut Job<'static> = ptr::dangling_mut();

impl Pool {
    pub fn new(helpers: usize, spawn: Spawn) -> Self {
        let mailboxes = (0..helpers).map(|_| Mailbox::default()).collect();
        Self { mailboxes, spawn, workers: None, burst: (0, Instant::now()) }
    }

    /// Processes a chunk, which reads `bytes`, in at most `most` parts.
    pub fn run(&mut self, most: usize, bytes: usize, parts: Parts<'_>) {
        let burst =
            if self.burst.1.elapsed() < IDLE_TIMEOUT { self.burst.0 } else { 0 }.saturating_add(bytes);
        let helpers = self.mailboxes.len().min(most - 1);
        let is_absent = |mailbox: &Mailbox| !mailbox.has_helper.load(Relaxed);
        if burst >= WAKE_AFTER && self.mailboxes[..helpers].iter().any(is_absent) {
            self.wake(helpers);
        }

        let (mailboxes, job) = (&self.mailboxes[..helpers], Job { parts, count: helpers + 1 });
        for mailbox in mailboxes {
            mailbox.job.store(ptr::from_ref(&job).cast_mut().cast(), Release);
        }
        parts(helpers, job.count);
        for (index, mailbox) in mailboxes.iter().enumerate().rev() {
            mailbox.run_offered(index);
        }
        mailboxes.iter().for_each(Mailbox::await_helper);
        self.burst = (burst, Instant::now());
    }

    /// The caller pays for one wake-up, and the first helper for the rest.
    #[cold]
    fn wake(&mut self, helpers: usize) {
        let workers = self.workers.get_or_insert_with(|| Workers::start(self.mailboxes.len(), self.spawn));
        let Some(Workers { pool, .. }) = workers else { return };
        let absent = (0..helpers).filter(|&index| !self.mailboxes[index].has_helper.swap(true, Relaxed));
        let (absent, mailboxes) = (absent.collect::<Vec<_>>(), Arc::clone(&self.mailboxes));
        pool.spawn(move || {
            for index in absent {
                let mailboxes = Arc::clone(&mailboxes);
                rayon_core::spawn(move || mailboxes[index].poll(index));
            }
        });
    }
}

impl Mailbox {
    /// Does the part on offer, if there is one.
    fn run_offered(&self, index: usize) -> bool {
        let offered = self.job.load(Relaxed);
        let is_on_offer = !offered.is_null() && offered != TAKEN;
        // The exchange returns the current job, even if an earlier one had the same address.
        let taken = is_on_offer.then(|| self.job.compare_exchange(offered, TAKEN, Acquire, Relaxed));
        let Some(Ok(job)) = taken else { return false };
        // SAFETY: `Pool::run` keeps the job, and all that it borrows, until every mailbox is null again. It
        // cannot unwind before that, since parts do not.
        let Job { parts, count } = unsafe { job.read() };
        parts(index, count);
        self.job.store(ptr::null_mut(), Release);
        true
    }

    fn poll(&self, index: usize) {
        let mut last_part = Instant::now();
        loop {
            if self.run_offered(index) {
                last_part = Instant::now();
            } else if last_part.elapsed() > IDLE_TIMEOUT {
                return self.has_helper.store(false, Relaxed);
            }
            hint::spin_loop();
        }
    }

    fn await_helper(&self) {
        let mut spins = 0;
        while !self.job.load(Acquire).is_null() {
            if spins < SPINS {
                spins += 1;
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
