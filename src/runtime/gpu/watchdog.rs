//! The thread that looks after a communicator's kernels. No call waits for it, except the replay of a call that the
//! proxy makes, which it hands to the engine.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use oxccl_backend::{Result, error};
use oxccl_os::process::{lock, spawn};

use super::monitor::Monitor;
use super::{GpuRuntime, process};
use crate::config::unwind;
use crate::plan::call::Channel;
use crate::runtime::TICK;
use crate::runtime::progress::{Background, Driver};

/// A longer gap means that this rank was itself suspended, which is not its peers' fault.
const LONGEST_TICK: Duration = Duration::from_secs(1);

/// Only the driver knows that a device has failed. It is asked once a wait has lasted so long.
const ASK_DEVICE_AFTER: Duration = Duration::from_millis(200);

/// After a replay it polls for the next so long, and then between naps that grow to the second.
const REPLAY_SPIN: Duration = Duration::from_millis(10);
const LONGEST_NAP: Duration = Duration::from_millis(1);

/// How often it looks at a communicator that has failed, or is waiting to be dropped.
const SHORT_TICK: Duration = Duration::from_millis(2);

#[derive(Default)]
pub(super) struct Watchdog {
    thread: Mutex<Option<JoinHandle<()>>>,
    is_closing: AtomicBool,
    engine: OnceLock<(Weak<Driver>, Weak<Background>)>,
}

impl Watchdog {
    pub fn wake(&self) {
        lock(&self.thread).iter().for_each(|thread| thread.thread().unpark());
    }
}

impl GpuRuntime {
    /// Says who makes the calls of replays.
    pub fn set_engine(&self, driver: &Arc<Driver>, background: &Arc<Background>) {
        self.watchdog.engine.get_or_init(|| (Arc::downgrade(driver), Arc::downgrade(background)));
    }

    /// Starts the thread, unless it is running.
    pub fn watch(self: &Arc<Self>) -> Result<()> {
        let mut thread = lock(&self.watchdog.thread);
        if thread.is_none() && !self.watchdog.is_closing.load(Ordering::Acquire) {
            let runtime = Arc::clone(self);
            *thread = Some(spawn("oxccl-watchdog", Box::new(move || runtime.run_watchdog()))?);
        }
        Ok(())
    }

    /// Whether any call has used a stream or a GPU.
    pub(super) fn is_watched(&self) -> bool {
        lock(&self.watchdog.thread).is_some()
    }

    fn run_watchdog(&self) {
        let mut monitors = vec![Monitor::default(); if self.has_programs() { 1 + 2 * self.size } else { 0 }];
        let (mut last_tick, mut last_replay) = (Instant::now(), Instant::now());
        while !self.watchdog.is_closing.load(Ordering::Acquire) {
            let mut nap = TICK;
            match self.submit_replays() {
                Some(true) => (last_replay, nap) = (Instant::now(), Duration::ZERO),
                Some(false) => nap = self.nap_between_polls(last_replay),
                None => {}
            }
            if let Err(error) = self.segment.check() {
                let is_quiet = self.handle_failure(&error);
                nap = nap.min(if is_quiet || !self.failure.lets_streams_go() { TICK } else { SHORT_TICK });
            } else if last_tick.elapsed() >= TICK / 2 {
                let tick = std::mem::replace(&mut last_tick, Instant::now()).elapsed().min(LONGEST_TICK);
                if let Err(error) = unwind::as_error(self.rank, || self.examine(&mut monitors, tick)) {
                    self.poison(&error);
                }
            }
            if nap.is_zero() { thread::yield_now() } else { thread::park_timeout(nap) }
        }
    }

    /// For a thread that polls for the start of a serving kernel, and last saw one at `last_start`.
    pub(super) fn nap_between_polls(&self, last_start: Instant) -> Duration {
        match last_start.elapsed() {
            idle if idle < REPLAY_SPIN && !self.settings.spin.is_zero() => Duration::ZERO,
            idle => (idle / 64).min(LONGEST_NAP),
        }
    }

    fn examine(&self, monitors: &mut [Monitor], tick: Duration) -> Result<()> {
        self.check_overlap()?;
        self.examine_user_kernels(tick)?;
        let mut waited = Duration::ZERO;
        if let Some(controls) = self.controls.get() {
            for (index, monitor) in monitors.iter_mut().enumerate() {
                waited = waited.max(monitor.examine(self, controls, Channel::from_index(index), tick)?);
            }
        }
        let driver = || self.watchdog.engine.get()?.0.upgrade();
        let is_proxy_busy =
            || self.host_functions.is_running() || driver().is_some_and(|driver| !driver.has_no_job());
        if self.failure.aborts_replays.load(Ordering::Relaxed) && (!waited.is_zero() || is_proxy_busy()) {
            return Err(error!(Aborted, "rank {} aborted the communicator", self.rank));
        }
        if waited >= ASK_DEVICE_AFTER { self.check_device() } else { Ok(()) }
    }

    pub fn check_device(&self) -> Result<()> {
        self.attachment.get().and_then(|attachment| attachment.device.gpu()).map_or(Ok(()), |gpu| gpu.check())
    }

    /// Returns whether a recorded serving kernel has started, or `None` if there are none.
    fn submit_replays(&self) -> Option<bool> {
        // Whoever has the lock may be in the driver, and this thread must never wait for that.
        let Ok(mut proxies) = self.proxies.try_lock() else { return Some(false) };
        let jobs = proxies.replays()?;
        drop(proxies);
        if jobs.is_empty() {
            return Some(false);
        }
        let (driver, background) = self.watchdog.engine.get()?;
        let (driver, background) = (driver.upgrade()?, background.upgrade()?);
        jobs.into_iter().for_each(|job| driver.post(job));
        if let Err(error) = background.wake(&driver) {
            self.poison(&error);
            let _ = driver.flush();
        }
        Some(true)
    }

    /// Waits until the kernels that were launched have ended, or the communicator has failed.
    pub fn wait_for_kernels(&self) {
        let start = Instant::now();
        while !self.is_idle() && self.segment.check().is_ok() {
            if start.elapsed() < SHORT_TICK { thread::yield_now() } else { thread::sleep(SHORT_TICK / 10) }
        }
    }

    pub(super) fn has_pending_kernels(&self) -> bool {
        let is_held = self.has_stopped_kernel() && !self.failure.lets_streams_go();
        let are_proxies_idle = self.proxies.try_lock().is_ok_and(|proxies| proxies.are_idle());
        (is_held || !self.is_idle() || !are_proxies_idle) && !self.has_device_failed()
    }

    pub(super) fn synchronize(&self) {
        // A device that has failed has also stopped.
        let _ =
            self.attachment.get().and_then(|attachment| attachment.device.gpu()).map(|gpu| gpu.synchronize());
    }

    /// The first step in dropping a communicator: its calls finish, or fail and let their streams go on.
    pub fn finish(&self) {
        self.let_streams_go();
        self.wait_for_kernels();
        if self.has_untracked_kernels.load(Ordering::Acquire) && self.segment.check().is_ok() {
            self.synchronize();
            self.has_untracked_kernels.store(self.segment.check().is_err(), Ordering::Release);
        }
    }

    /// Ends the watchdog, once the engine has no jobs.
    pub fn close(&self) {
        self.host_functions.close();
        self.watchdog.is_closing.store(true, Ordering::Release);
        let Some(thread) = lock(&self.watchdog.thread).take() else { return };
        thread.thread().unpark();
        let _ = thread.join();
        lock(&self.proxies).close();
        if let Err(error) = self.segment.check() {
            while !self.handle_failure(&error) {
                thread::sleep(SHORT_TICK);
            }
        }
    }

    /// The last step. Kernels of a failed communicator may be behind any other work, so it waits only briefly for
    /// those, and else leaves their memory for later.
    pub fn retire(self: &Arc<Self>) {
        if self.attachment.get().is_some() {
            let start = Instant::now();
            while self.has_pending_kernels() && start.elapsed() < TICK {
                self.segment.check().err().inspect(|_| _ = self.abort_kernels());
                thread::sleep(SHORT_TICK / 10);
            }
            process::retire(self);
        }
    }

    /// Gives back the device's memory now, whoever still refers to the runtime. No kernel can run any more.
    pub(super) fn free(&self) {
        *lock(&self.proxies) = Default::default();
        *lock(&self.submitter) = Default::default();
        self.scratch.iter().for_each(|scratch| lock(scratch).free());
    }
}
