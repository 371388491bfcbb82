//! Panics in the application's code: a `tracing` subscriber, a device, a stream, or a destructor of theirs.
//!
//! None may unwind through the engine, whose jobs point into buffers that their callers would then free.

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::{mem, process};

use oxccl_backend::{Result, error};

/// The result of `work`, or `None` if it panicked. The panic hook has reported that.
#[inline(always)]
pub(crate) fn catch<T>(work: impl FnOnce() -> T) -> Option<T> {
    panic::catch_unwind(AssertUnwindSafe(work)).map_err(discard).ok()
}

/// The outcome of `work`, where a panic is an error of `rank`.
pub(crate) fn as_error<T>(rank: usize, work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch(work).unwrap_or_else(|| Err(error!(Internal, "rank {rank} panicked")))
}

/// Drops a panic's payload, whose destructor is the application's code too, and may panic.
#[cold]
fn discard(payload: Box<dyn Any + Send>) {
    mem::forget(panic::catch_unwind(AssertUnwindSafe(|| drop(payload))));
}

/// Aborts the process if `work` panics. It guards our own code where unwinding would free buffers that are in
/// use.
#[inline(always)]
pub(crate) fn forbid<T>(work: impl FnOnce() -> T) -> T {
    struct Abort;
    impl Drop for Abort {
        fn drop(&mut self) {
            process::abort();
        }
    }
    let abort = Abort;
    let result = work();
    mem::forget(abort);
    result
}
