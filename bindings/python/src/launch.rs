//! The three ways to make a call: with no stream, in a stream with a request, and in a stream without one.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use oxccl::{Communicator, Error, ErrorKind, RawBuffers, Turn};
use pyo3::prelude::*;

use crate::call::{Call, Kind};
use crate::cuda::{self, Stream};
use crate::error::raise;
use crate::request::{Pending, Received};
use crate::signals::{INTERVAL, interruptibly_scoped};

/// Ends the communicator after Ctrl-C. Unlike an abort, this lets no stream go on without its call's result.
pub fn interrupt(comm: &Communicator) {
    let message = format!("rank {} aborted the communicator", comm.rank());
    oxccl::internal::fail(comm, &Error::new(ErrorKind::Aborted, message));
}

/// Makes calls, without the GIL. A call that cannot be launched still takes a sequence number.
pub struct Launcher<'a, 'py> {
    pub py: Python<'py>,
    pub comm: Communicator,
    /// Whether this rank has made a collective on a GPU.
    pub has_set_up_gpu: &'a AtomicBool,
}

impl Launcher<'_, '_> {
    /// Makes a call with no stream, and waits for it.
    pub fn run(&self, call: Call) -> PyResult<Option<Received>> {
        let pending = self.start(call, INTERVAL)?;
        // The caller gets its arrays back with the exception, so the call must end first.
        let outcome = pending.wait(self.py, Duration::MAX).inspect_err(|_| {
            if !pending.cancel(self.py) {
                interrupt(&self.comm);
            }
        })?;
        outcome.expect("the wait has no timeout").map_err(raise)
    }

    /// Starts a call with no stream, and drives it until it is done or `patience` has passed.
    pub fn start(&self, call: Call, patience: Duration) -> PyResult<Pending> {
        let (comm, operation) = (&self.comm, call.kind.operation());
        let device = call.device.map(|ordinal| cuda::when_ready(self.py, ordinal, comm)).transpose();
        let device = device.inspect_err(|_| comm.refuse(operation))?;
        let may_set_up = device.is_some() && call.kind.is_collective();
        // SAFETY: `Pending` keeps the arrays until the call is done.
        let buffers = device.into_iter().fold(unsafe { call.buffers() }, RawBuffers::on);
        let request = self.detach(may_set_up, || comm.start_and_wait(operation, buffers, patience))?;
        let is_tagged_receive = matches!(call.kind, Kind::RecvTagged { .. });
        Ok(Pending { request, arrays: call.arrays, is_in_stream: false, is_tagged_receive })
    }

    /// Starts calls that run side by side in a stream.
    pub fn start_in(&self, stream: Stream, calls: Vec<Call>) -> PyResult<Vec<Pending>> {
        let comm = &self.comm;
        let take_turn = || {
            let queue = stream.on(calls.iter().find_map(|call| call.device))?;
            let turn = self.py.detach(|| Turn::take(&queue, &[comm])).map_err(raise)?;
            Ok((queue, turn))
        };
        // The library cannot tell whether the program has seen an error: a dropped request asks for it too.
        oxccl::internal::require_abort(comm);
        let refuse = |_: &PyErr| calls.iter().for_each(|call| comm.refuse(call.kind.operation()));
        let (_queue, turn) = take_turn().inspect_err(refuse)?;
        // SAFETY: each `Pending` keeps its arrays until its call is done. Those of a graph are the caller's to keep.
        let parts: Vec<_> =
            calls.iter().map(|call| (call.kind.operation(), unsafe { call.buffers() })).collect();
        let may_set_up = calls.iter().any(|call| call.kind.is_collective()) && !stream.is_per_thread();
        let requests: Vec<_> = self.detach(may_set_up, move || {
            let start = |(operation, buffers)| comm.start_in(&turn, operation, buffers);
            let requests = parts.into_iter().map(start).collect();
            // This launches the calls. An error is the communicator's, and so the requests'.
            drop(turn);
            requests
        })?;
        let pending = |(request, Call { arrays, .. })| Pending {
            request,
            arrays,
            is_in_stream: true,
            is_tagged_receive: false,
        };
        Ok(requests.into_iter().zip(calls).map(pending).collect())
    }

    /// Puts a call in a stream, and keeps nothing of it.
    pub fn enqueue(&self, stream: Stream, call: &Call) -> PyResult<()> {
        let (comm, operation) = (&self.comm, call.kind.operation());
        let queue = stream.on(call.device).inspect_err(|_| comm.refuse(operation))?;
        // SAFETY: as for any kernel, the caller keeps the memory until the stream has run the call.
        let buffers = unsafe { call.buffers() };
        let may_set_up = call.kind.is_collective() && !stream.is_per_thread();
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
