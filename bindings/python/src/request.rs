//! Calls in flight, and the arrays that they keep in place.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use oxccl::{RawBuffers, Result};
use pyo3::prelude::*;

use crate::array::Array;
use crate::error::{invalid, raise};
use crate::signals::{INTERVAL, lock};

/// What a receive with a tag has taken.
#[pyclass(frozen, get_all, eq, module = "oxccl")]
#[derive(Clone, Copy, PartialEq)]
pub struct Received {
    /// The rank that sent it.
    source: usize,
    /// The whole elements of the array that it filled.
    count: usize,
    /// Its length in bytes.
    nbytes: usize,
}

#[pymethods]
impl Received {
    fn __repr__(&self) -> String {
        format!("Received(source={}, count={}, nbytes={})", self.source, self.count, self.nbytes)
    }
}

/// Only a receive with a tag has a value.
type Outcome = Result<Option<Received>>;

/// In the order of dropping: the request waits for the engine to let go of the arrays.
pub struct Pending {
    pub request: oxccl::Request<RawBuffers>,
    pub arrays: [Option<Array>; 2],
    pub is_in_stream: bool,
    pub is_tagged_receive: bool,
}

impl Pending {
    /// The outcome, if it is known already.
    pub fn outcome(&self) -> Option<Outcome> {
        Some(self.request.outcome()?.map(|()| self.received()))
    }

    fn received(&self) -> Option<Received> {
        let oxccl::Received { from, bytes, .. } =
            self.is_tagged_receive.then(|| self.request.received())??;
        Some(Received { source: from, count: bytes / self.arrays[0].as_ref()?.element.size(), nbytes: bytes })
    }

    /// Withdraws a receive with a tag, unless a message has matched it.
    pub fn cancel(&self, py: Python<'_>) -> bool {
        self.is_tagged_receive && py.detach(|| self.request.cancel())
    }

    /// The outcome, or `None` after `timeout`. It fails only if a signal's handler raises.
    pub fn wait(&self, py: Python<'_>, timeout: Duration) -> PyResult<Option<Outcome>> {
        if let Some(outcome) = self.outcome() {
            return Ok(Some(outcome));
        }
        // The library's thread drives a call in a stream, and a mere look must not enter the driver in its place.
        if timeout.is_zero() && self.is_in_stream {
            return Ok(None);
        }
        let start = Instant::now();
        loop {
            let left = timeout.saturating_sub(start.elapsed());
            let outcome = py.detach(|| self.request.wait_timeout(left.min(INTERVAL)));
            if outcome.is_some() || left <= INTERVAL {
                return Ok(outcome.map(|outcome| outcome.map(|()| self.received())));
            }
            py.check_signals()?;
        }
    }
}

/// Calls whose requests were dropped too soon. To wait for them would hang the garbage collector.
static ORPHANS: Mutex<VecDeque<Arc<State>>> = Mutex::new(VecDeque::new());

/// Looks at up to `limit` orphans, and lets go of those that have finished.
pub fn sweep_orphans(_attached: Python<'_>, limit: usize) {
    let orphans = lock(&ORPHANS).len();
    for _ in 0..limit.min(orphans) {
        // An array's release can run any Python code, so none is dropped under the lock.
        let Some(orphan) = lock(&ORPHANS).pop_front() else { return };
        if orphan.is_pending() {
            lock(&ORPHANS).push_back(orphan);
        }
    }
}

/// A call that runs in the background. It goes on if this is dropped.
#[pyclass(frozen, module = "oxccl")]
pub struct Request(Phase);

enum Phase {
    Started(Arc<State>),
    Finished(Outcome),
}

impl Request {
    pub fn new(state: Arc<State>) -> Self {
        Self(Phase::Started(state))
    }

    pub fn finished(outcome: Outcome) -> Self {
        Self(Phase::Finished(outcome))
    }

    fn settle(&self, py: Python<'_>, timeout: Duration) -> PyResult<Option<&Outcome>> {
        match &self.0 {
            Phase::Started(state) => state.settle(py, timeout),
            Phase::Finished(outcome) => Ok(Some(outcome)),
        }
    }
}

/// What a request shares with its rank.
pub struct State {
    /// Until the outcome has been seen. It keeps the communicator alive.
    pending: Mutex<Option<Arc<Pending>>>,
    outcome: OnceLock<Outcome>,
}

impl State {
    pub fn new(pending: Pending) -> Arc<Self> {
        Arc::new(Self { pending: Mutex::new(Some(pending.into())), outcome: OnceLock::new() })
    }

    fn is_pending(&self) -> bool {
        lock(&self.pending).as_ref().is_some_and(|pending| pending.outcome().is_none())
    }

    fn cancel(&self, py: Python<'_>) -> bool {
        let pending = lock(&self.pending).clone();
        pending.is_some_and(|pending| pending.cancel(py))
    }

    /// Withdraws a receive with a tag, for which no message need ever come. A finished call lets go of the communicator.
    pub fn close(&self, py: Python<'_>) {
        self.cancel(py);
        // With no wait, no signal's handler runs.
        _ = self.settle(py, Duration::ZERO);
    }

    fn settle(&self, py: Python<'_>, timeout: Duration) -> PyResult<Option<&Outcome>> {
        let pending = lock(&self.pending).clone();
        if let Some(pending) = pending
            && let Some(outcome) = pending.wait(py, timeout)?
        {
            self.outcome.get_or_init(|| outcome);
            lock(&self.pending).take();
        }
        Ok(self.outcome.get())
    }
}

#[pymethods]
impl Request {
    /// Waits for the call and raises its error, if any. Returns False if `timeout` seconds pass first.
    ///
    /// The call goes on after a timeout or Ctrl-C, and can be waited for again.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let outcome = self.settle(py, seconds(timeout)?)?;
        Ok(outcome.cloned().transpose().map_err(raise)?.is_some())
    }

    /// Whether the call has finished, well or badly.
    fn done(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(self.settle(py, Duration::ZERO)?.is_some())
    }

    /// Whether the call has finished well.
    fn succeeded(&self, py: Python<'_>) -> PyResult<bool> {
        Ok(matches!(self.settle(py, Duration::ZERO)?, Some(Ok(_))))
    }

    /// What a receive with a tag has taken, once it has succeeded. Otherwise None.
    fn received(&self, py: Python<'_>) -> PyResult<Option<Received>> {
        Ok(self.settle(py, Duration::ZERO)?.and_then(|outcome| *outcome.as_ref().ok()?))
    }

    /// Withdraws a receive with a tag, which then ends with `AbortedError`. The communicator goes on.
    ///
    /// Returns False, and changes nothing, if a message has matched the receive or the call is of another kind.
    fn cancel(&self, py: Python<'_>) -> bool {
        matches!(&self.0, Phase::Started(state) if state.cancel(py))
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if let Phase::Started(state) = &self.0
            && state.is_pending()
        {
            lock(&ORPHANS).push_back(Arc::clone(state));
        }
    }
}

/// `None` and infinity are for ever.
pub fn seconds(timeout: Option<f64>) -> PyResult<Duration> {
    match timeout.unwrap_or(f64::INFINITY) {
        seconds if seconds >= 0.0 => Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX)),
        _ => Err(invalid("the timeout must be zero or more seconds, or None")),
    }
}

/// The inverse of [`seconds`].
pub fn in_seconds(timeout: Duration) -> Option<f64> {
    (timeout != Duration::MAX).then_some(timeout.as_secs_f64())
}
