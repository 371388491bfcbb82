//! Helper threads of our own.
//!
//! A call arrives as a series of chunks that each take one core some tens of microseconds, which is about as
//! long as it takes to wake a thread. So a helper keeps polling its mailbox between chunks, and the caller
//! never waits for one to wake: it takes back any part that no helper has begun.

use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle, Thread};
use std::time::{Duration, Instant};
use std::{hint, ptr};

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
    /// Its helper must end.
    is_closed: AtomicBool,
    helper: OnceLock<Thread>,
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
        if self.workers.get_or_insert_with(|| Workers::start(&self.mailboxes, self.spawn)).is_none() {
            return;
        }
        // The first is marked last, so that its helper sees the marks of all the others.
        let absent = self.mailboxes[..helpers].iter().rev().filter(|it| !it.has_helper.swap(true, AcqRel));
        if let Some(first) = absent.fold(None, |_, mailbox| Some(mailbox)) {
            first.unpark();
        }
    }
}

/// The body of the helper at `index`.
fn help(mailboxes: &[Mailbox], index: usize) {
    let own = &mailboxes[index];
    while !own.is_closed.load(Acquire) {
        if own.has_helper.load(Acquire) {
            mailboxes[index + 1..].iter().filter(|it| it.has_helper.load(Relaxed)).for_each(Mailbox::unpark);
            own.poll(index);
        } else {
            thread::park();
        }
    }
}

impl Mailbox {
    fn unpark(&self) {
        self.helper.get().map(Thread::unpark);
    }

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
    mailboxes: Arc<[Mailbox]>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    fn start(mailboxes: &Arc<[Mailbox]>, spawn: Spawn) -> Option<Self> {
        let mut workers = Self { mailboxes: Arc::clone(mailboxes), threads: Vec::new() };
        for (index, mailbox) in mailboxes.iter().enumerate() {
            let shared = Arc::clone(mailboxes);
            let thread = spawn("oxccl-helper", Box::new(move || help(&shared, index))).ok()?;
            mailbox.helper.get_or_init(|| thread.thread().clone());
            workers.threads.push(thread);
        }
        Some(workers)
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        for mailbox in self.mailboxes.iter() {
            mailbox.is_closed.store(true, Release);
            mailbox.unpark();
        }
        while let Some(thread) = self.threads.pop() {
            _ = thread.join();
        }
    }
}
