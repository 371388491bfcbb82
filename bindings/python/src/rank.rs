//! The handle inside `oxccl.Communicator`, which documents these methods.

use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;

use oxccl::{Communicator, Error, ErrorKind, Operation};
use pyo3::prelude::*;

use crate::arguments::{Argument, Arguments};
use crate::cuda::Stream;
use crate::error::raise;
use crate::joining::{Changes, changed, settings};
use crate::launch::{Launcher, interrupt};
use crate::request::{Pending, Received, Request, State, in_seconds, seconds, sweep_orphans};
use crate::signals::{interruptibly, lock};
use crate::window::{Window, wait_signal};

/// More than the one orphan that a call can add.
const ORPHANS_SWEPT_BY_A_CALL: usize = 2;

#[pyclass(frozen, module = "oxccl._native")]
pub struct Rank {
    /// Empty once it is closed.
    comm: Mutex<Option<Communicator>>,
    /// The error that it was closed with.
    last_error: OnceLock<Error>,
    has_set_up_gpu: AtomicBool,
    /// Those that may be pending, for `close`.
    requests: Mutex<Vec<Weak<State>>>,
}

impl Rank {
    pub fn new(comm: Communicator) -> Self {
        Self {
            comm: Mutex::new(Some(comm)),
            last_error: OnceLock::new(),
            has_set_up_gpu: false.into(),
            requests: Mutex::default(),
        }
    }

    fn comm(&self) -> PyResult<Communicator> {
        let comm = lock(&self.comm).clone();
        comm.ok_or_else(|| raise(Error::new(ErrorKind::InvalidUsage, "the communicator is closed")))
    }

    pub fn launcher<'py>(&self, py: Python<'py>) -> PyResult<Launcher<'_, 'py>> {
        sweep_orphans(py, ORPHANS_SWEPT_BY_A_CALL);
        Ok(Launcher { py, comm: self.comm()?, has_set_up_gpu: &self.has_set_up_gpu })
    }

    /// The request for a call that has been started. It raises what is known already: that the call was refused, or
    /// that a stream has been stopped.
    pub fn request(&self, launcher: &Launcher<'_, '_>, pending: Pending) -> PyResult<Request> {
        let is_in_stream = pending.is_in_stream;
        let request = match pending.outcome() {
            Some(Err(error)) if error.kind() == ErrorKind::InvalidArgument => return Err(raise(error)),
            Some(outcome) => Request::finished(outcome),
            None => self.track(pending),
        };
        // Often only the stream is waited for, so this is where the program hears of a failure.
        if is_in_stream {
            launcher.comm.status_of_calls().map_err(raise)?;
        }
        Ok(request)
    }

    fn track(&self, pending: Pending) -> Request {
        let (state, mut requests) = (State::new(pending), lock(&self.requests));
        if requests.len() == requests.capacity() {
            requests.retain(|request| request.strong_count() > 0);
            // The next sweep then comes only after as many pushes as it will cost.
            let kept = requests.len();
            requests.reserve(kept);
        }
        requests.push(Arc::downgrade(&state));
        Request::new(state)
    }

    /// Does a collective that is not a single call. Ctrl-C fails the communicator.
    fn together<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Communicator) -> oxccl::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (ours, theirs) = (self.comm()?, self.comm()?);
        interruptibly(py, move || work(&theirs), || interrupt(&ours))
    }
}

#[pymethods]
impl Rank {
    #[staticmethod]
    fn local(size: isize, changes: Changes) -> PyResult<Vec<Self>> {
        let ranks = Communicator::local_with(size as usize, &settings(&changes)?).map_err(raise)?;
        Ok(ranks.into_iter().map(Self::new).collect())
    }

    /// The rank, the size, and whether all are on one host.
    fn place(&self) -> PyResult<(usize, usize, bool)> {
        self.comm().map(|comm| (comm.rank(), comm.size(), comm.is_on_one_host()))
    }

    #[pyo3(signature = (
        name, array, out = None, op = None, peer = None, counts = None, recv_counts = None, tag = None, /
    ))]
    #[allow(clippy::too_many_arguments, reason = "Python passes positions fastest")]
    fn run<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        array: Argument<'_, 'py>,
        out: Argument<'_, 'py>,
        op: Argument<'_, 'py>,
        peer: Argument<'_, 'py>,
        counts: Argument<'_, 'py>,
        recv_counts: Argument<'_, 'py>,
        tag: Argument<'_, 'py>,
    ) -> PyResult<Option<Received>> {
        let launcher = self.launcher(py)?;
        let arguments = Arguments { name, array, out, op, peer, counts, recv_counts, tag };
        launcher.run(arguments.read_or_refuse(&launcher.comm, Stream::DEFAULT)?)
    }

    #[pyo3(signature = (
        name, array, out = None, op = None, peer = None, counts = None, recv_counts = None, tag = None, /,
        *, in_stream = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "as for `run`")]
    fn start<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        array: Argument<'_, 'py>,
        out: Argument<'_, 'py>,
        op: Argument<'_, 'py>,
        peer: Argument<'_, 'py>,
        counts: Argument<'_, 'py>,
        recv_counts: Argument<'_, 'py>,
        tag: Argument<'_, 'py>,
        in_stream: Option<usize>,
    ) -> PyResult<Request> {
        let (launcher, stream) = (self.launcher(py)?, in_stream.map(Stream));
        let arguments = Arguments { name, array, out, op, peer, counts, recv_counts, tag };
        let call = arguments.read_or_refuse(&launcher.comm, stream.unwrap_or(Stream::DEFAULT))?;
        let pending = match stream {
            Some(stream) => launcher.start_in(stream, vec![call])?.remove(0),
            None => launcher.start(call, Duration::ZERO)?,
        };
        self.request(&launcher, pending)
    }

    /// Starts sends and receives that run side by side in a stream. Each has its name, its array and its peer.
    fn start_transfers<'py>(
        &self,
        py: Python<'py>,
        stream: usize,
        transfers: Vec<(String, Bound<'py, PyAny>, Bound<'py, PyAny>)>,
    ) -> PyResult<Vec<Request>> {
        let (launcher, stream) = (self.launcher(py)?, Stream(stream));
        let all = transfers.iter().map(|(name, array, peer)| Arguments {
            name,
            array: Some(array),
            peer: Some(peer),
            ..Arguments::default()
        });
        let calls = all.clone().map(|each| each.read(launcher.comm.rank(), stream)).collect::<PyResult<_>>();
        let calls = calls.inspect_err(|_| all.for_each(|each| each.refuse(&launcher.comm)))?;
        Ok(launcher.start_in(stream, calls)?.into_iter().map(|pending| self.track(pending)).collect())
    }

    /// Takes a sequence number for a collective that Python code has refused.
    fn refuse(&self) -> PyResult<()> {
        self.comm().map(|comm| comm.refuse(Operation::Barrier))
    }

    fn split(
        &self,
        py: Python<'_>,
        color: Option<u32>,
        key: i32,
        changes: Changes,
    ) -> PyResult<Option<Self>> {
        let settings = changed(self.comm()?.settings().clone(), &changes)?;
        Ok(self.together(py, move |comm| comm.split_with(color, key, &settings))?.map(Self::new))
    }

    fn shrink(&self, py: Python<'_>, patience: f64) -> PyResult<(Self, Vec<usize>)> {
        let patience = seconds(Some(patience))?;
        let (ours, theirs) = (self.comm()?, self.comm()?);
        let shrunk = interruptibly(py, move || theirs.shrink(patience), || ours.abort())?;
        Ok((Self::new(shrunk.comm), shrunk.former_ranks))
    }

    fn window(&self, py: Python<'_>, bytes: usize, is_one_sided: bool) -> PyResult<Window> {
        self.together(py, move |comm| Window::open(comm, bytes, is_one_sided))
    }

    fn transfer(
        &self,
        is_put: bool,
        array: &Bound<'_, PyAny>,
        peer: isize,
        window: &Window,
        offset: isize,
    ) -> PyResult<()> {
        window.transfer(&self.comm()?, is_put, array, peer as usize, offset as usize)
    }

    fn signal(&self, py: Python<'_>, peer: isize, index: isize) -> PyResult<()> {
        let comm = self.comm()?;
        py.detach(|| comm.signal(peer as usize, index as usize)).map_err(raise)
    }

    fn wait_signal(&self, py: Python<'_>, peer: isize, index: isize, count: isize) -> PyResult<()> {
        wait_signal(py, &self.comm()?, peer as usize, index as usize, count as usize)
    }

    fn flush_puts(&self, py: Python<'_>) -> PyResult<()> {
        let comm = self.comm()?;
        py.detach(|| comm.flush_puts()).map_err(raise)
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.together(py, Communicator::flush)
    }

    fn timeout(&self) -> PyResult<Option<f64>> {
        self.comm()?.timeout().map(in_seconds).map_err(raise)
    }

    fn set_timeout(&self, timeout: Option<f64>) -> PyResult<()> {
        // As in the settings, zero is off.
        self.comm()?.set_timeout(seconds(timeout.filter(|&timeout| timeout != 0.0))?).map_err(raise)
    }

    fn check(&self) -> PyResult<()> {
        self.comm()?.status().map_err(raise)
    }

    /// Raises the error that a call has met, also after `close`. A peer's death alone is none.
    fn check_calls(&self) -> PyResult<()> {
        let comm = lock(&self.comm).clone();
        let error = comm.map_or_else(|| self.last_error.get().cloned(), |comm| comm.status_of_calls().err());
        error.map_or(Ok(()), |error| Err(raise(error)))
    }

    fn is_idle(&self) -> bool {
        let comm = lock(&self.comm).clone();
        comm.is_none_or(|comm| comm.is_idle())
    }

    /// From now on a stopped stream ends the process unless `abort` or `close` follows, whoever knows the error.
    fn require_abort(&self) -> PyResult<()> {
        self.comm().map(|comm| oxccl::internal::require_abort(&comm))
    }

    /// Like `abort`, but the streams that have calls stay stopped.
    fn fail(&self, message: &str) {
        let comm = lock(&self.comm).clone();
        comm.inspect(|comm| oxccl::internal::fail(comm, &Error::new(ErrorKind::Aborted, message)));
    }

    fn abort(&self, py: Python<'_>) {
        let comm = lock(&self.comm).clone();
        py.detach(|| comm.iter().for_each(Communicator::abort));
    }

    fn close(&self, py: Python<'_>) {
        let Some(comm) = lock(&self.comm).take() else { return };
        if let Err(error) = comm.status_of_calls() {
            self.last_error.get_or_init(|| error);
            // Requests keep the communicator alive, so to drop it may not let the stopped streams go on.
            py.detach(|| comm.abort());
        }
        let requests = mem::take(&mut *lock(&self.requests));
        requests.iter().filter_map(Weak::upgrade).for_each(|request| request.close(py));
        sweep_orphans(py, usize::MAX);
        py.detach(|| drop(comm));
    }
}
