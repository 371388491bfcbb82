//! What becomes of a stream in which a call has failed.
//!
//! Its later work would take the call's output for a result. So the stream waits until the application has dealt with
//! the error, and a process that never asks for the error is ended.

use std::sync::atomic::{AtomicBool, Ordering, fence};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use oxccl_backend::{Error, Result};
use oxccl_os::process::lock;

use super::GpuRuntime;
use crate::config::log::{Level, log};
use crate::plan::call::Channel;
use crate::runtime::StreamHold;
use crate::runtime::progress::Driver;

/// How long a stopped stream waits for the application to ask why.
const PATIENCE: Duration = Duration::from_secs(10);

/// A kernel says that it uses its peers' buffers, and then looks whether the communicator has failed. Both have
/// long reached the host's memory after this.
const IN_FLIGHT: Duration = Duration::from_millis(10);

/// A process is seen to be dead before its driver has stopped its kernels.
const LAST_KERNELS: Duration = Duration::from_millis(300);

pub(crate) struct StreamFailure {
    /// Set by an abort, a shrink or a drop, or from the start by `OXCCL_ON_STREAM_ERROR=continue`.
    lets_streams_go: AtomicBool,
    has_been_asked: AtomicBool,
    /// To ask is not enough: the binding's own threads do that.
    requires_abort: AtomicBool,
    /// The application has aborted a rank that looked idle.
    pub(super) aborts_replays: AtomicBool,
    /// The places of the failed calls that a host thread was to make.
    stopped: Mutex<Vec<Arc<StreamHold>>>,
    /// When the kernels were told, and when a stream was first seen to have stopped.
    aborted_at: OnceLock<Instant>,
    stopped_at: OnceLock<Instant>,
    has_logged: AtomicBool,
}

impl StreamFailure {
    pub(super) fn new(stops_streams: bool) -> Self {
        let (has_been_asked, requires_abort, stopped, aborted_at, stopped_at, has_logged) =
            Default::default();
        Self {
            lets_streams_go: (!stops_streams).into(),
            has_been_asked,
            requires_abort,
            aborts_replays: AtomicBool::new(false),
            stopped,
            aborted_at,
            stopped_at,
            has_logged,
        }
    }

    /// The application has been given the error.
    #[cold]
    pub fn note_asked(&self) {
        self.has_been_asked.store(true, Ordering::Relaxed);
    }

    pub fn require_abort(&self) {
        self.requires_abort.store(true, Ordering::Relaxed);
    }

    pub fn lets_streams_go(&self) -> bool {
        self.lets_streams_go.load(Ordering::Acquire)
    }

    /// Starts the clock, as when a stream stops.
    pub fn note_stopped(&self) {
        self.stopped_at.get_or_init(Instant::now);
    }

    /// Keeps the stream of a failed call waiting.
    pub fn keep(&self, place: &Arc<StreamHold>) {
        let mut stopped = lock(&self.stopped);
        if !self.lets_streams_go() {
            stopped.push(Arc::clone(place));
        }
    }
}

impl GpuRuntime {
    /// The application has dealt with the error, or is dropping the communicator.
    pub fn let_streams_go(&self) {
        let mut stopped = lock(&self.failure.stopped);
        self.failure.lets_streams_go.store(true, Ordering::Release);
        let places = std::mem::take(&mut *stopped);
        drop(stopped);
        crate::config::unwind::catch(|| drop(places));
        self.watchdog.wake();
    }

    /// Waits for the calls in streams, before a drop. Returns the error of one that has failed, unless the application
    /// has had it, or has aborted the communicator.
    pub fn unreported_failure(&self, driver: &Driver) -> Result<()> {
        let failure = &self.failure;
        if !self.is_watched() || failure.lets_streams_go() || failure.has_been_asked.load(Ordering::Relaxed) {
            return Ok(());
        }
        if let Err(error) = driver.flush() {
            // Whether one of the application's kernels is waiting cannot be known at once.
            let has_stopped =
                self.has_pending_kernels() || self.has_device_comm() || !lock(&failure.stopped).is_empty();
            return if has_stopped { Err(error) } else { Ok(()) };
        }
        if !self.has_untracked_kernels.load(Ordering::Acquire) {
            return Ok(());
        }
        // Only the device knows of replays, and a wait for the device ends only if the streams may go on.
        self.finish();
        self.segment.check()
    }

    /// Aborts the communicator only if a replay turns out to be waiting, which the host cannot know at once.
    pub fn abort_replays(&self) {
        self.failure.aborts_replays.store(true, Ordering::Relaxed);
        self.let_streams_go();
    }

    /// Says once why calls that nobody waits for have failed.
    pub fn log_failure(&self, error: &Error) {
        if !self.failure.has_logged.swap(true, Ordering::Relaxed) {
            log!(Level::Error, "rank {}: a call in a stream has failed: {error}", self.rank);
        }
    }

    /// After a failure: ends the waits of every rank's kernels. Returns whether no kernel of another rank can still
    /// be using this rank's buffers.
    pub fn abort_kernels(&self) -> bool {
        let Some(controls) = self.controls.get() else { return true };
        (0..self.neighbours.len()).for_each(|rank| controls.of(rank).aborted.store(1, Ordering::Release));
        fence(Ordering::SeqCst);
        let gates = controls.of(self.index).gates.iter().flatten().flatten();
        gates.for_each(|gate| gate.closed.store(0, Ordering::Release));

        let elapsed = self.failure.aborted_at.get_or_init(Instant::now).elapsed();
        let is_busy = |rank: usize| {
            let has_stopped = self.segment.absence(rank).is_some() && elapsed >= LAST_KERNELS;
            rank != self.index && controls.of(rank).is_direct.load(Ordering::Acquire) != 0 && !has_stopped
        };
        elapsed >= IN_FLIGHT && !(0..self.neighbours.len()).any(is_busy) || self.has_device_failed()
    }

    /// After a failure: whether the buffers of a call that was launched behind `mode::ENTER` are their owner's again.
    pub fn has_let_go(&self, channel: Channel, ticket: u64) -> bool {
        let is_quiet = self.abort_kernels();
        let has_stopped = self.report(channel).is_none_or(|report| {
            report.entered.load(Ordering::Acquire) < ticket || report.stopped.load(Ordering::Acquire) != 0
        });
        is_quiet && (has_stopped || self.has_finished(channel, ticket) || self.has_device_failed())
    }

    pub(super) fn has_device_failed(&self) -> bool {
        self.check_device().is_err()
    }

    pub(super) fn has_stopped_kernel(&self) -> bool {
        self.reports().iter().any(|report| report.stopped.load(Ordering::Acquire) != 0)
    }

    /// One look by the watchdog at a communicator that has failed. Returns whether the streams have been let go.
    pub(super) fn handle_failure(&self, error: &Error) -> bool {
        let (failure, is_quiet) = (&self.failure, self.abort_kernels());
        let is_reached = |place: &Arc<StreamHold>| {
            crate::config::unwind::catch(|| place.hold.is_reached()) != Some(Ok(false))
        };
        if self.has_stopped_kernel()
            || self.has_stopped_user_kernel()
            || lock(&failure.stopped).iter().any(is_reached)
        {
            failure.note_stopped();
            self.log_failure(error);
        }
        if failure.lets_streams_go() {
            self.release_user_kernels();
            if let (true, Some(controls)) = (is_quiet, self.controls.get()) {
                controls.of(self.index).released.store(1, Ordering::Release);
            }
            return is_quiet;
        }
        let is_handled =
            failure.has_been_asked.load(Ordering::Relaxed) && !failure.requires_abort.load(Ordering::Relaxed);
        if !is_handled && failure.stopped_at.get().is_some_and(|at| at.elapsed() >= PATIENCE) {
            log!(
                Level::Error,
                "rank {} is ending its process, so that a failed call's output is not used as a result. The program has \
                 not dealt with this error in {} s: {error}",
                self.rank,
                PATIENCE.as_secs()
            );
            // SAFETY: it only ends the process. Exit handlers would wait for the stream.
            unsafe { libc::_exit(1) };
        }
        false
    }
}
