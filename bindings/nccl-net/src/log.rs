//! NCCL's logger and result codes.

use std::ffi::{c_char, c_int, c_ulong};
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;

use oxccl_backend::{ErrorKind, Result, error};
use oxccl_os::process::lock;

/// `ncclResult_t`.
#[derive(Clone, Copy)]
#[repr(C)]
pub enum Status {
    Success = 0,
    SystemError = 2,
    InternalError = 3,
    InvalidArgument = 4,
    InvalidUsage = 5,
    RemoteError = 6,
}

/// `ncclDebugLogger_t`: level, subsystems, file, line, and then as `printf`.
pub type Logger = Option<unsafe extern "C" fn(c_int, c_ulong, *const c_char, c_int, *const c_char, ...)>;

const WARN: c_int = 2;
const INFO: c_int = 3;
const INIT_AND_NET: c_ulong = 0x1 | 0x10;

static LOGGER: Mutex<Logger> = Mutex::new(None);

pub fn write_to(logger: Logger) {
    *lock(&LOGGER) = logger;
}

pub fn info(text: &str) {
    write(INFO, INIT_AND_NET, text);
}

/// NCCL also keeps the text for `ncclGetLastError`.
pub fn warn(text: &str) {
    write(WARN, c_ulong::MAX, text);
}

fn write(level: c_int, subsystems: c_ulong, text: &str) {
    let Some(logger) = *lock(&LOGGER) else { return };
    let (file, format) = (c"libnccl-net.so".as_ptr(), c"NET/oxccl : %.*s".as_ptr());
    // SAFETY: the arguments are those of the format.
    unsafe { logger(level, subsystems, file, 0, format, text.len() as c_int, text.as_ptr()) };
}

/// Runs the body of a call. An error or a panic becomes a warning and a code.
pub fn boundary(body: impl FnOnce() -> Result<()>) -> Status {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    let Err(cause) = outcome.unwrap_or_else(|_| Err(error!(Internal, "the plugin has panicked"))) else {
        return Status::Success;
    };
    warn(cause.message());
    match cause.kind() {
        ErrorKind::InvalidArgument => Status::InvalidArgument,
        ErrorKind::InvalidUsage | ErrorKind::Mismatch => Status::InvalidUsage,
        ErrorKind::RankLost => Status::RemoteError,
        ErrorKind::Internal => Status::InternalError,
        _ => Status::SystemError,
    }
}
