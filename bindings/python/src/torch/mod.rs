//! PyTorch's collectives and messages, for `oxccl.torch`.

mod options;
mod planner;
mod tensor;

use std::mem;
use std::sync::Mutex;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::call::{Call, Kind};
use crate::cuda::Stream;
use crate::error::{invalid, raise};
use crate::launch::Launcher;
use crate::rank::Rank;
use crate::request::Request;
use crate::signals::lock;
use options::Options;
use planner::Planner;
use tensor::{Access, Staging, borrow_plain};

/// A short call that has finished within this time needs no pending work in Python, which costs about as much.
const INLINE_PATIENCE: Duration = Duration::from_micros(20);
const INLINE_BYTES: usize = 64 << 10;

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(collective, module)?)?;
    module.add_function(wrap_pyfunction!(start_message, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::is_plain, module)?)?;
    module.add_function(wrap_pyfunction!(tensor::are_ordinary, module)?)?;
    module.add_class::<Plan>()
}

/// What is left to do of a collective: to wait for it on the CPU, or to launch it on a GPU.
#[pyclass(frozen, module = "oxccl._native")]
pub struct Plan {
    rank: Py<Rank>,
    /// Until they are launched.
    calls: Mutex<Vec<Call>>,
    #[pyo3(get)]
    requests: Py<PyList>,
    /// The tensors that will hold the results.
    #[pyo3(get)]
    results: Py<PyList>,
    /// The `Staging` that has copies to make afterwards.
    #[pyo3(get)]
    staging: Option<Py<PyAny>>,
    /// The index of the CUDA device.
    #[pyo3(get)]
    device: Option<usize>,
    #[pyo3(get)]
    is_async: bool,
    /// The call's own, in seconds.
    #[pyo3(get)]
    timeout: Option<f64>,
}

#[pymethods]
impl Plan {
    /// The tensors that the calls will use.
    fn tensors(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        let calls = lock(&self.calls);
        let arrays = calls.iter().flat_map(|call| call.arrays.iter().flatten());
        arrays.filter_map(|array| Some(array.object()?.clone_ref(py))).collect()
    }

    /// Puts the calls in a stream. They get requests only if they have a timeout of their own.
    fn launch(&self, py: Python<'_>, stream: usize) -> PyResult<Vec<Request>> {
        let (launcher, calls) = (self.rank.get().launcher(py)?, mem::take(&mut *lock(&self.calls)));
        let mut requests = Vec::new();
        for call in calls {
            if self.timeout.is_none() {
                launcher.enqueue(Stream(stream), &call)?;
            } else {
                requests.push(
                    self.rank
                        .get()
                        .request(&launcher, launcher.start_in(Stream(stream), vec![call])?.remove(0))?,
                );
            }
        }
        Ok(requests)
    }
}

/// How far a collective has got.
#[derive(IntoPyObject)]
enum Progress<'py> {
    /// It has finished, with these results.
    Finished(Bound<'py, PyList>),
    Unfinished(Plan),
}

/// Makes the collective `name` as far as it can be made without PyTorch's streams. `None` if it blocked until its end.
#[pyfunction]
#[pyo3(signature = (rank, name, options, operands, /))]
fn collective<'py>(
    rank: &Bound<'py, Rank>,
    name: &str,
    options: &Bound<'py, PyAny>,
    operands: &Bound<'py, PyTuple>,
) -> PyResult<Option<Progress<'py>>> {
    let py = rank.py();
    let launcher = rank.get().launcher(py)?;
    let plan = || {
        let mut planner = Planner::new(Options::read(options)?, &launcher.comm);
        planner.plan(name, operands).map(|()| planner)
    };
    let Planner { options, mut calls, results, staging, .. } =
        plan().inspect_err(|_: &PyErr| launcher.comm.refuse(Kind::Barrier.operation()))?;
    let (device, mut requests) = (calls.first().and_then(|call| call.device), Vec::new());
    if device.is_none() && !options.is_async {
        run(&launcher, calls, options.timeout)?;
        return staging.finish().map(|()| None);
    }
    for call in if device.is_none() { mem::take(&mut calls) } else { Vec::new() } {
        let patience = if requests.is_empty() { patience_for(&call) } else { Duration::ZERO };
        let pending = launcher.start(call, patience)?;
        if !matches!(pending.outcome(), Some(Ok(_))) {
            requests.push(rank.get().request(&launcher, pending)?);
        }
    }
    let results = PyList::new(py, results)?;
    if device.is_none() && requests.is_empty() {
        return staging.finish().map(|()| Some(Progress::Finished(results)));
    }
    Ok(Some(Progress::Unfinished(Plan {
        rank: rank.clone().unbind(),
        calls: Mutex::new(calls),
        requests: PyList::new(py, requests)?.unbind(),
        results: results.unbind(),
        staging: staging.into_object(),
        device,
        is_async: options.is_async,
        timeout: options.timeout.map(|timeout| timeout.as_secs_f64()),
    })))
}

fn run(launcher: &Launcher<'_, '_>, calls: Vec<Call>, timeout: Option<Duration>) -> PyResult<()> {
    let run_all = || calls.into_iter().try_for_each(|call| launcher.run(call).map(drop));
    let Some(timeout) = timeout else { return run_all() };
    let usual = launcher.comm.timeout().map_err(raise)?;
    launcher.comm.set_timeout(timeout).map_err(raise)?;
    let outcome = run_all();
    outcome.and(launcher.comm.set_timeout(usual).map_err(raise))
}

fn patience_for(call: &Call) -> Duration {
    if call.bytes() <= INLINE_BYTES { INLINE_PATIENCE } else { Duration::ZERO }
}

/// Starts a tagged send of a CPU tensor, or a receive into a plain one. A receive with no peer is from any rank.
#[pyfunction]
#[pyo3(signature = (rank, is_send, tensor, peer, tag, /))]
fn start_message(
    rank: &Bound<'_, Rank>,
    is_send: bool,
    tensor: &Bound<'_, PyAny>,
    peer: Option<isize>,
    tag: u64,
) -> PyResult<Request> {
    let launcher = rank.get().launcher(rank.py())?;
    let kind = match peer.map(|peer| peer as usize) {
        Some(to) if is_send => Kind::SendTagged { to, tag },
        None if is_send => return Err(invalid("send needs a rank, not None")),
        from => Kind::RecvTagged { from, tag },
    };
    let array = if is_send { Staging::default().borrow(tensor, Access::Read) } else { borrow_plain(tensor) };
    let call = Call::new(kind, [Some(array?), None], launcher.comm.rank())?;
    let patience = patience_for(&call);
    rank.get().request(&launcher, launcher.start(call, patience)?)
}
