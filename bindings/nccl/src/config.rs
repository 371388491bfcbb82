//! NCCL's configs. Each release has added fields at their ends, nearly all to tune its own kernels.

use std::ffi::{c_int, c_uint, c_void};
use std::mem::offset_of;

use oxccl::Result;
use oxccl::backend::error;

use crate::environment::variable;

const MAGIC: c_uint = 0xcafe_beef;
const UNDEFINED: c_int = c_int::MIN;

/// The fields with which every config starts.
#[repr(C)]
struct Header {
    bytes: usize,
    magic: c_uint,
    version: c_uint,
}

/// Null, or a config of any release. Only C callers create these.
#[repr(transparent)]
pub struct Config(*const Header);

/// The start of `ncclConfig_t`.
#[repr(C)]
struct ForComm {
    header: Header,
    blocking: c_int,
}

/// The start of `ncclCollConfig_t`.
#[repr(C)]
struct ForCall {
    header: Header,
    hints: [u64; 6],
    launch_event: *mut c_void,
}

impl Config {
    pub const NONE: Self = Self(std::ptr::null());

    /// Whether a communicator's calls wait for other ranks, if the config or the environment says.
    pub fn is_blocking(&self) -> Result<Option<bool>> {
        let asked = match self.field::<c_int>(offset_of!(ForComm, blocking))? {
            None | Some(UNDEFINED) => None,
            Some(value @ (0 | 1)) => Some(value == 1),
            Some(value) => {
                return Err(error!(InvalidArgument, "config.blocking is {value}, but must be 0 or 1"));
            }
        };
        match variable("NCCL_COMM_BLOCKING").as_deref() {
            None => Ok(asked),
            Some(value @ ("0" | "1")) => Ok(Some(value == "1")),
            Some(_) => Err(error!(InvalidArgument, "NCCL_COMM_BLOCKING must be 0 or 1")),
        }
    }

    /// Refuses the one field of a call's config that is more than a hint.
    #[inline]
    pub fn check_for_call(&self) -> Result<()> {
        match self.field::<usize>(offset_of!(ForCall, launch_event))? {
            None | Some(0) => Ok(()),
            Some(_) => Err(error!(InvalidUsage, "oxccl does not support launchCompletionEvent")),
        }
    }

    /// The integer at `offset`, unless the config is null or too old to have it.
    #[inline]
    fn field<T: Copy>(&self, offset: usize) -> Result<Option<T>> {
        // SAFETY: the C caller guarantees that it is null or valid.
        let Some(header) = (unsafe { self.0.as_ref() }) else { return Ok(None) };
        if header.magic != MAGIC {
            return Err(error!(InvalidArgument, "the config was not set up with its NCCL_ initialiser"));
        }
        // SAFETY: the config has as many bytes as it says.
        Ok((offset + size_of::<T>() <= header.bytes)
            .then(|| unsafe { self.0.byte_add(offset).cast::<T>().read() }))
    }
}
