//! The MPI library of this process: whether it may be called, and what its codes mean.

use std::ffi::{c_int, c_void};
use std::ptr;
use std::sync::{OnceLock, PoisonError, RwLock};

use mpi::{Threading, environment, ffi};
use oxccl_backend::{Error, Result, error};

const SUCCESS: c_int = ffi::MPI_SUCCESS as c_int;

/// Read-locked during every call, so that `MPI_Finalize` waits for a call on the progress thread. MPICH has
/// turned its own locks off by then, so there this protects only later calls.
static FINALIZED: RwLock<bool> = RwLock::new(false);

/// Proof that MPI has been initialised for calls from any thread.
#[derive(Clone, Copy)]
pub(crate) struct Library(());

impl Library {
    pub fn get() -> Result<Self> {
        static WATCHING: OnceLock<Result<()>> = OnceLock::new();

        check_running()?;
        // At a lower level no lock of ours would do: the application's own calls do not take it.
        let level = match environment::threading_support() {
            Threading::Single => "SINGLE",
            Threading::Funneled => "FUNNELED",
            Threading::Serialized => "SERIALIZED",
            Threading::Multiple => {
                return WATCHING.get_or_init(|| Self(()).watch_for_finalize()).clone().map(Self);
            }
        };
        Err(error!(
            InvalidUsage,
            "MPI runs at MPI_THREAD_{level}: ask MPI_Init_thread for MPI_THREAD_MULTIPLE, or use another transport"
        ))
    }

    /// Makes one call to MPI, in an attempt to `action`, unless MPI has been finalised.
    pub fn call(self, action: &str, function: impl FnOnce() -> c_int) -> Result<()> {
        match *FINALIZED.read().unwrap_or_else(PoisonError::into_inner) {
            true => Err(finalized()),
            false => check(action, function()),
        }
    }

    /// The highest tag.
    pub fn tag_bound(self) -> Result<c_int> {
        let (mut bound, mut found) = (ptr::null::<c_int>(), 0);
        // SAFETY: the value of this attribute is a pointer to an int.
        self.call("read MPI_TAG_UB", || unsafe {
            let key = ffi::MPI_TAG_UB as c_int;
            ffi::MPI_Comm_get_attr(ffi::RSMPI_COMM_WORLD, key, (&raw mut bound).cast(), &mut found)
        })?;
        // SAFETY: MPI has set the pointer, or left it null. The default is the least that MPI allows.
        Ok(unsafe { bound.as_ref() }.map_or(32_767, |&bound| bound))
    }

    /// `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`.
    fn watch_for_finalize(self) -> Result<()> {
        type Any = *mut c_void;
        unsafe extern "C" fn on_dup(
            _: ffi::MPI_Comm,
            _: c_int,
            _: Any,
            _: Any,
            _: Any,
            copy: *mut c_int,
        ) -> c_int {
            // SAFETY: MPI passes a flag to set.
            unsafe { copy.write(0) };
            SUCCESS
        }
        extern "C" fn on_delete(_: ffi::MPI_Comm, _: c_int, _: Any, _: Any) -> c_int {
            *FINALIZED.write().unwrap_or_else(PoisonError::into_inner) = true;
            SUCCESS
        }

        let (action, mut key, nothing) = ("watch for MPI_Finalize", 0, ptr::null_mut());
        // SAFETY: the callbacks use neither the state nor the value.
        unsafe {
            self.call(action, || {
                ffi::MPI_Comm_create_keyval(Some(on_dup), Some(on_delete), &mut key, nothing)
            })?;
            self.call(action, || ffi::MPI_Comm_set_attr(ffi::RSMPI_COMM_SELF, key, nothing))
        }
    }
}

/// MPI ends the process at almost any call that comes too early or too late.
pub(crate) fn check_running() -> Result<()> {
    if environment::is_finalized() {
        Err(finalized())
    } else if environment::is_initialized() {
        Ok(())
    } else {
        Err(error!(InvalidUsage, "MPI has not been initialised: call MPI_Init_thread first"))
    }
}

fn finalized() -> Error {
    error!(InvalidUsage, "MPI has been finalised: finish with oxccl before MPI_Finalize")
}

/// Turns MPI's return code into an error that names `action`.
pub(crate) fn check(action: &str, code: c_int) -> Result<()> {
    if code == SUCCESS {
        return Ok(());
    }
    let (mut text, mut length) = ([0u8; ffi::MPI_MAX_ERROR_STRING as usize], 0);
    // SAFETY: there is room for the longest text.
    unsafe { ffi::MPI_Error_string(code, text.as_mut_ptr().cast(), &mut length) };
    Err(error!(System, "MPI cannot {action}: {}", String::from_utf8_lossy(&text[..length as usize])))
}
