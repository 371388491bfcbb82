//! NCCL's result codes, the last error, and the version.

use std::ffi::{c_char, c_int};

use oxccl::{ErrorKind, Result};
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::{Code, boundary, last_error_of};
use oxccl_c_shared::table::Handle;

use crate::environment;
use crate::rank::RANKS;

/// The release of NCCL whose API this is.
pub const NCCL_VERSION: [c_int; 3] = [2, 28, 9];

/// `ncclResult_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Status {
    Success,
    UnhandledCudaError,
    SystemError,
    InternalError,
    InvalidArgument,
    InvalidUsage,
    RemoteError,
    InProgress,
}

impl Code for Status {
    const SUCCESS: Self = Self::Success;

    fn of(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::Device => Self::UnhandledCudaError,
            ErrorKind::System | ErrorKind::OutOfMemory => Self::SystemError,
            ErrorKind::Internal => Self::InternalError,
            ErrorKind::InvalidArgument => Self::InvalidArgument,
            ErrorKind::InvalidUsage | ErrorKind::Mismatch => Self::InvalidUsage,
            _ => Self::RemoteError,
        }
    }
}

impl From<()> for Status {
    fn from((): ()) -> Self {
        Self::Success
    }
}

/// Runs the body of the exported `function`, which succeeds with nothing or with a status of its own.
#[inline(always)]
pub fn enter<T: Into<Status>>(function: &str, body: impl FnOnce() -> Result<T>) -> Status {
    let mut body = Some(body);
    guard(function, &mut || body.take().expect("it is called once")().map(T::into))
}

/// The part that is not generic.
#[inline(never)]
fn guard(function: &str, body: &mut dyn FnMut() -> Result<Status>) -> Status {
    let mut own = None;
    let code = boundary(function, || {
        environment::start_log();
        body().map(|status| own = Some(status)).map_err(environment::with_nccl_names)
    });
    own.unwrap_or(code)
}

export! {
    fn ncclGetVersion(version: Out<c_int>) {
        let [major, minor, patch] = NCCL_VERSION;
        version.named("version").map(|out| out.set(major * 10_000 + minor * 100 + patch))
    }
}

export_as_is! {
    fn ncclGetLastError(comm: Handle) -> *const c_char {
        let comm = RANKS.try_get(comm).and_then(|rank| rank.comm_if_joined());
        last_error_of("ncclGetLastError", comm.unwrap_or(Handle::NULL))
    }

    fn ncclGetErrorString(result: c_int) -> *const c_char {
        // Some callers show only this, so it says where the cause is.
        let text = match result {
            0 => c"no error",
            1 => c"CUDA failed (oxccl has logged the cause)",
            2 => c"the operating system refused a request (oxccl has logged the cause)",
            3 => c"internal error (oxccl has logged the cause)",
            4 => c"invalid argument (oxccl has logged the cause)",
            5 => c"invalid or unsupported usage (oxccl has logged the cause)",
            6 => c"another rank has failed, left or kept this one waiting (oxccl has logged the cause)",
            7 => c"in progress",
            _ => c"unknown result code",
        };
        text.as_ptr()
    }
}
