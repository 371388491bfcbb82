//! The three ways to make a call: with no stream, in a stream with a request, and in a stream without one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxccl::{Communicator, Error, ErrorKind, Operation, RawBuffers, Turn};
use pyo3::prelude::*;

use crate::call::{Arguments, Call};
use crate::cuda::{self, Stream};
use crate::error::{invalid, raise};
use crate::request::Pending;
use crate::signals::interruptibly_scoped;

/// Ends the communicator after Ctrl-C. Unlike an abort, this lets no stream go on without its call's result.
pub fn interrupt(comm: &Communicator) {
    let message = format!("rank {} aborted the communicator", comm.rank());
    oxccl::internal::fail(comm, &Error::new(ErrorKind::Aborted, message));
}

/// Makes calls, without the GIL.
pub struct Launcher<'a, 'py> {
    pub py: Python<'py>,
    pub comm: Communicator,
    /// Whether this rank has made a collective on a GPU.
    pub has_set_up_gpu: &'a AtomicBool,
}

impl Launcher<'_, '_> {
    /// Starts a call with no stream, and drives it until it is done or `patience` has passed.
    pub fn start(&self, arguments: &Arguments<'_, '_>, patience: Duration) -> PyResult<Pending> {
        let comm = &self.comm;
        let read = || {
            let call = arguments.read(comm.rank(), Stream::DEFAULT)?;
            let device = call.device.map(|ordinal| cuda::when_ready(self.py, ordinal, comm)).transpose()?;
            Ok((call, device))
        };
        let (call, device) = read().inspect_err(|_: &PyErr| arguments.refuse(comm))?;
        let (operation, may_set_up) = (call.operation(), device.is_some() && is_collective(&call));
        // SAFETY: `Pending` keeps the arrays until the call is done.
        let buffers = device.into_iter().fold(unsafe { call.buffers() }, RawBuffers::on);
        let request = self.detach(may_set_up, || comm.start_and_wait(operation, buffers, patience))?;
        Ok(Pending::new(request, call.arrays, false))
    }

    /// Starts a receive into host memory, for a message that may never be sent.
    pub fn listen(&self, arguments: &Arguments<'_, '_>, peer: usize) -> PyResult<Pending> {
        let call = arguments.read(self.comm.rank(), Stream::DEFAULT)?;
        if call.device.is_some() {
            return Err(invalid("a listener's array must be in host memory"));
        }
        // SAFETY: `Pending` keeps the arrays until the call is done.
        let (comm, buffers) = (&self.comm, unsafe { call.buffers() });
        Ok(Pending::new(self.py.detach(|| comm.listen(peer, buffers)), call.arrays, false))
    }

    /// Starts calls that run side by side in a stream.
    pub fn start_in(&self, stream: Stream, arguments: &[Arguments<'_, '_>]) -> PyResult<Vec<Pending>> {
        let comm = &self.comm;
        let read = || {
            let calls = arguments.iter().map(|arguments| arguments.read(comm.rank(), stream));
            let calls = calls.collect::<PyResult<Vec<_>>>()?;
            let queue = stream.on(calls.iter().find_map(|call| call.device))?;
            let turn = self.py.detach(|| Turn::take(&queue, &[comm])).map_err(raise)?;
            Ok((calls, queue, turn))
        };
        let refuse = |_: &PyErr| arguments.iter().for_each(|arguments| arguments.refuse(comm));
        // The library cannot tell whether the program has seen an error: a dropped request asks for it too.
        oxccl::internal::require_abort(comm);
        let (calls, _queue, turn) = read().inspect_err(refuse)?;
        // SAFETY: each `Pending` keeps its arrays until its call is done. Those of a graph are the caller's to keep.
        let parts: Vec<_> = calls.iter().map(|call| (call.operation(), unsafe { call.buffers() })).collect();
        let may_set_up = calls.iter().any(is_collective) && !stream.is_per_thread();
        let requests: Vec<_> = self.detach(may_set_up, move || {
            let start = |(operation, buffers)| comm.start_in(&turn, operation, buffers);
            let requests = parts.into_iter().map(start).collect();
            // This launches the calls. An error is the communicator's, and so the requests'.
            drop(turn);
            requests
        })?;
        Ok(requests
            .into_iter()
            .zip(calls)
            .map(|(request, call)| Pending::new(request, call.arrays, true))
            .collect())
    }

    /// Puts a call in a stream, and keeps nothing of it.
    pub fn enqueue(&self, stream: Stream, arguments: &Arguments<'_, '_>) -> PyResult<()> {
        let comm = &self.comm;
        let read = || {
            let call = arguments.read(comm.rank(), stream)?;
            Ok((stream.on(call.device)?, call))
        };
        let (queue, call) = read().inspect_err(|_: &PyErr| arguments.refuse(comm))?;
        // SAFETY: as for any kernel, the caller keeps the memory until the stream has run the call.
        let (operation, buffers) = (call.operation(), unsafe { call.buffers() });
        let may_set_up = is_collective(&call) && !stream.is_per_thread();
        self.detach(may_set_up, || comm.enqueue_in(&queue, operation, buffers))?.map_err(raise)
    }

    /// Does `work` without the GIL. The first collective on a GPU waits for the other ranks and cannot be polled,
    /// so it gets another thread, and this one looks for Ctrl-C.
    fn detach<T: Send>(&self, may_set_up: bool, work: impl FnOnce() -> T + Send) -> PyResult<T> {
        if !may_set_up || self.has_set_up_gpu.load(Ordering::Relaxed) {
            return Ok(self.py.detach(work));
        }
        let (mut work, mut outcome) = (Some(work), None);
        let mut once = || outcome = work.take().map(|work| work());
        interruptibly_scoped(self.py, &mut once, || interrupt(&self.comm))?;
        self.has_set_up_gpu.store(true, Ordering::Relaxed);
        Ok(outcome.expect("the thread has run"))
    }
}

fn is_collective(call: &Call<'_>) -> bool {
    !matches!(call.operation(), Operation::Send { .. } | Operation::Recv { .. })
}
