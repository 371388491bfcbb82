//! The part of `pmix.h` that oxccl uses. A test compares it with the real header.

use std::ffi::{CStr, c_char, c_int};

pub const SUCCESS: c_int = 0;
pub const BOOL: u16 = 1;
pub const STRING: u16 = 3;
pub const UINT32: u16 = 14;
pub const GLOBAL: u8 = 3;
pub const RANK_WILDCARD: u32 = u32::MAX - 1;
pub const JOB_SIZE: &CStr = c"pmix.job.size";
pub const LOCAL_SIZE: &CStr = c"pmix.local.size";
pub const COLLECT_DATA: &CStr = c"pmix.collect";

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Proc {
    pub nspace: [u8; 256],
    pub rank: u32,
}

#[repr(C)]
pub struct Value {
    pub kind: u16,
    /// A union. Its members start at the low end of the first word.
    pub data: [usize; 3],
}

#[repr(C)]
pub struct Info {
    pub key: [u8; 512],
    pub flags: u32,
    pub value: Value,
}

pub struct Functions {
    pub initialized: unsafe extern "C" fn() -> c_int,
    pub init: unsafe extern "C" fn(*mut Proc, *mut Info, usize) -> c_int,
    pub finalize: unsafe extern "C" fn(*const Info, usize) -> c_int,
    pub put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> c_int,
    pub commit: unsafe extern "C" fn() -> c_int,
    pub fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> c_int,
    pub get: unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> c_int,
    pub error_string: unsafe extern "C" fn(c_int) -> *const c_char,
}
