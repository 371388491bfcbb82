//! Non-blocking calls.

use std::fmt;
use std::time::Duration;

use oxccl_backend::{Error, Result};

use crate::api::pending::{OwnedBuffers, PendingOperation};
use crate::runtime::Engine;
use crate::{Buffers, Communicator, Operation, Turn};

/// A call from [`Communicator::start`], which owns its buffers until it has finished.
///
/// Dropping it waits for the call.
#[must_use = "dropping a request waits for it, and loses its buffers and its error"]
pub struct Request<B>(PendingOperation<B>);

impl<B> Request<B> {
    pub(crate) fn launch(mut pending: PendingOperation<B>) -> Self {
        pending.launch();
        pending.comm.drive_in_background();
        Self(pending)
    }

    fn launch_and_wait(mut pending: PendingOperation<B>, timeout: Duration) -> Self {
        pending.launch();
        let request = Self(pending);
        if request.0.refusal.is_some() || request.wait_timeout(timeout).is_none() {
            request.0.comm.drive_in_background();
        }
        request
    }

    pub(crate) fn in_turn(mut pending: PendingOperation<B>, turn: &Turn) -> Self {
        pending.launch_in(turn);
        if pending.refusal.is_some() {
            pending.comm.drive_in_background();
        }
        Self(pending)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let Self(pending) = self;
        let (None, Ok(driver)) = (&pending.refusal, pending.comm.driver()) else { return true };
        if !pending.completion().is_done() {
            pending.flush_turn();
            driver.nudge();
        }
        pending.completion().is_done()
    }

    /// Waits for the call's outcome, or gives `None` after `timeout` and up to 50 ms more. The call then
    /// goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        self.outcome().or_else(|| {
            let driver = self.0.comm.driver().ok()?;
            self.0.flush_turn();
            driver.wait_timeout(self.0.completion(), timeout);
            self.outcome()
        })
    }

    /// The outcome, if the call has finished. Unlike [`is_done`](Self::is_done), it moves no data.
    pub fn outcome(&self) -> Option<Result<()>> {
        let Self(pending) = self;
        let is_known =
            pending.completion().is_done() || pending.refusal.is_some() || pending.comm.driver().is_err();
        is_known.then(|| pending.wait())
    }

    /// Waits for the call, and hands the buffers back, also if it failed.
    pub fn wait(self) -> Result<B, Failed<B>> {
        match self.0.into_buffers() {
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
#[non_exhaustive]
pub struct Failed<B> {
    /// The cause.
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
        Request::launch(PendingOperation::new(self, operation, OwnedBuffers::new(buffers)))
    }

    /// Like [`start`](Self::start) and then [`Request::wait_timeout`], but a call that finishes in that time
    /// does not wake the progress thread. It suits a caller that must return now and then, for example to
    /// check for signals.
    pub fn start_and_wait<B: Buffers + Send + 'static>(
        &self,
        operation: Operation<'_>,
        buffers: B,
        timeout: Duration,
    ) -> Request<B> {
        Request::launch_and_wait(PendingOperation::new(self, operation, OwnedBuffers::new(buffers)), timeout)
    }

    /// Starts a short receive of host memory, for a message that may never be sent. Across hosts, it succeeds and
    /// leaves the buffers as they were if `from` leaves without sending. A death still fails the communicator.
    #[doc(hidden)]
    pub fn listen<B: Buffers + Send + 'static>(&self, from: usize, buffers: B) -> Request<B> {
        let pending = PendingOperation::new(self, Operation::Recv { from }, OwnedBuffers::new(buffers));
        Request::launch_and_wait(pending.listening(), Duration::ZERO)
    }

    /// Across hosts, ends the receives of [`listen`](Self::listen) as if their peers had left, so that this rank
    /// can leave. It must receive nothing afterwards.
    #[doc(hidden)]
    pub fn stop_listening(&self) {
        if let (Ok(driver), false) = (self.driver(), self.is_on_one_host()) {
            driver.with_all_jobs(Engine::stop_listening);
        }
    }
}
