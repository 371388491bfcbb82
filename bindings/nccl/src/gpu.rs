//! Which device a rank uses, and what its streams stand for. Without a CUDA backend, all use the host.

use std::ffi::{c_int, c_void};

use oxccl::Result;
use oxccl::backend::error;
use oxccl_c_shared::call::Named;
use oxccl_c_shared::memory::Home;

#[derive(Clone)]
pub struct Gpu(c_int);

impl Gpu {
    pub fn current() -> Result<Self> {
        Self::numbered(0)
    }

    pub fn numbered(ordinal: c_int) -> Result<Self> {
        Ok(Self(ordinal))
    }

    pub fn ordinal(&self) -> c_int {
        self.0
    }

    pub unsafe fn stream(&self, stream: *mut c_void, _: [*const u8; 2]) -> Result<Option<Named>> {
        if stream.is_null() { Ok(None) } else { Err(error!(Device, "this build has no CUDA backend")) }
    }
}

pub fn current_home() -> Result<Home> {
    Ok(None)
}

pub fn home_of(_: *const u8) -> Home {
    None
}
