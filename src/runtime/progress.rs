//! Who polls the engine, and how they wait.
//!
//! Any thread that waits for a job polls the engine for all jobs. Calls that nobody waits for are
//! driven by a thread of the communicator's own, so one communicator never starves another.

use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crate::config::backends::shm::Segment;
use oxccl_backend::Result;
use oxccl_os::process::{lock, spawn};

use crate::config::unwind;
use crate::plan::call::{Call, Channel};
use crate::runtime::gpu::GpuRuntime;
use crate::runtime::{Completion, Engine, Job, Progress, TICK};

/// Polls without a system call, which cover a peer that is at most some microseconds behind.
const BUSY_POLLS: u32 = 512;

/// The background thread may share a core with the application, so it spins little.
const BACKGROUND_SPIN: Duration = Duration::from_micros(50);

/// A GPU stands idle while the thread that serves its stream wakes up, so that thread spins for longer.
const STREAM_SPIN: Duration = Duration::from_millis(10);

/// What rings no notifier is looked at between naps, which grow with the wait from the first to the second.
const NAPS: (Duration, Duration) = (Duration::from_micros(20), Duration::from_millis(2));
/// The share of a wait that its last nap may add.
const NAP_DIVISOR: u32 = 64;

pub(crate) struct Driver {
    pub segment: Arc<Segment>,
    pub gpu: Arc<GpuRuntime>,
    pub is_traced: bool,
    engine: Mutex<Engine>,
    /// Jobs from threads that must not wait for the engine's lock.
    inbox: Mutex<Vec<Job>>,
    has_mail: AtomicBool,
    /// Threads asleep on the notifier, or about to be.
    sleepers: AtomicU32,
    waiting_callers: Arc<AtomicU32>,
    spin: Duration,
    serves_streams: AtomicBool,
    /// The background thread has been woken since it last looked.
    is_wanted: AtomicBool,
    closing: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Poller {
    Caller,
    Background,
}

type Hold<'a> = Option<MutexGuard<'a, Engine>>;

impl Driver {
    pub fn new(engine: Engine, spin: Duration) -> Self {
        Self {
            segment: Arc::clone(&engine.context.segment),
            gpu: Arc::clone(&engine.context.gpu),
            is_traced: engine.context.exec.recorder.is_some(),
            waiting_callers: Arc::clone(&engine.context.waiting_callers),
            engine: Mutex::new(engine),
            inbox: Mutex::default(),
            has_mail: AtomicBool::new(false),
            sleepers: AtomicU32::new(0),
            spin,
            serves_streams: AtomicBool::new(false),
            is_wanted: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        }
    }

    /// Makes a call, and waits for it.
    ///
    /// # Safety
    /// What the call borrows stays in place until this returns.
    #[inline(always)]
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        if self.gpu.may_replay() {
            self.gpu.wait_for_replays(Channel::of(call));
        }
        let mut hold = self.try_hold();
        if let Some(engine) = &mut hold {
            self.collect_mail(engine);
            if engine.run_inline(call) {
                self.leave(hold);
                return Ok(());
            }
        }
        // SAFETY: by this function's own condition.
        unsafe { self.run_as_job(call, hold) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn run_as_job<'a>(&'a self, call: &Call, mut hold: Hold<'a>) -> Result<()> {
        let completion = Completion::default();
        // SAFETY: `drive` does not unwind, and returns only when the completion is done.
        let job = unsafe { Job::new(*call, &completion) };
        match &mut hold {
            Some(engine) => engine.submit(job),
            None => self.post(job),
        }
        self.drive(hold, Poller::Caller, |_| completion.is_done());
        self.outcome(&completion)
    }

    /// Queues a job behind all earlier ones. Somebody must then drive it.
    pub fn post(&self, job: Job) {
        let among_replays = (self.gpu.may_replay() && job.is_outside_kernel_queues()).then_some(job.channel);
        among_replays.inspect(|&channel| self.gpu.wait_for_replays(channel));
        let mut inbox = lock(&self.inbox);
        inbox.push(job);
        self.has_mail.store(true, Ordering::Release);
        drop(inbox);
        fence(Ordering::SeqCst);
        self.wake_sleepers();
        among_replays.inspect(|&channel| self.gpu.precede_replays(self, channel));
    }

    pub fn wait(&self, completion: &Completion) -> Result<()> {
        self.await_completion(completion);
        self.outcome(completion)
    }

    /// Like [`wait`](Self::wait), where the application will not get the error.
    #[inline(always)]
    pub fn await_completion(&self, completion: &Completion) {
        if !completion.is_done() {
            self.drive(None, Poller::Caller, |_| completion.is_done());
        }
    }

    /// Drives for about `patience`, and for one poll at least.
    pub fn wait_timeout(&self, completion: &Completion, patience: Duration) {
        let start = Instant::now();
        self.drive(None, Poller::Caller, |_| completion.is_done() || start.elapsed() >= patience);
    }

    /// Polls once, unless another thread is polling. Returns whether the engine is known to be idle.
    pub fn nudge(&self) -> bool {
        let Some(mut engine) = self.try_hold() else { return false };
        self.turn(&mut engine);
        let is_idle = self.is_idle(&engine);
        self.leave(Some(engine));
        is_idle
    }

    /// Waits until no job is left.
    pub fn flush(&self) -> Result<()> {
        self.drain(Poller::Caller);
        self.gpu.wait_for_kernels();
        self.segment.check()
    }

    /// Waits for the calls that the host makes on `channel`, other than those in streams.
    pub fn finish_calls_without_stream(&self, channel: Channel) {
        if self.with_all_jobs(|engine| engine.has_call_without_stream(channel)) {
            self.drive(None, Poller::Caller, |engine| {
                engine.is_some_and(|engine| !engine.has_call_without_stream(channel))
            });
        }
    }

    /// Whether no job is left. It waits for the engine's lock, but for no peer.
    pub fn has_no_job(&self) -> bool {
        self.with_engine(|engine| self.is_idle(engine))
            && (self.gpu.is_idle() || self.segment.check().is_err())
    }

    /// The engine, once it has every job that has been posted.
    pub fn with_all_jobs<T>(&self, look: impl FnOnce(&mut Engine) -> T) -> T {
        self.with_engine(|engine| {
            self.collect_mail(engine);
            look(engine)
        })
    }

    /// The engine, for a change that moves no job.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = lock(&self.engine);
        let result = change(&mut engine);
        self.leave(Some(engine));
        result
    }

    /// A change that panicked has moved no job, so a poisoned lock must not keep waiters from the engine.
    #[inline(always)]
    fn try_hold(&self) -> Hold<'_> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline(always)]
    fn outcome(&self, completion: &Completion) -> Result<()> {
        if completion.succeeded() { Ok(()) } else { self.report() }
    }

    /// The communicator's error, for the application.
    pub fn report(&self) -> Result<()> {
        self.segment.check().inspect_err(|_| self.gpu.failure.note_asked())
    }

    /// From now on, the background thread stays awake through short waits and between calls, unless the
    /// calling thread has only one core, which they would share.
    pub fn expect_streams(&self) {
        static HAS_CORES: OnceLock<bool> = OnceLock::new();
        let has_cores = || rustix::thread::sched_getaffinity(None).is_ok_and(|cores| cores.count() > 1);
        self.serves_streams
            .store(!self.spin.is_zero() && *HAS_CORES.get_or_init(has_cores), Ordering::Relaxed);
    }

    fn background_spin(&self) -> Duration {
        if self.serves_streams.load(Ordering::Relaxed) { STREAM_SPIN } else { self.spin.min(BACKGROUND_SPIN) }
    }

    /// Returns when there may be a job, or it is time to close.
    fn await_mail(&self) {
        let start = Instant::now();
        while self.serves_streams.load(Ordering::Relaxed) && start.elapsed() < STREAM_SPIN {
            if self.is_wanted.load(Ordering::Acquire) || self.closing.load(Ordering::Acquire) {
                return;
            }
            thread::yield_now();
        }
        thread::park();
    }

    fn drain(&self, poller: Poller) {
        self.drive(None, poller, |engine| engine.is_some_and(|engine| self.is_idle(engine)));
    }

    fn is_idle(&self, engine: &Engine) -> bool {
        engine.is_idle() && !self.has_mail.load(Ordering::Acquire)
    }

    /// Polls until `is_done`. It never unwinds: the engine catches the application's panics.
    #[inline(always)]
    fn drive<'a>(&'a self, hold: Hold<'a>, poller: Poller, is_done: impl Fn(Option<&Engine>) -> bool) {
        unwind::forbid(
            #[inline(always)]
            || self.poll_until(hold, poller, is_done),
        );
    }

    /// Busily at first, then yielding the core, and at last with sleeps.
    #[inline(always)]
    fn poll_until<'a>(
        &'a self,
        mut hold: Hold<'a>,
        poller: Poller,
        is_done: impl Fn(Option<&Engine>) -> bool,
    ) {
        let spin = if poller == Poller::Caller { self.spin } else { self.background_spin() };
        let (mut idle_polls, mut yielding_since, mut is_counted) = (0, None, false);
        loop {
            if hold.is_none() {
                hold = self.try_hold();
            }
            let progress = hold.as_mut().map_or(Progress::Blocked, |engine| self.turn(engine));
            if is_done(hold.as_deref()) {
                if is_counted {
                    self.waiting_callers.fetch_sub(1, Ordering::Relaxed);
                }
                return self.leave(hold);
            }
            if progress == Progress::Finished {
                // It was another thread's job.
                self.leave(hold.take());
            }
            let mut moved = progress >= Progress::Moved;
            if !moved && !spin.is_zero() && idle_polls < BUSY_POLLS {
                idle_polls += 1;
                std::hint::spin_loop();
            } else if !moved {
                self.let_go(hold.take());
                if poller == Poller::Caller && !mem::replace(&mut is_counted, true) {
                    self.waiting_callers.fetch_add(1, Ordering::Relaxed);
                }
                let waited = yielding_since.get_or_insert_with(Instant::now).elapsed();
                if waited < spin {
                    thread::yield_now();
                } else {
                    moved = self.sleep((waited / NAP_DIVISOR).clamp(NAPS.0, NAPS.1), &is_done);
                }
            }
            if moved {
                (idle_polls, yielding_since) = (0, None);
            }
        }
    }

    /// Sleeps until a peer, another thread or the next tick may have changed something. Returns
    /// whether the last look before that made progress.
    #[cold]
    fn sleep(&self, nap: Duration, is_done: &dyn Fn(Option<&Engine>) -> bool) -> bool {
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let ticket = self.segment.notifier().ticket();
        // If another thread holds the engine, it rings when it finishes a job or leaves.
        let mut hold = self.try_hold();
        let progress = hold.as_mut().map_or(Progress::Blocked, |engine| {
            engine.context.exec.is_about_to_sleep = true;
            let progress = self.turn(engine);
            engine.context.exec.is_about_to_sleep = false;
            progress
        });
        let moved = progress >= Progress::Moved || is_done(hold.as_deref());
        self.let_go(hold);
        if progress == Progress::Finished {
            self.wake_sleepers();
        } else if !moved {
            self.segment
                .notifier()
                .sleep(ticket, if progress == Progress::NeedsPolling { nap } else { TICK });
        }
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        moved
    }

    #[inline(always)]
    fn turn(&self, engine: &mut Engine) -> Progress {
        self.collect_mail(engine);
        let progress = engine.poll();
        engine.may_have_signalled |= progress >= Progress::Moved;
        progress
    }

    #[inline(always)]
    fn collect_mail(&self, engine: &mut Engine) {
        if self.has_mail.load(Ordering::Acquire) {
            let mut inbox = lock(&self.inbox);
            self.has_mail.store(false, Ordering::Relaxed);
            inbox.drain(..).for_each(|job| engine.submit(job));
        }
    }

    /// Signals are raised without a fence, which would stall the fast path. This is the fence. With no
    /// signal there is no ring, or ranks that wait for each other would keep each other awake.
    #[inline(always)]
    fn let_go(&self, hold: Hold<'_>) {
        let may_have_signalled = hold.is_some_and(|mut engine| mem::take(&mut engine.may_have_signalled));
        fence(Ordering::SeqCst);
        if may_have_signalled {
            self.segment.wake_watchers();
        }
    }

    /// Stops driving. A thread that went to sleep relying on this one takes over.
    #[inline(always)]
    fn leave(&self, hold: Hold<'_>) {
        self.let_go(hold);
        self.wake_sleepers();
    }

    #[inline(always)]
    fn wake_sleepers(&self) {
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            self.segment.notifier().notify();
        }
    }
}

/// The thread that drives what nobody waits for. It starts on first need.
#[derive(Default)]
pub(crate) struct Background(Mutex<Option<(JoinHandle<()>, Arc<Driver>)>>);

impl Background {
    /// Sees to it that every job posted so far is driven.
    pub fn wake(&self, driver: &Arc<Driver>) -> Result<()> {
        let mut running = lock(&self.0);
        if let Some((thread, _)) = &*running {
            driver.is_wanted.store(true, Ordering::Release);
            thread.thread().unpark();
            return Ok(());
        }
        let theirs = Arc::clone(driver);
        let body = move || {
            crate::config::backends::work_alone();
            loop {
                // Read first: calls in streams that were posted before it was set must still be made.
                let is_closing = theirs.closing.load(Ordering::Acquire);
                theirs.is_wanted.swap(false, Ordering::AcqRel);
                theirs.drain(Poller::Background);
                if is_closing {
                    break;
                }
                theirs.await_mail();
            }
        };
        *running = Some((spawn("oxccl-progress", Box::new(body))?, Arc::clone(driver)));
        Ok(())
    }

    /// Waits until no job is left, and ends the thread.
    pub fn close(&self) {
        let running = lock(&self.0).take();
        if let Some((thread, driver)) = running {
            driver.closing.store(true, Ordering::Release);
            thread.thread().unpark();
            let _ = thread.join();
        }
    }
}
