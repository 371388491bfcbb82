//! oneCCL's result codes, and the last error.

use std::ffi::{c_char, c_int};

use oxccl::ErrorKind;
use oxccl_c_shared::boundary::{Code, last_error, last_error_of};
use oxccl_c_shared::table::Handle;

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

impl Code for Status {
    const SUCCESS: Self = Self::Success;

    fn of(kind: ErrorKind) -> Self {
        match kind {
            ErrorKind::InvalidArgument => Self::InvalidArgument,
            ErrorKind::InvalidUsage | ErrorKind::Mismatch => Self::InvalidUsage,
            ErrorKind::OutOfMemory => Self::AllocFailureCpu,
            ErrorKind::System => Self::SystemError,
            ErrorKind::Device => Self::FailureGpu,
            ErrorKind::Internal => Self::InternalError,
            _ => Self::Error,
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLastErrorString() -> *const c_char {
    last_error()
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLastError(comm: Handle) -> *const c_char {
    last_error_of("onecclGetLastError", comm)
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
