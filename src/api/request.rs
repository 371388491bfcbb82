//! Non-blocking calls.

use std::fmt;
use std::time::Duration;

use oxccl_backend::{Error, Result};

use crate::api::pending::PendingOperation;
use crate::{Buffers, Communicator, Operation, Received, Turn};

/// A call from [`Communicator::start`], which owns its buffers until it has finished.
///
/// Dropping it waits for the call.
#[must_use = "dropping a request waits for it, and loses its buffers and its error"]
pub struct Request<B>(PendingOperation<B>);

impl<B: Buffers> Request<B> {
    #[inline]
    pub(crate) fn new(
        comm: &Communicator,
        operation: Operation<'_>,
        buffers: B,
        turn: Option<&Turn>,
    ) -> Self {
        let (pending, urgency) = PendingOperation::start(comm, operation, buffers, turn);
        comm.notify_background(urgency);
        Self(pending)
    }
}

impl<B> Request<B> {
    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&self) -> bool {
        let Self(pending) = self;
        let Ok(driver) = pending.comm.driver() else { return true };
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
        let is_known = pending.completion().is_done() || pending.comm.driver().is_err();
        is_known.then(|| pending.wait())
    }

    /// What a tagged receive has taken, once it has succeeded.
    pub fn received(&self) -> Option<Received> {
        self.0.completion().received()
    }

    /// Withdraws a tagged receive that no message has matched. It then fails with
    /// [`ErrorKind::Aborted`](crate::ErrorKind::Aborted), and the communicator goes on. Any other request is left as
    /// it is, and this returns false.
    pub fn cancel(&self) -> bool {
        self.0.comm.driver().is_ok_and(|driver| driver.cancel(self.0.completion()))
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
        Request::new(self, operation, buffers, None)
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
        let (pending, urgency) = PendingOperation::start(self, operation, buffers, None);
        let request = Request(pending);
        if request.wait_timeout(timeout).is_none() {
            self.notify_background(urgency);
        }
        request
    }
}
