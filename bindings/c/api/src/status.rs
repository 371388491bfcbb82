//! The boundary: errors and panics become result codes, a line in the log and the last error.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::panic::{self, AssertUnwindSafe};

use oxccl::log::{self, Level};
use oxccl::{Error, ErrorKind, Result};

use crate::comm::COMMS;
use crate::table::Handle;

/// The values of `onecclResult_t` that are ever returned.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Status {
    Success = 0,
    Error = 1,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    FailureGpu = 7,
    AllocFailureCpu = 9,
    NotImplemented = 12,
}

const MESSAGE_BYTES: usize = 1024;

thread_local! {
    /// It has no destructor, so calls from `atexit` handlers can still use it.
    static LAST_ERROR: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
}

/// Runs the body of the exported `function`.
#[inline(always)]
pub fn boundary(function: &str, body: impl FnOnce() -> Result<()>) -> Status {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => Status::Success,
        Ok(Err(error)) => fail(function, &error),
        Err(payload) => fail(function, &panicked(payload)),
    }
}

#[cold]
fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    Error::new(ErrorKind::Internal, format!("a bug in oxccl: {}", text.unwrap_or("a panic")))
}

#[cold]
fn fail(function: &str, error: &Error) -> Status {
    report(function, error.message());
    match error.kind() {
        ErrorKind::InvalidArgument => Status::InvalidArgument,
        ErrorKind::InvalidUsage | ErrorKind::Mismatch => Status::InvalidUsage,
        ErrorKind::OutOfMemory => Status::AllocFailureCpu,
        ErrorKind::System => Status::SystemError,
        ErrorKind::Device => Status::FailureGpu,
        ErrorKind::Internal => Status::InternalError,
        _ => Status::Error,
    }
}

/// Some callers ignore result codes, so every failure is logged.
pub fn report(function: &str, cause: &str) {
    let message = format!("{function}: {cause}");
    log::emit(Level::Error, format_args!("{message}"));
    remember(&message);
}

pub fn remember(message: &str) {
    let (mut bytes, length) = ([0; MESSAGE_BYTES], message.floor_char_boundary(MESSAGE_BYTES - 1));
    bytes[..length].copy_from_slice(&message.as_bytes()[..length]);
    LAST_ERROR.set(bytes);
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLastErrorString() -> *const c_char {
    LAST_ERROR.with(Cell::as_ptr).cast()
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLastError(comm: Handle) -> *const c_char {
    boundary("onecclGetLastError", || {
        if let Some(Err(error)) = COMMS.try_get(comm).map(|comm| comm.core.status()) {
            remember(error.message());
        }
        Ok(())
    });
    onecclGetLastErrorString()
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetErrorString(result: c_int) -> *const c_char {
    let text = match result {
        0 => c"success",
        1 => c"communication failed",
        2 => c"the operating system refused a request",
        3 => c"internal error",
        4 => c"invalid argument",
        5 => c"invalid usage",
        6 => c"in progress",
        7 => c"GPU failure",
        8 => c"CPU failure",
        9 => c"out of host memory",
        10 => c"out of GPU memory",
        11 => c"plugin failure",
        12 => c"not implemented",
        _ => c"unknown result code",
    };
    text.as_ptr()
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        // SAFETY: it is this thread's own string.
        unsafe { CStr::from_ptr(onecclGetLastErrorString()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert!(matches!(boundary("f", || panic!("oops")), Status::InternalError));
        assert_eq!(last_error(), "f: a bug in oxccl: oops");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        remember(&"é".repeat(MESSAGE_BYTES));
        assert_eq!(last_error(), "é".repeat(MESSAGE_BYTES / 2 - 1));
    }
}
