//! The part of the Level Zero API that oxccl uses. Nothing is needed to build it: [`Api::load`] opens the
//! loader at run time.
//!
//! To add a function, list it in `wrapper.h`, and run `generate.sh >src/generated.rs`.

#[allow(missing_docs, nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
mod generated;

use std::ffi::{CStr, c_void};
use std::{array, mem, ptr};

use oxccl_os::Library;

pub use generated::*;

const ENTRIES: usize = size_of::<Api>() / size_of::<*mut c_void>();

impl Api {
    /// Opens `libze_loader.so.1` for good. An entry is `None` if the loader is older than it.
    ///
    /// # Errors
    /// What the dynamic linker says.
    pub fn load() -> Result<Self, String> {
        // SAFETY: each name ends in NUL, and they are in the order of the fields, which are all optional
        // function pointers.
        unsafe {
            let library = Library::open(c"libze_loader.so.1", libc::RTLD_NOW | libc::RTLD_LOCAL)?;
            let mut names = NAMES.as_bytes().split_inclusive(|&byte| byte == 0);
            let entries = array::from_fn(|_| {
                let name = CStr::from_bytes_with_nul_unchecked(names.next().expect("a name for each field"));
                library.symbol(name).unwrap_or(ptr::null_mut())
            });
            Ok(mem::transmute::<[*mut c_void; ENTRIES], Self>(entries))
        }
    }
}
