//! The handle inside `oxccl.Communicator`, which documents these methods.

use std::sync::Mutex;
use std::time::Duration;

use oxccl::{Communicator, Error, ErrorKind, Operation};
use pyo3::prelude::*;

use crate::call::Arguments;
use crate::cuda::{Order, Stream};
use crate::error::raise;
use crate::joining::{Changes, changed, settings};
use crate::request::{Request, seconds, sweep_orphans};
use crate::signals::{INTERVAL, interruptibly, lock};
use crate::window::Window;

/// More than the one orphan that a call can add.
const ORPHANS_SWEPT_BY_A_CALL: usize = 2;

type Object<'a, 'py> = Option<&'a Bound<'py, PyAny>>;

/// Empty once it is closed.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Rank(Mutex<Option<Communicator>>);

impl Rank {
    pub fn new(comm: Communicator) -> Self {
        Self(Mutex::new(Some(comm)))
    }

    fn comm(&self) -> PyResult<Communicator> {
        let comm = lock(&self.0).clone();
        comm.ok_or_else(|| raise(Error::new(ErrorKind::InvalidUsage, "the communicator is closed")))
    }

    /// Does a collective that is not a single call. Ctrl-C aborts the communicator.
    fn together<T: Send + 'static>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&Communicator) -> oxccl::Result<T> + Send + 'static,
    ) -> PyResult<T> {
        let (ours, theirs) = (self.comm()?, self.comm()?);
        interruptibly(py, move || work(&theirs), || ours.abort())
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

    #[pyo3(signature = (name, array, out = None, op = None, peer = None, counts = None, recv_counts = None, /))]
    #[allow(clippy::too_many_arguments, reason = "Python passes positions fastest")]
    fn run<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        array: Object<'_, 'py>,
        out: Object<'_, 'py>,
        op: Object<'_, 'py>,
        peer: Object<'_, 'py>,
        counts: Object<'_, 'py>,
        recv_counts: Object<'_, 'py>,
    ) -> PyResult<()> {
        sweep_orphans(py, ORPHANS_SWEPT_BY_A_CALL);
        let comm = self.comm()?;
        let pending = Arguments { order: Order::Host, name, array, out, op, peer, counts, recv_counts }
            .launch(py, &comm, INTERVAL)?;
        // The caller gets its arrays back with the exception, so the call must end first.
        let outcome = pending.wait(py, Duration::MAX).inspect_err(|_| comm.abort())?;
        outcome.expect("the wait has no timeout").map_err(raise)
    }

    /// A call may take an [`Order`] in a CUDA stream.
    #[pyo3(signature = (
        name, array, out = None, op = None, peer = None, counts = None, recv_counts = None, /,
        *, in_stream = None, after_stream = None
    ))]
    #[allow(clippy::too_many_arguments, reason = "as for `run`")]
    fn start<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        array: Object<'_, 'py>,
        out: Object<'_, 'py>,
        op: Object<'_, 'py>,
        peer: Object<'_, 'py>,
        counts: Object<'_, 'py>,
        recv_counts: Object<'_, 'py>,
        in_stream: Option<usize>,
        after_stream: Option<usize>,
    ) -> PyResult<Request> {
        sweep_orphans(py, ORPHANS_SWEPT_BY_A_CALL);
        let order = match (in_stream, after_stream) {
            (Some(stream), _) => Order::In(Stream(stream)),
            (None, Some(stream)) => Order::After(Stream(stream)),
            (None, None) => Order::Host,
        };
        let arguments = Arguments { order, name, array, out, op, peer, counts, recv_counts };
        let pending = arguments.launch(py, &self.comm()?, Duration::ZERO)?;
        match pending.outcome() {
            Some(Err(error)) if error.kind() == ErrorKind::InvalidArgument => Err(raise(error)),
            _ => Ok(Request::new(pending)),
        }
    }

    /// Keeps the place of a collective that Python code has refused.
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
        let shrunk = self.together(py, move |comm| comm.shrink(patience))?;
        Ok((Self::new(shrunk.comm), shrunk.former_ranks))
    }

    fn window(&self, py: Python<'_>, bytes: usize) -> PyResult<Window> {
        self.together(py, move |comm| Window::open(comm, bytes))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        self.together(py, Communicator::flush)
    }

    fn timeout(&self) -> PyResult<Option<f64>> {
        let timeout = self.comm()?.timeout().map_err(raise)?;
        Ok((timeout != Duration::MAX).then_some(timeout.as_secs_f64()))
    }

    fn set_timeout(&self, timeout: Option<f64>) -> PyResult<()> {
        // As in the settings, zero is off.
        self.comm()?.set_timeout(seconds(timeout.filter(|&timeout| timeout != 0.0))?).map_err(raise)
    }

    fn check(&self) -> PyResult<()> {
        self.comm()?.status().map_err(raise)
    }

    fn abort(&self) {
        let comm = lock(&self.0).clone();
        comm.iter().for_each(Communicator::abort);
    }

    fn close(&self, py: Python<'_>) {
        sweep_orphans(py, usize::MAX);
        let comm = lock(&self.0).take();
        py.detach(|| drop(comm));
    }
}
