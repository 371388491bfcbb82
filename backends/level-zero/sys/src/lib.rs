//! The part of the Level Zero API that oxccl uses. Nothing is needed to build it: [`Api::load`] opens the
//! loader at run time.
//!
//! To add a function, list it in `wrapper.h`, and run `generate.sh >src/generated.rs`.

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated;

use std::ffi::{CStr, c_void};
use std::{array, mem};

pub use generated::*;

const ENTRIES: usize = size_of::<Api>() / size_of::<*mut c_void>();

impl Api {
    /// Opens `libze_loader.so.1` for good. An entry is `None` if the loader is older than it.
    ///
    /// # Errors
    /// What the dynamic linker says.
    pub fn load() -> Result<Self, String> {
        // SAFETY: each name ends in NUL, and they are in the order of the fields, which are all optional
        // function pointers. `dlerror` has a message after a failure.
        unsafe {
            let library = libc::dlopen(c"libze_loader.so.1".as_ptr(), libc::RTLD_NOW | libc::RTLD_LOCAL);
            if library.is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into());
            }
            let mut names = NAMES.as_bytes().split_inclusive(|&byte| byte == 0);
            let entries = array::from_fn(|_| {
                libc::dlsym(library, names.next().expect("a name for each field").as_ptr().cast())
            });
            Ok(mem::transmute::<[*mut c_void; ENTRIES], Self>(entries))
        }
    }
}
