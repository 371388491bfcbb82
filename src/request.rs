//! Calls that run while their caller does something else.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr::NonNull;
use std::time::Duration;

use oxccl_backend::{Error, Result};

use crate::call::Call;
use crate::engine::{Completion, Job};
use crate::{Buffers, Communicator, Operation, RawBuffers, Turn};

/// All that a job points into.
pub(crate) struct Cargo<B: ?Sized> {
    completion: Completion,
    counts: [Vec<usize>; 2],
    buffers: B,
}

impl<B> Cargo<B> {
    pub fn new(buffers: B) -> Box<Self> {
        Box::new(Self { completion: Completion::default(), counts: Default::default(), buffers })
    }
}

/// A call with its cargo on the heap, where the engine can reach it even if this is moved or forgotten.
pub(crate) struct Flight<B: ?Sized> {
    pub comm: Communicator,
    /// Not a `Box`, which would claim to be the only way to its contents.
    cargo: NonNull<Cargo<B>>,
    /// Until the launch. A refused call may have none.
    job: Option<Job>,
    pub refusal: Option<Error>,
}

// SAFETY: it owns its cargo.
unsafe impl<B: Send + ?Sized> Send for Flight<B> {}
// SAFETY: through a shared reference, only the completion can be reached.
unsafe impl<B: ?Sized> Sync for Flight<B> {}

impl<B: Buffers + ?Sized> Flight<B> {
    pub fn new(
        comm: &Communicator,
        turn: Option<&Turn>,
        operation: Operation<'_>,
        cargo: Box<Cargo<B>>,
    ) -> Self {
        let mut pointer = NonNull::from(Box::leak(cargo));
        // SAFETY: it came from a box, and nothing else points to it yet.
        let cargo = unsafe { pointer.as_mut() };
        let mut buffers = cargo.buffers.describe();
        // The job keeps the place, and so its device.
        let place = turn.map(Turn::place);
        if let (Some(place), [None, None]) = (place, buffers.devices) {
            buffers.devices[1] = Some(NonNull::from(&*place.device));
        }
        let (job, refusal) = match Call::new(operation, buffers, comm.rank(), comm.size()) {
            Ok(call) => {
                let (sent, received) = call.counts();
                cargo.counts = [sent.to_vec(), received.to_vec()];
                let call =
                    Call { sent_counts: &cargo.counts[0][..], received_counts: &cargo.counts[1][..], ..call };
                // SAFETY: the cargo is freed only after `wait`, or by the job itself.
                let job = unsafe { Job::new(call, &cargo.completion) };
                (Some(place.cloned().into_iter().fold(job, Job::in_turn)), None)
            }
            Err(error) => (comm.refusal(operation), Some(error)),
        };
        Self { comm: comm.clone(), cargo: pointer, job, refusal }
    }
}

impl<B: ?Sized> Flight<B> {
    pub fn refused(
        comm: &Communicator,
        operation: Operation<'_>,
        cargo: Box<Cargo<B>>,
        error: Error,
    ) -> Self {
        Self {
            comm: comm.clone(),
            cargo: Box::leak(cargo).into(),
            job: comm.refusal(operation),
            refusal: Some(error),
        }
    }

    /// Gives the job its place in the communicator's order.
    pub fn launch(&mut self) {
        if let Some(job) = self.job.take() {
            match self.comm.driver() {
                Ok(driver) => driver.post(job),
                Err(error) => self.refusal = Some(error),
            }
        }
    }

    fn completion(&self) -> &Completion {
        // SAFETY: the cargo lives as long as this does, and only this field is borrowed.
        unsafe { &(*self.cargo.as_ptr()).completion }
    }

    /// Afterwards the engine does not touch the cargo.
    pub fn wait(&self) -> Result<()> {
        match (&self.refusal, &self.job) {
            (Some(refusal), _) => Err(refusal.clone()),
            (None, Some(_)) => Ok(()),
            (None, None) => self.comm.driver()?.wait(self.completion()),
        }
    }
}

impl<B> Flight<B> {
    fn land(self) -> (Result<()>, B) {
        (self.wait(), self.unload().into_buffers())
    }

    /// Gives up the cargo without waiting. The job has been taken.
    fn unload(self) -> Unloaded<B> {
        let this = ManuallyDrop::new(self);
        // SAFETY: `this` is never used or dropped again.
        drop(unsafe { ((&raw const this.comm).read(), (&raw const this.refusal).read()) });
        Unloaded(this.cargo)
    }
}

impl Flight<RawBuffers> {
    /// Launches a call that has a turn, and leaves the cargo to its job.
    pub fn abandon(mut self) -> Result<()> {
        let (None, Ok(driver)) = (&self.refusal, self.comm.driver().cloned()) else {
            self.launch();
            return self.wait();
        };
        let mut job = self.job.take().expect("a call that was not refused has a job");
        job.entrust(Box::new(self.unload()));
        driver.post(job);
        Ok(())
    }
}

/// A cargo that is freed with this, and that a job may be using until then.
struct Unloaded<B>(NonNull<Cargo<B>>);

// SAFETY: it owns the cargo.
unsafe impl<B: Send> Send for Unloaded<B> {}

impl<B> Unloaded<B> {
    fn into_buffers(self) -> B {
        // SAFETY: it came from a box, and is not freed again.
        unsafe { Box::from_raw(ManuallyDrop::new(self).0.as_ptr()) }.buffers
    }
}

impl<B> Drop for Unloaded<B> {
    fn drop(&mut self) {
        // SAFETY: it came from a box, and whoever drops this knows that the engine has finished with it.
        drop(unsafe { Box::from_raw(self.0.as_ptr()) });
    }
}

impl<B: ?Sized> Drop for Flight<B> {
    fn drop(&mut self) {
        let _ = self.wait();
        // SAFETY: it came from a box, and the engine has finished with it.
        drop(unsafe { Box::from_raw(self.cargo.as_ptr()) });
    }
}

/// A call from [`Communicator::start`], which owns its buffers until it has finished.
///
/// Dropping it waits for the call.
#[must_use = "dropping a request waits for it, and loses its buffers and its error"]
pub struct Request<B>(Flight<B>);

impl<B> Request<B> {
    pub(crate) fn launch(mut flight: Flight<B>) -> Self {
        flight.launch();
        flight.comm.drive_in_background();
        Self(flight)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let Self(flight) = self;
        let (None, Ok(driver)) = (&flight.refusal, flight.comm.driver()) else { return true };
        if !flight.completion().is_done() {
            driver.nudge();
        }
        flight.completion().is_done()
    }

    /// Waits for the call's outcome, or gives `None` after `timeout` and up to 50 ms more. The call then
    /// goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        self.outcome().or_else(|| {
            self.0.comm.driver().ok()?.wait_timeout(self.0.completion(), timeout);
            self.outcome()
        })
    }

    /// The outcome, if the call has finished. Unlike [`is_done`](Self::is_done), it moves no data.
    pub fn outcome(&self) -> Option<Result<()>> {
        let Self(flight) = self;
        let is_known =
            flight.completion().is_done() || flight.refusal.is_some() || flight.comm.driver().is_err();
        is_known.then(|| flight.wait())
    }

    /// Waits for the call, and hands the buffers back, also if it failed.
    pub fn wait(self) -> Result<B, Failed<B>> {
        match self.0.land() {
            (Ok(()), buffers) => Ok(buffers),
            (Err(error), buffers) => Err(Failed { error, buffers }),
        }
    }
}

impl<B> fmt::Debug for Request<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").field("comm", &self.0.comm).finish_non_exhaustive()
    }
}

/// A [`Request`] that failed. `?` turns it into its error.
pub struct Failed<B> {
    /// Why.
    pub error: Error,
    /// What the request owned.
    pub buffers: B,
}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl Communicator {
    /// Starts a call and returns at once. It makes progress in the background, in order with this
    /// rank's other calls. An invalid argument shows when the request is waited for.
    ///
    /// ```
    /// use oxccl::{Communicator, Op, Operation};
    ///
    /// let comm = Communicator::from_env()?;
    /// let request = comm.start(Operation::AllReduce { op: Op::Sum }, vec![1u32; 1000]);
    /// // Compute something else here.
    /// let sums = request.wait()?;
    /// assert_eq!(sums[0] as usize, comm.size());
    /// # Ok::<(), oxccl::Error>(())
    /// ```
    pub fn start<B: Buffers + Send + 'static>(&self, operation: Operation<'_>, buffers: B) -> Request<B> {
        Request::launch(Flight::new(self, None, operation, Cargo::new(buffers)))
    }

    /// Like [`start`](Self::start) and then [`Request::wait_timeout`], but a call that finishes in
    /// that time wakes no thread. It suits a caller that must look up now and then, as for a signal.
    pub fn start_and_wait<B: Buffers + Send + 'static>(
        &self,
        operation: Operation<'_>,
        buffers: B,
        timeout: Duration,
    ) -> Request<B> {
        let mut flight = Flight::new(self, None, operation, Cargo::new(buffers));
        flight.launch();
        let request = Request(flight);
        if request.0.refusal.is_some() || request.wait_timeout(timeout).is_none() {
            self.drive_in_background();
        }
        request
    }
}
