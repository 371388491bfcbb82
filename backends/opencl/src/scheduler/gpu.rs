//! The [`Device`] that the core uses.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};

use oxccl_backend::{
    Conversion, Device, DeviceMemory, Error, Identity, Mark, MemoryKind, Queue, Reduction, Region, Result,
    Reuse, error,
};

use super::job::{Job, Operand};
use super::schedule::Scheduler;
use super::{Arithmetic, Driver};

/// A [`Device`] on any [`Driver`]. Work that it could not start at once moves on when a mark is polled.
///
/// Once a command has failed, so does everything after it: other communicators' work was lost with it.
pub struct Gpu {
    driver: Arc<dyn Driver>,
    arithmetic: Arithmetic,
    state: Mutex<State>,
    /// How many jobs have finished, for threads that find `state` locked.
    finished: AtomicU64,
}

enum State {
    Unprepared,
    Running(Box<Scheduler>),
    Failed(Error),
}

impl Gpu {
    /// Asks almost nothing of the driver yet, so that listing devices is cheap.
    pub fn new(driver: Arc<dyn Driver>) -> Self {
        Self::limited(driver, Arithmetic::EXACT)
    }

    /// A device that leaves to the host what `limit` lacks, as well as what the driver lacks.
    pub fn limited(driver: Arc<dyn Driver>, limit: Arithmetic) -> Self {
        let Arithmetic { f32, f32_division, f64 } = driver.arithmetic();
        let arithmetic = Arithmetic {
            f32: f32 && limit.f32,
            f32_division: f32_division && limit.f32_division,
            f64: f64 && limit.f64,
        };
        Self { driver, arithmetic, state: Mutex::new(State::Unprepared), finished: AtomicU64::new(0) }
    }

    /// Loads the kernels and allocates the bounce memory, unless that has been done. The first work does
    /// it too, but a driver may wait here for every queue, so call this before a stream is held.
    pub fn prepare(&self) -> Result<()> {
        self.with_scheduler(&mut |_| {}).map(drop)
    }

    /// Runs `act` and then advances. Returns the mark behind all the jobs.
    fn with_scheduler(&self, act: &mut dyn FnMut(&mut Scheduler)) -> Result<Mark> {
        self.advance(&mut self.state.lock().unwrap_or_else(PoisonError::into_inner), act)
    }

    fn advance(&self, state: &mut State, act: &mut dyn FnMut(&mut Scheduler)) -> Result<Mark> {
        let scheduler = loop {
            match state {
                State::Unprepared => {
                    *state = State::Running(Box::new(Scheduler::new(&*self.driver, self.arithmetic)?));
                }
                State::Running(scheduler) => break scheduler,
                State::Failed(error) => return Err(error.clone()),
            }
        };
        act(scheduler);
        if let Err(error) = scheduler.advance() {
            // Dropping the scheduler drains the engines.
            *state = State::Failed(error.clone());
            return Err(error);
        }
        self.finished.store(scheduler.jobs_finished(), Ordering::Release);
        Ok(Mark(scheduler.jobs_given()))
    }

    fn has_finished(&self, mark: Mark) -> bool {
        self.finished.load(Ordering::Acquire) >= mark.0
    }

    /// # Safety
    /// The job's memory is valid until it has finished.
    unsafe fn submit(&self, count: usize, job: &dyn Fn(Vec<Operand>) -> Job) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        self.with_scheduler(&mut |scheduler| {
            let list = scheduler.spare_list();
            // SAFETY: the caller vouches for the memory.
            unsafe { scheduler.push(job(list)) };
        })
        .map(drop)
    }
}

// SAFETY: steps keep to their job's ranges, a job counts only when they have finished, and a failure drains
// the engines.
unsafe impl Queue for Gpu {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, _: Reuse) -> Result<()> {
        // SAFETY: the caller vouches for both ranges.
        unsafe { self.submit(bytes, &|list| Job::copy(&*self.driver, (source, destination), bytes, list)) }
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        let sources = reduction.sources.len();
        if !(1..=Job::MAX_SOURCES).contains(&sources) {
            return Err(error!(
                Internal,
                "a device reduces 1 to {} sources, not {sources}",
                Job::MAX_SOURCES
            ));
        }
        // SAFETY: the caller vouches for the buffers.
        unsafe { self.submit(reduction.count, &|list| Job::reduce(&*self.driver, reduction, list)) }
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        // SAFETY: the caller vouches for both buffers.
        unsafe { self.submit(conversion.count, &|list| Job::convert(&*self.driver, conversion, list)) }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        let mark = self.with_scheduler(&mut |_| {})?;
        Ok((!self.has_finished(mark)).then_some(mark))
    }

    fn has_reached(&self, mark: Mark) -> Result<bool> {
        match self.state.try_lock() {
            Ok(mut state) => _ = self.advance(&mut state, &mut |_| {})?,
            Err(TryLockError::Poisoned(state)) => _ = self.advance(&mut state.into_inner(), &mut |_| {})?,
            // Another thread is doing the same.
            Err(TryLockError::WouldBlock) => {}
        }
        Ok(self.has_finished(mark))
    }
}

// SAFETY: it is the driver's memory.
unsafe impl DeviceMemory for Gpu {
    fn name(&self) -> &str {
        self.driver.name()
    }

    fn identity(&self) -> Identity {
        self.driver.identity()
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        self.driver.allocate(kind, bytes)
    }

    fn chip(&self) -> u64 {
        self.driver.chip()
    }

    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Option<Region> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.driver.pin(address, bytes) }
    }
}

// SAFETY: the driver promises that the host can access those locations.
unsafe impl Device for Gpu {
    fn is_host_memory(&self, address: *const u8) -> bool {
        self.driver.location_of(address).is_on_host()
    }
}
