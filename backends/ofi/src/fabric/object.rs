//! Ownership of libfabric's objects.

use std::ffi::{c_int, c_void};
use std::ptr;

use oxccl_backend::Result;

use super::library::{check, failure};
use super::sys::{self, fid};

/// An object that is closed when dropped. `T` starts with a [`fid`].
pub struct Object<T>(*mut T);

// SAFETY: `FI_THREAD_DOMAIN` lets any thread use a domain's objects, one thread at a time, and all the objects
// of a domain have one owner.
unsafe impl<T> Send for Object<T> {}

impl<T> Object<T> {
    /// # Safety
    /// If `open` succeeds, it has stored a new object, which is dropped before those that it depends on.
    pub unsafe fn open(action: &str, open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        unsafe { Self::try_open(open) }.map_err(|code| failure(action, code))
    }

    /// Like [`open`](Self::open), but an error is libfabric's code.
    ///
    /// # Safety
    /// As for [`open`](Self::open).
    pub unsafe fn try_open(open: impl FnOnce(*mut *mut T) -> c_int) -> Result<Self, c_int> {
        let mut object = ptr::null_mut();
        match open(&mut object) {
            0 => Ok(Self(object)),
            status => Err(status.abs()),
        }
    }

    pub fn get(&self) -> *mut T {
        self.0
    }

    pub fn fid(&self) -> *mut fid {
        self.0.cast()
    }

    pub fn bind<U>(&self, action: &str, other: &Object<U>, flags: u64) -> Result<()> {
        // SAFETY: both are open.
        check(action, unsafe { ((*(*self.fid()).ops).bind)(self.fid(), other.fid(), flags) })
    }

    pub fn enable(&self, action: &str) -> Result<()> {
        // SAFETY: the command takes no argument.
        check(action, unsafe { self.control(sys::FI_ENABLE, ptr::null_mut()) })
    }

    /// # Safety
    /// `argument` is what `command` expects.
    pub unsafe fn control(&self, command: c_int, argument: *mut c_void) -> c_int {
        // SAFETY: the object is open, and the caller vouches for the rest.
        unsafe { ((*(*self.fid()).ops).control)(self.fid(), command, argument) }
    }

    /// Closes the object, or returns it if others still depend on it.
    pub fn close(self) -> Result<(), Self> {
        if self.close_raw() == -libc::EBUSY {
            return Err(self);
        }
        std::mem::forget(self);
        Ok(())
    }

    fn close_raw(&self) -> c_int {
        // SAFETY: the object is open, and both callers give it up unless it stays so.
        unsafe { ((*(*self.fid()).ops).close)(self.fid()) }
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        self.close_raw();
    }
}
