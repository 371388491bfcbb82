//! Calling the loader, and owning what it makes.

use std::ffi::c_char;
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};

use oxccl_backend::{Error, ErrorKind, Result, error};

use crate::sys::*;

static API: OnceLock<Result<Api>> = OnceLock::new();

/// The result code of a call. An entry that the loader lacks is an unsupported feature.
macro_rules! status {
    ($name:ident($($argument:expr),*)) => {
        match $crate::call::api().$name {
            Some(function) => function($($argument),*),
            None => $crate::sys::ZE_RESULT_ERROR_UNSUPPORTED_FEATURE,
        }
    };
}

/// A call that should succeed.
macro_rules! call {
    ($name:ident($($argument:expr),*)) => {
        $crate::call::check(stringify!($name), status!($name($($argument),*)))
    };
}

/// What a call writes through one more argument, over the given value or else over zeros.
macro_rules! get {
    ($name:ident($($argument:expr),*)) => { get!($name($($argument),*), Default::default()) };
    ($name:ident($($argument:expr),*), $initial:expr) => {{
        let mut output = $initial;
        call!($name($($argument,)* &raw mut output)).map(|()| output)
    }};
}

/// The object that a call makes.
macro_rules! create {
    ($name:ident($($argument:expr),*), $destroy:ident) => {
        get!($name($($argument),*)).map(|raw| $crate::call::Owned::new(raw, $crate::call::api().$destroy))
    };
}

/// What a call lists through two more arguments, a count and an array.
macro_rules! list {
    ($name:ident($($argument:expr),*), $initial:expr) => {{
        let mut count = 0;
        call!($name($($argument,)* &raw mut count, std::ptr::null_mut())).and_then(|()| {
            let mut items = vec![$initial; count as usize];
            call!($name($($argument,)* &raw mut count, items.as_mut_ptr()))?;
            items.truncate(count as usize);
            Ok(items)
        })
    }};
}

/// Opens the loader and starts its drivers, unless that has been tried.
pub fn start() -> Result<()> {
    let load = || {
        let api = Api::load().map_err(|cause| {
            error!(System, "cannot load Level Zero: install its loader, the package libze1 ({cause})")
        })?;
        // SAFETY: any thread may call it, any number of times.
        match api.zeInit.map(|init| unsafe { init(ZE_INIT_FLAG_GPU_ONLY) }) {
            Some(ZE_RESULT_SUCCESS) => Ok(api),
            _ => Err(no_gpu()),
        }
    };
    API.get_or_init(load).as_ref().map(drop).map_err(Error::clone)
}

pub fn no_gpu() -> Error {
    error!(
        System,
        "Level Zero finds no GPU: install Intel's driver, the package libze-intel-gpu1 or intel-opencl-icd, \
         and check that this user may open /dev/dri/renderD*"
    )
}

#[inline(never)]
pub fn api() -> &'static Api {
    API.get().and_then(|api| api.as_ref().ok()).expect("the loader is started before any other call")
}

#[inline(never)]
pub fn check(function: &str, status: ze_result_t) -> Result<()> {
    let (kind, cause) = match status {
        ZE_RESULT_SUCCESS => return Ok(()),
        ZE_RESULT_ERROR_OUT_OF_HOST_MEMORY => (ErrorKind::OutOfMemory, "the host is out of memory"),
        ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY => (ErrorKind::OutOfMemory, "the device is out of memory"),
        ZE_RESULT_ERROR_UNSUPPORTED_SIZE => (ErrorKind::OutOfMemory, "the size is beyond the device"),
        ZE_RESULT_ERROR_DEVICE_LOST => (ErrorKind::Device, "the device has hung, been reset or been removed"),
        ZE_RESULT_ERROR_UNSUPPORTED_FEATURE => (ErrorKind::Device, "the driver does not support it"),
        ZE_RESULT_ERROR_INVALID_ARGUMENT => (ErrorKind::Device, "the driver refuses an argument"),
        _ => (ErrorKind::Device, "it failed"),
    };
    Err(Error::new(kind, format!("Level Zero's {function}: {cause} (result {status:#x})")))
}

/// A string that ends at a NUL, or with its array.
pub fn text(array: &[c_char]) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(array);
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A handle or an address that any thread may use.
pub struct Handle<T>(*mut T);

// SAFETY: nothing in Level Zero is tied to a thread. Each call says why it is not made by two at once.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    pub fn new(raw: *mut T) -> Self {
        Self(raw)
    }

    pub fn raw(self) -> *mut T {
        self.0
    }
}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Handle<T> {}

/// An object that is destroyed with this. The device must have finished with it by then.
pub struct Owned<T> {
    handle: Handle<T>,
    destroy: Destroy<T>,
}

type Destroy<T> = Option<unsafe extern "C" fn(*mut T) -> ze_result_t>;

impl<T> Owned<T> {
    /// # Safety
    /// `destroy` is right for `raw`, which nothing else destroys.
    pub unsafe fn new(raw: *mut T, destroy: Destroy<T>) -> Self {
        Self { handle: Handle(raw), destroy }
    }

    pub fn raw(&self) -> *mut T {
        self.handle.0
    }
}

impl<T> Drop for Owned<T> {
    fn drop(&mut self) {
        if let Some(destroy) = self.destroy.filter(|_| !self.raw().is_null()) {
            // SAFETY: the promise of `new`.
            unsafe { destroy(self.raw()) };
        }
    }
}
