//! The stand-in for libfabric, `backends/ofi/tests/strict.c`.

use std::ffi::CStr;
use std::sync::atomic::{AtomicUsize, Ordering};

/// One of its counters. It fails unless this process has loaded the stand-in.
pub fn counter(name: &CStr) -> usize {
    // SAFETY: nothing new is loaded, and the symbol is an atomic of that size.
    unsafe {
        let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let counter = libc::dlsym(library, name.as_ptr()).cast::<AtomicUsize>();
        counter.as_ref().expect("the strict stand-in").load(Ordering::Relaxed)
    }
}
