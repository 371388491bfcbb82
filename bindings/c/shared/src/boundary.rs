//! The FFI boundary: an error or a panic becomes a result code, a line in the log, and the thread's last
//! error.

use std::any::Any;
use std::cell::Cell;
use std::ffi::c_char;
use std::panic::{self, AssertUnwindSafe};

use oxccl::internal::log::{self, Level};
use oxccl::{Error, ErrorKind, Result};

use crate::comm::COMMS;
use crate::table::Handle;

/// What an API's functions return.
pub trait Code {
    const SUCCESS: Self;

    fn of(kind: ErrorKind) -> Self;
}

/// For a function that has no way to fail.
impl Code for () {
    const SUCCESS: Self = ();

    fn of(_: ErrorKind) {}
}

const MESSAGE_BYTES: usize = 1024;

thread_local! {
    /// It has no destructor, so calls from `atexit` handlers can still use it.
    static LAST_ERROR: Cell<[u8; MESSAGE_BYTES]> = const { Cell::new([0; MESSAGE_BYTES]) };
}

/// Runs the body of the exported `function`.
#[inline(always)]
pub fn boundary<C: Code>(function: &str, body: impl FnOnce() -> Result<()>) -> C {
    match panic::catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(())) => C::SUCCESS,
        Ok(Err(error)) => fail(function, error),
        Err(payload) => fail(function, panicked(payload)),
    }
}

#[cold]
fn panicked(payload: Box<dyn Any + Send>) -> Error {
    let text = payload.downcast_ref::<String>().map(String::as_str).or(payload.downcast_ref().copied());
    Error::new(ErrorKind::Internal, format!("a bug in oxccl: {}", text.unwrap_or("a panic")))
}

#[cold]
#[inline(never)]
fn fail<C: Code>(function: &str, error: Error) -> C {
    report(function, error.message());
    C::of(error.kind())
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

/// This thread's last error. The pointer is valid as long as the thread lives.
pub fn last_error() -> *const c_char {
    LAST_ERROR.with(Cell::as_ptr).cast()
}

/// What has ended `comm`, if anything has, and else the [`last_error`].
pub fn last_error_of(function: &str, comm: Handle) -> *const c_char {
    boundary::<()>(function, || {
        if let Some(Err(error)) = COMMS.try_get(comm).map(|comm| comm.core.status()) {
            remember(error.message());
        }
        Ok(())
    });
    last_error()
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    impl Code for Option<ErrorKind> {
        const SUCCESS: Self = None;

        fn of(kind: ErrorKind) -> Self {
            Some(kind)
        }
    }

    fn last_text() -> String {
        // SAFETY: it is this thread's own string.
        unsafe { CStr::from_ptr(last_error()) }.to_str().unwrap().into()
    }

    #[test]
    fn a_panic_becomes_an_internal_error() {
        assert_eq!(boundary::<Option<ErrorKind>>("f", || panic!("oops")), Some(ErrorKind::Internal));
        assert_eq!(last_text(), "f: a bug in oxccl: oops");
    }

    #[test]
    fn a_long_message_is_cut_between_characters() {
        remember(&"é".repeat(MESSAGE_BYTES));
        assert_eq!(last_text(), "é".repeat(MESSAGE_BYTES / 2 - 1));
    }
}
