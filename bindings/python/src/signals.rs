//! Waits that Ctrl-C can end.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{panic, thread};

use pyo3::prelude::*;

use crate::error::raise;

/// How often a wait takes the GIL to run signal handlers.
pub const INTERVAL: Duration = Duration::from_millis(50);

/// Does `work`, which cannot be polled, on another thread. If a handler raises, `abort` ends it.
pub fn interruptibly<T: Send + 'static>(
    py: Python<'_>,
    work: impl FnOnce() -> oxccl::Result<T> + Send + 'static,
    abort: impl Fn(),
) -> PyResult<T> {
    let (finishing, mut finished) = mpsc::channel();
    let worker =
        oxccl::internal::spawn("oxccl-wait", Box::new(move || _ = finishing.send(work()))).map_err(raise)?;
    loop {
        let finished = &mut finished;
        match py.detach(move || finished.recv_timeout(INTERVAL)) {
            Err(RecvTimeoutError::Timeout) => py.check_signals().inspect_err(|_| abort())?,
            outcome => {
                worker.join().unwrap_or_else(|panic| panic::resume_unwind(panic));
                return outcome.expect("a worker that did not panic has sent it").map_err(raise);
            }
        }
    }
}

/// Like [`interruptibly`], for `work` that borrows. So it also waits for that to end after `abort`.
pub fn interruptibly_scoped(
    py: Python<'_>,
    work: &mut (dyn FnMut() + Send),
    abort: impl Fn(),
) -> PyResult<()> {
    let caller = thread::current();
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let worker = thread::Builder::new().name("oxccl-wait".into()).spawn_scoped(scope, || {
            work();
            is_done.store(true, Ordering::Release);
            caller.unpark();
        })?;
        let mut outcome = Ok(());
        while !is_done.load(Ordering::Acquire) && !worker.is_finished() {
            py.detach(|| thread::park_timeout(INTERVAL));
            if outcome.is_ok() && !is_done.load(Ordering::Acquire) {
                outcome = py.check_signals().inspect_err(|_| abort());
            }
        }
        outcome
    })
}

/// Locks a mutex whose contents stay sound even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
