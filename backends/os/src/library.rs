//! Shared libraries that are opened at run time.

use std::ffi::{CStr, c_int, c_void};
use std::mem;

/// An open library. It stays loaded unless it is [closed](Self::close). Errors are what the dynamic linker says.
#[derive(Clone, Copy)]
pub struct Library(*mut c_void);

impl Library {
    /// All that the process has made global.
    pub const GLOBAL: Self = Self(libc::RTLD_DEFAULT);

    /// Loads a library with the `flags` of `dlopen`.
    ///
    /// # Safety
    /// Its initialisers are sound to run.
    pub unsafe fn open(name: &CStr, flags: c_int) -> Result<Self, String> {
        // SAFETY: the caller guarantees it.
        found(unsafe { libc::dlopen(name.as_ptr(), flags) }).map(Self)
    }

    /// The library, if the process has already loaded it.
    pub fn loaded(name: &CStr) -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD`, no code is loaded or run.
        unsafe { Self::open(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD) }.ok()
    }

    /// The address of a symbol, as a `T`.
    ///
    /// # Safety
    /// `T` is a pointer to what the symbol names.
    pub unsafe fn symbol<T>(self, name: &CStr) -> Result<T, String> {
        // SAFETY: the handle is open, and the caller vouches for the type.
        unsafe { cast(libc::dlsym(self.0, name.as_ptr())) }
    }

    /// Like [`symbol`](Self::symbol), for one version of it.
    ///
    /// # Safety
    /// As for `symbol`.
    pub unsafe fn versioned_symbol<T>(self, name: &CStr, version: &CStr) -> Result<T, String> {
        // SAFETY: as above.
        unsafe { cast(libc::dlvsym(self.0, name.as_ptr(), version.as_ptr())) }
    }

    /// Undoes one [`open`](Self::open) or [`loaded`](Self::loaded).
    ///
    /// # Safety
    /// No copy of `self`, and none of its symbols, is used again.
    pub unsafe fn close(self) {
        // SAFETY: the caller guarantees it.
        unsafe { libc::dlclose(self.0) };
    }
}

/// # Safety
/// `T` is a pointer to what lies at `address`, if that is not null.
unsafe fn cast<T>(address: *mut c_void) -> Result<T, String> {
    const { assert!(size_of::<T>() == size_of::<*mut c_void>()) };
    // SAFETY: the caller guarantees it.
    found(address).map(|address| unsafe { mem::transmute_copy(&address) })
}

#[inline(never)]
fn found(address: *mut c_void) -> Result<*mut c_void, String> {
    if !address.is_null() {
        return Ok(address);
    }
    // SAFETY: the message is null, or a C string that lasts until this thread's next call to the dynamic linker.
    let message = unsafe { libc::dlerror().as_ref().map(|message| CStr::from_ptr(message)) };
    Err(message.unwrap_or(c"not found").to_string_lossy().into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_function_is_found_and_what_is_missing_is_named() {
        let libc = Library::loaded(c"libc.so.6").unwrap();
        // SAFETY: that is the type of `abs`, and nothing else is found.
        unsafe {
            assert_eq!(libc.symbol::<extern "C" fn(c_int) -> c_int>(c"abs").unwrap()(-3), 3);
            assert!(libc.symbol::<*mut c_void>(c"oxccl_absent").unwrap_err().contains("oxccl_absent"));
            assert!(libc.versioned_symbol::<*mut c_void>(c"abs", c"ABSENT_1").is_err());
            let absent = Library::open(c"liboxccl-absent.so", libc::RTLD_NOW);
            assert!(absent.is_err_and(|cause| cause.contains("liboxccl-absent.so")));
        }
        assert!(Library::loaded(c"liboxccl-absent.so").is_none());
    }
}
