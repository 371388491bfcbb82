//! Who polls the engine, and how they wait.
//!
//! Any thread that waits for a job polls the engine for all jobs. Calls that nobody waits for are driven by the
//! communicator's progress thread, so one communicator never starves another.

use std::cell::Cell;
use std::mem;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, TryLockError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_backend::Result;
use oxccl_os::process::{lock, spawn};

use super::backoff::{Backoff, Spin};
use super::gpu::GpuRuntime;
use super::group::select;
use super::queue::Inline;
use super::{Completion, Engine, GroupCall, Job, Progress, TICK};
use crate::config::backends::shm::Segment;
use crate::config::unwind;
use crate::plan::Kind;
use crate::plan::call::{Call, Channel};

/// The progress thread may share a core with the application, so it spins little.
const BACKGROUND_SPIN: Duration = Duration::from_micros(50);

/// A GPU stands idle while the thread that serves its stream wakes up, so that thread spins for longer.
const STREAM_SPIN: Duration = Duration::from_millis(10);

/// A non-blocking call with buffers up to this long starts on its caller's thread. It takes no longer than to wake
/// the progress thread would.
const SHORT_CALL_BYTES: usize = 64 << 10;

/// While short non-blocking calls keep coming, the progress thread looks for them at this interval, so that they
/// need not wake it. It stops after so many naps without one.
const NAP: Duration = Duration::from_millis(1);
const IDLE_NAPS: u32 = 16;

/// How soon the progress thread has to look at calls that have been started.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Urgency {
    /// They have finished.
    Never,
    /// Within a nap: their caller will probably wait for them first.
    Soon,
    Now,
}

pub(crate) struct Driver {
    pub segment: Arc<Segment>,
    pub gpu: Arc<GpuRuntime>,
    pub is_traced: bool,
    pub spans_hosts: bool,
    engine: Mutex<Engine>,
    /// Jobs from threads that must not wait for the engine's lock.
    inbox: Mutex<Vec<Job>>,
    has_posted_jobs: AtomicBool,
    /// Threads asleep on the notifier, or about to be.
    sleepers: AtomicU32,
    waiting_callers: Arc<AtomicU32>,
    spin: Spin,
    serves_streams: AtomicBool,
    /// The progress thread has been woken since it last looked.
    is_wanted: AtomicBool,
    /// A call of [`Urgency::Soon`] has been started since the progress thread's last nap.
    has_short_calls: AtomicBool,
    is_napping: AtomicBool,
    closing: AtomicBool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Poller {
    Caller,
    /// A caller that gives up after this long, and so never sleeps for longer.
    Impatient(Duration),
    Background,
}

/// The engine's lock, if this thread has it.
type Guard<'a> = Option<MutexGuard<'a, Engine>>;

impl Driver {
    pub fn new(engine: Engine, spin: Spin) -> Self {
        Self {
            segment: Arc::clone(&engine.context.segment),
            gpu: Arc::clone(&engine.context.gpu),
            is_traced: engine.context.exec.recorder.is_some(),
            spans_hosts: engine.context.exec.router.is_some(),
            waiting_callers: Arc::clone(&engine.context.waiting_callers),
            engine: Mutex::new(engine),
            inbox: Mutex::default(),
            has_posted_jobs: AtomicBool::new(false),
            sleepers: AtomicU32::new(0),
            spin,
            serves_streams: AtomicBool::new(false),
            is_wanted: AtomicBool::new(false),
            has_short_calls: AtomicBool::new(false),
            is_napping: AtomicBool::new(false),
            closing: AtomicBool::new(false),
        }
    }

    /// Makes a call on host memory, and waits for it.
    ///
    /// # Safety
    /// What the call borrows stays in place until this returns.
    #[inline(always)]
    pub unsafe fn run(&self, call: &Call) -> Result<()> {
        if self.gpu.may_replay() && !call.is_tagged() {
            self.gpu.wait_for_replays(Channel::of(call));
        }
        let mut guard = self.try_lock_with_all_jobs();
        // SAFETY: the caller guarantees the buffers, and the job follows under the same lock.
        unsafe {
            if let Some(engine) = &mut guard
                && engine.run_inline(call, Inline::Blocking)
            {
                if call.is_send() {
                    engine.prefetch(call);
                }
                self.leave(guard);
                return Ok(());
            }
            self.run_as_job(call, &Completion::default(), guard)
        }
    }

    /// Like [`run`](Self::run), for a tagged call, whose `completion` says more.
    ///
    /// # Safety
    /// As for `run`.
    pub unsafe fn run_tagged(&self, call: &Call, completion: &Completion) -> Result<()> {
        // SAFETY: the caller guarantees it.
        unsafe { self.run_as_job(call, completion, self.try_lock_with_all_jobs()) }
    }

    /// # Safety
    /// As for [`run`](Self::run).
    #[inline(never)]
    unsafe fn run_as_job<'a>(
        &'a self,
        call: &Call,
        completion: &Completion,
        mut guard: Guard<'a>,
    ) -> Result<()> {
        // SAFETY: `drive` does not unwind, and returns only when the completion is done.
        let job = unsafe { Job::new(*call, completion) };
        match &mut guard {
            Some(engine) => engine.submit(job),
            None => self.post(job),
        }
        self.drive(guard, Poller::Caller, |_| completion.is_done());
        self.outcome(completion)
    }

    /// Starts a call on host memory without waiting for it. The progress thread must then be told.
    ///
    /// # Safety
    /// `completion`, and what the call borrows, stay in place until the completion is done.
    #[inline(never)]
    pub unsafe fn start(&self, call: &Call, completion: &Completion) -> Urgency {
        let urgency = self.urgency(call);
        let can_start_here = is_short(call) && !self.gpu.may_replay();
        // SAFETY: the caller guarantees it.
        unsafe {
            let Some(mut engine) = can_start_here.then(|| self.try_lock_with_all_jobs()).flatten() else {
                self.post(Job::new(*call, completion));
                return Urgency::Now;
            };
            engine.start(call, completion, Inline::NonBlocking);
            self.leave(Some(engine));
        }
        if completion.is_done() { Urgency::Never } else { urgency }
    }

    /// That of `call`, once it has been started inline and has not finished.
    fn urgency(&self, call: &Call) -> Urgency {
        // Peers wait for the rest of a send, and across hosts for each round of a collective.
        let can_wait =
            call.kind == Kind::Recv || call.kind.is_collective() && !self.spans_hosts && !self.is_traced;
        if is_short(call) && can_wait { Urgency::Soon } else { Urgency::Now }
    }

    /// Makes `calls`, which are valid and on host memory, and waits for them all. Returns false, and starts none,
    /// if they have to be posted instead.
    ///
    /// # Safety
    /// What the calls borrow stays in place until this returns.
    pub unsafe fn run_group(&self, calls: &[GroupCall]) -> bool {
        let Some(mut engine) = self.try_lock_for_group() else { return false };
        unwind::forbid(|| {
            // SAFETY: the caller guarantees it, and this waits for every call.
            unsafe { engine.start_transfers(calls, Inline::Blocking) };
            let mut guard = Some(engine);
            // Collectives run one after another anyway, so each can be inline.
            for (call, completion) in select(calls, |call| call.kind.is_collective()) {
                guard = guard.or_else(|| self.try_lock_with_all_jobs());
                // SAFETY: as above.
                unsafe {
                    match &mut guard {
                        Some(engine) => engine.start(call, completion, Inline::Blocking),
                        None => self.post(Job::new(*call, completion)),
                    }
                }
                if !completion.is_done() {
                    self.drive(guard.take(), Poller::Caller, |_| completion.is_done());
                }
            }
            self.await_group(calls, guard);
        });
        true
    }

    /// Like [`run_group`](Self::run_group), without waiting. The progress thread must then be told.
    ///
    /// # Safety
    /// `calls`, and what they borrow, stay in place until their completions are done.
    pub unsafe fn start_group(&self, calls: &[GroupCall]) -> Option<Urgency> {
        if select(calls, |call| !is_short(call)).next().is_some() {
            return None;
        }
        let mut engine = self.try_lock_for_group()?;
        // SAFETY: the caller guarantees it.
        unwind::forbid(|| unsafe {
            engine.start_transfers(calls, Inline::NonBlocking);
            for (call, completion) in select(calls, |call| call.kind.is_collective()) {
                engine.start(call, completion, Inline::NonBlocking);
            }
        });
        self.leave(Some(engine));
        let pending = select(calls, |_| true).filter(|(_, completion)| !completion.is_done());
        Some(pending.fold(Urgency::Never, |most, (call, _)| most.max(self.urgency(call))))
    }

    fn try_lock_for_group(&self) -> Guard<'_> {
        if self.gpu.may_replay() { None } else { self.try_lock_with_all_jobs() }
    }

    fn await_group<'a>(&'a self, calls: &[GroupCall], guard: Guard<'a>) {
        let pending = Cell::new(calls);
        let is_done = || {
            let done = pending.get().iter().take_while(|call| call.completion.is_done()).count();
            pending.set(&pending.get()[done..]);
            pending.get().is_empty()
        };
        if is_done() { self.leave(guard) } else { self.drive(guard, Poller::Caller, |_| is_done()) }
    }

    /// Queues a job behind all earlier ones. Somebody must then drive it.
    pub fn post(&self, job: Job) {
        let among_replays = (self.gpu.may_replay() && job.is_outside_kernel_queues()).then_some(job.channel);
        among_replays.inspect(|&channel| self.gpu.wait_for_replays(channel));
        let mut inbox = lock(&self.inbox);
        inbox.push(job);
        self.has_posted_jobs.store(true, Ordering::Release);
        drop(inbox);
        fence(Ordering::SeqCst);
        self.wake_sleepers();
        among_replays.inspect(|&channel| self.gpu.precede_replays(self, channel));
    }

    /// Withdraws a tagged receive that has not been matched. Returns whether it has.
    pub fn cancel(&self, completion: &Completion) -> bool {
        !completion.is_done() && self.with_all_jobs(|engine| engine.cancel(completion))
    }

    #[inline]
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
        self.drive(None, Poller::Impatient(patience), |_| {
            completion.is_done() || start.elapsed() >= patience
        });
    }

    /// Polls once, unless another thread is polling. Returns whether the engine is known to be idle.
    pub fn nudge(&self) -> bool {
        let Some(mut engine) = self.try_lock() else { return false };
        self.poll(&mut engine);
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

    /// Calls `look` with the engine, once that has every job that has been posted.
    pub fn with_all_jobs<T>(&self, look: impl FnOnce(&mut Engine) -> T) -> T {
        self.with_engine(|engine| {
            self.take_posted_jobs(engine);
            look(engine)
        })
    }

    /// Calls `change`, which must not wait for a peer, with the engine.
    pub fn with_engine<T>(&self, change: impl FnOnce(&mut Engine) -> T) -> T {
        let mut engine = lock(&self.engine);
        let result = change(&mut engine);
        self.leave(Some(engine));
        result
    }

    /// A change that panicked has moved no job, so a poisoned lock must not keep waiters from the engine.
    #[inline(always)]
    fn try_lock(&self) -> Guard<'_> {
        match self.engine.try_lock() {
            Ok(engine) => Some(engine),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }

    #[inline(always)]
    fn try_lock_with_all_jobs(&self) -> Guard<'_> {
        let mut engine = self.try_lock()?;
        self.take_posted_jobs(&mut engine);
        Some(engine)
    }

    #[inline(always)]
    fn outcome(&self, completion: &Completion) -> Result<()> {
        if completion.succeeded() { Ok(()) } else { self.failure(completion) }
    }

    #[cold]
    fn failure(&self, completion: &Completion) -> Result<()> {
        completion.own_error().map_or_else(|| self.report(), Err)
    }

    /// The communicator's error, for the application.
    pub fn report(&self) -> Result<()> {
        self.segment.check().inspect_err(|_| self.gpu.failure.note_asked())
    }

    /// From now on, the progress thread stays awake through short waits and between calls, unless the calling
    /// thread has only one core, which they would share.
    pub fn expect_streams(&self) {
        static HAS_CORES: OnceLock<bool> = OnceLock::new();
        let has_cores = || rustix::thread::sched_getaffinity(None).is_ok_and(|cores| cores.count() > 1);
        self.serves_streams
            .store(self.spin.is_busy() && *HAS_CORES.get_or_init(has_cores), Ordering::Relaxed);
    }

    fn background_spin(&self) -> Spin {
        let serves_streams = self.serves_streams.load(Ordering::Relaxed);
        Spin {
            time: if serves_streams { STREAM_SPIN } else { self.spin.time.min(BACKGROUND_SPIN) },
            ..self.spin
        }
    }

    /// The progress thread's wait between jobs. It returns when there may be one, or it is time to close.
    fn await_work(&self) {
        let is_due = || self.is_wanted.load(Ordering::Acquire) || self.closing.load(Ordering::Acquire);
        let start = Instant::now();
        while self.serves_streams.load(Ordering::Relaxed) && start.elapsed() < STREAM_SPIN {
            if is_due() {
                return;
            }
            thread::yield_now();
        }
        if !self.has_short_calls.swap(false, Ordering::Relaxed) {
            return thread::park();
        }
        self.is_napping.store(true, Ordering::SeqCst);
        let mut idle_naps = 0;
        while idle_naps < IDLE_NAPS && !is_due() && !self.has_unattended_job() {
            thread::park_timeout(NAP);
            idle_naps = if self.has_short_calls.swap(false, Ordering::Relaxed) { 0 } else { idle_naps + 1 };
        }
        // A caller that has seen it set has queued its job, which the next drain finds.
        self.is_napping.store(false, Ordering::SeqCst);
    }

    /// Whether there is a job, and no thread is polling.
    fn has_unattended_job(&self) -> bool {
        let Some(engine) = self.try_lock() else { return false };
        let is_idle = self.is_idle(&engine);
        self.leave(Some(engine));
        !is_idle
    }

    fn drain(&self, poller: Poller) {
        self.drive(None, poller, |engine| engine.is_some_and(|engine| self.is_idle(engine)));
    }

    fn is_idle(&self, engine: &Engine) -> bool {
        engine.is_idle() && !self.has_posted_jobs.load(Ordering::Acquire)
    }

    /// Polls until `is_done`. It never unwinds: the engine catches the application's panics.
    #[inline(always)]
    fn drive<'a>(&'a self, guard: Guard<'a>, poller: Poller, is_done: impl Fn(Option<&Engine>) -> bool) {
        self.poll_until(guard, poller, &is_done);
    }

    fn poll_until<'a>(
        &'a self,
        mut guard: Guard<'a>,
        poller: Poller,
        is_done: &dyn Fn(Option<&Engine>) -> bool,
    ) {
        let spin = if poller == Poller::Background { self.background_spin() } else { self.spin };
        let (mut backoff, mut is_counted, mut has_finished_job) = (Backoff::new(spin), false, false);
        unwind::forbid(|| {
            loop {
                if guard.is_none() {
                    guard = self.try_lock();
                }
                let progress = guard.as_mut().map_or(Progress::Blocked, |engine| self.poll(engine));
                if is_done(guard.as_deref()) {
                    break;
                }
                let mut moved = progress >= Progress::Moved;
                let must_wait = !moved && !backoff.spin();
                // The job may have been that of a thread that is asleep.
                has_finished_job |= progress == Progress::Finished;
                if has_finished_job && (must_wait || self.sleepers.load(Ordering::Relaxed) > 0) {
                    has_finished_job = false;
                    self.leave(guard.take());
                }
                if must_wait {
                    self.leave_to_wait(guard.take());
                    if poller != Poller::Background && !mem::replace(&mut is_counted, true) {
                        self.waiting_callers.fetch_add(1, Ordering::Relaxed);
                    }
                    moved = backoff.yield_or_nap().is_some_and(|nap| self.sleep(nap, poller, is_done));
                }
                if moved {
                    backoff = Backoff::new(spin);
                }
            }
            if is_counted {
                self.waiting_callers.fetch_sub(1, Ordering::Relaxed);
            }
            self.leave(guard);
        });
    }

    /// Sleeps until a peer, another thread or the next tick may have changed something. Returns whether the last
    /// poll before that made progress.
    #[cold]
    fn sleep(&self, nap: Duration, poller: Poller, is_done: &dyn Fn(Option<&Engine>) -> bool) -> bool {
        self.sleepers.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let ticket = self.segment.notifier().ticket();
        // If another thread holds the engine, it notifies when it finishes a job or leaves.
        let mut guard = self.try_lock();
        let progress = guard.as_mut().map_or(Progress::Blocked, |engine| {
            engine.context.exec.is_about_to_sleep = true;
            let progress = self.poll(engine);
            engine.context.exec.is_about_to_sleep = false;
            progress
        });
        let moved = progress >= Progress::Moved || is_done(guard.as_deref());
        self.leave_to_wait(guard);
        if progress == Progress::Finished {
            self.wake_sleepers();
        } else if !moved {
            let length = if progress == Progress::NeedsPolling { nap } else { TICK };
            let longest = if let Poller::Impatient(patience) = poller { patience } else { length };
            self.segment.notifier().sleep(ticket, length.min(longest));
        }
        self.sleepers.fetch_sub(1, Ordering::Relaxed);
        moved
    }

    #[inline(always)]
    fn poll(&self, engine: &mut Engine) -> Progress {
        self.take_posted_jobs(engine);
        let progress = engine.poll();
        engine.may_have_signalled |= progress >= Progress::Moved;
        progress
    }

    #[inline(always)]
    fn take_posted_jobs(&self, engine: &mut Engine) {
        if self.has_posted_jobs.load(Ordering::Acquire) {
            self.empty_inbox(engine);
        }
    }

    #[inline(never)]
    fn empty_inbox(&self, engine: &mut Engine) {
        let mut inbox = lock(&self.inbox);
        self.has_posted_jobs.store(false, Ordering::Relaxed);
        inbox.drain(..).for_each(|job| engine.submit(job));
    }

    /// Unlocks the engine. Flags are raised without a fence, which would stall the fast path, so this is the fence
    /// after which sleeping peers are woken. That is done only if a flag may have been raised, or ranks that wait
    /// for each other would keep each other awake.
    #[inline(always)]
    fn leave_to_wait(&self, guard: Guard<'_>) {
        let may_have_signalled = guard.is_some_and(|mut engine| mem::take(&mut engine.may_have_signalled));
        fence(Ordering::SeqCst);
        if may_have_signalled {
            self.segment.wake_watchers();
        }
    }

    /// Stops driving. A thread that went to sleep relying on this one takes over.
    #[inline(always)]
    fn leave(&self, guard: Guard<'_>) {
        self.leave_to_wait(guard);
        self.wake_sleepers();
    }

    #[inline(always)]
    fn wake_sleepers(&self) {
        if self.sleepers.load(Ordering::Relaxed) > 0 {
            self.segment.notifier().notify();
        }
    }
}

#[inline(always)]
fn is_short(call: &Call) -> bool {
    call.input.bytes.max(call.output.bytes) <= SHORT_CALL_BYTES
}

/// The progress thread, which drives what nobody waits for. It starts on first need.
#[derive(Default)]
pub(crate) struct Background(Mutex<Option<(JoinHandle<()>, Arc<Driver>)>>);

impl Background {
    /// Sees to it that the jobs that have been started are driven as soon as they need it.
    #[inline]
    pub fn notify(&self, driver: &Arc<Driver>, urgency: Urgency) -> Result<()> {
        if urgency == Urgency::Soon {
            driver.has_short_calls.store(true, Ordering::Relaxed);
        }
        match urgency {
            Urgency::Never => Ok(()),
            Urgency::Soon if driver.is_napping.load(Ordering::SeqCst) => Ok(()),
            _ => self.wake(driver),
        }
    }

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
                theirs.await_work();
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
