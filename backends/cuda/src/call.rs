//! Opening the driver, calling it, and saying what went wrong.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::marker::PhantomData;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Mutex, MutexGuard, OnceLock, PoisonError};
use std::{mem, ptr};

use oxccl_backend::{Error, ErrorKind, Result, error};

use crate::sys::{self, CUdevice, CUfunction, CUgraph, CUgraphNode, CUresult, CUstream, CUstreamCaptureMode};

/// Calls a function of the driver, which has been [opened](open).
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::call::check($crate::sys::$function($($argument),*), stringify!($function))
    };
}

/// Like `call!`, for a function whose first argument is where its result goes.
macro_rules! get {
    ($function:ident($($argument:expr),* $(,)?)) => {{
        let mut result = ::std::mem::MaybeUninit::zeroed();
        call!($function(result.as_mut_ptr(), $($argument),*)).map(|()| result.assume_init())
    }};
}

const LIBRARY: &CStr = c"libcuda.so.1";
const OLDEST_VERSION: c_int = 12_000;

/// What `cudarc` declares only for some versions of the toolkit, of which the application may pick any.
#[repr(C)]
pub struct Extras {
    pub device_attribute: unsafe extern "C" fn(*mut c_int, c_int, CUdevice) -> CUresult,
    pub stream_id: unsafe extern "C" fn(CUstream, *mut u64) -> CUresult,
    pub capture_info: CaptureInfo,
    pub add_edges: ChangeEdges,
    pub remove_edges: ChangeEdges,
    pub load_library: LoadLibrary,
    pub library_kernel: unsafe extern "C" fn(*mut CUfunction, Opaque, *const c_char) -> CUresult,
    pub kernel_function: unsafe extern "C" fn(*mut CUfunction, Opaque) -> CUresult,
}

/// The names of the extras, in their order.
const EXTRAS: [&CStr; 8] = [
    c"cuDeviceGetAttribute",
    c"cuStreamGetId",
    c"cuStreamGetCaptureInfo_v2",
    c"cuGraphAddDependencies",
    c"cuGraphRemoveDependencies",
    c"cuLibraryLoadData",
    c"cuLibraryGetKernel",
    c"cuKernelGetFunction",
];

type Opaque = *mut c_void;
type CaptureInfo = unsafe extern "C" fn(
    CUstream,
    *mut sys::CUstreamCaptureStatus,
    *mut u64,
    *mut CUgraph,
    *mut *const CUgraphNode,
    *mut usize,
) -> CUresult;
pub type ChangeEdges =
    unsafe extern "C" fn(CUgraph, *const CUgraphNode, *const CUgraphNode, usize) -> CUresult;
type LoadLibrary =
    unsafe extern "C" fn(*mut Opaque, *const u8, Opaque, Opaque, u32, Opaque, Opaque, u32) -> CUresult;

/// Loads and initialises the driver. `cudarc` would panic if it, or a function, were missing.
pub fn open() -> Result<&'static Extras> {
    static OPENED: OnceLock<Result<Extras>> = OnceLock::new();
    // SAFETY: the driver's initialisers are harmless, it is never closed, and the types are its header's.
    let opened = OPENED.get_or_init(|| unsafe {
        let library = libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY);
        if library.is_null() {
            return Err(error!(
                Device,
                "CUDA needs NVIDIA's driver, which cannot be loaded ({}): install it, or give the container \
                 a GPU",
                text(libc::dlerror())
            ));
        }
        let version = get!(cuDriverGetVersion())?;
        let extras = EXTRAS.map(|name| libc::dlsym(library, name.as_ptr()));
        if version < OLDEST_VERSION || extras.contains(&ptr::null_mut()) {
            let (major, minor) = (version / 1000, version % 1000 / 10);
            return Err(error!(
                Device,
                "NVIDIA's driver has CUDA {major}.{minor}, and 12.0 or later is needed"
            ));
        }
        call!(cuInit(0))?;
        Ok(mem::transmute::<[Opaque; EXTRAS.len()], Extras>(extras))
    });
    opened.as_ref().map_err(Clone::clone)
}

/// Whether this process has loaded and initialised the driver, and so may have memory on a GPU.
pub fn is_loaded() -> bool {
    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    // SAFETY: every version of the driver has this function.
    let looks_loaded =
        || is_mapped() && unsafe { sys::cuCtxGetCurrent(&mut ptr::null_mut()) } == CUresult::CUDA_SUCCESS;
    if !IS_LOADED.load(Ordering::Relaxed) && looks_loaded() {
        IS_LOADED.store(true, Ordering::Relaxed);
    }
    IS_LOADED.load(Ordering::Relaxed)
}

/// Calls on the host ask this, and a `dlopen` that finds nothing has searched the file system. So it looks
/// again only if the process has loaded something since.
fn is_mapped() -> bool {
    static ABSENT_AT: AtomicU64 = AtomicU64::new(0);
    unsafe extern "C" fn count_loads(first: *mut libc::dl_phdr_info, _: usize, loads: *mut c_void) -> c_int {
        // SAFETY: the loader gives a whole record, and the pointer that it was given below.
        unsafe { loads.cast::<u64>().write((*first).dlpi_adds) };
        1
    }
    let mut loads = 0_u64;
    // SAFETY: the callback writes only `loads`, and nothing new is loaded.
    let is_mapped = unsafe {
        libc::dl_iterate_phdr(Some(count_loads), (&raw mut loads).cast());
        if loads == ABSENT_AT.load(Ordering::Relaxed) {
            return false;
        }
        !libc::dlopen(LIBRARY.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).is_null()
    };
    if !is_mapped {
        ABSENT_AT.store(loads, Ordering::Relaxed);
    }
    is_mapped
}

#[inline]
pub fn check(result: CUresult, function: &str) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS { Ok(()) } else { Err(describe(result, function)) }
}

#[cold]
fn describe(result: CUresult, function: &str) -> Error {
    let (mut name, mut meaning) = (ptr::null(), ptr::null());
    // SAFETY: each is left null, or points to a static string.
    let (name, meaning) = unsafe {
        sys::cuGetErrorName(result, &mut name);
        sys::cuGetErrorString(result, &mut meaning);
        (text(name), text(meaning))
    };
    let is_full = result == CUresult::CUDA_ERROR_OUT_OF_MEMORY;
    let kind = if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    Error::new(kind, format!("{function} failed with CUDA's error {} {name}: {meaning}", result as u32))
}

/// # Safety
/// It is null, or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    if string.is_null() {
        return String::new();
    }
    // SAFETY: the contract is the caller's.
    unsafe { CStr::from_ptr(string) }.to_string_lossy().into_owned()
}

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A handle of the driver's, which any thread may use.
#[derive(Debug)]
pub struct Handle<T>(pub *mut T);

// SAFETY: the driver is thread-safe, and the pointer is never followed.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Copy for Handle<T> {}

impl<T> Clone for Handle<T> {
    fn clone(&self) -> Self {
        *self
    }
}

pub type Context = Handle<sys::CUctx_st>;

impl Context {
    /// Makes it this thread's until the result is dropped.
    pub fn enter(self) -> Result<Entered> {
        // Some calls would otherwise ruin a graph that any thread of the application is capturing.
        let mut mode = CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: a `Context` is kept for good, or is that of a stream that is alive.
        unsafe {
            call!(cuCtxPushCurrent_v2(self.0))?;
            sys::cuThreadExchangeStreamCaptureMode(&mut mode);
        }
        Ok(Entered { mode, on_this_thread: PhantomData })
    }

    /// Like [`enter`](Self::enter), but cheaper, for calls that a capture allows.
    pub fn make_current(self) -> Result<Option<Entered>> {
        // SAFETY: the driver is open.
        let is_current = unsafe { get!(cuCtxGetCurrent()) }? == self.0;
        (!is_current).then(|| self.enter()).transpose()
    }

    /// What a [`Region`](oxccl_backend::Region) does when it is dropped. At exit the driver may have gone.
    pub fn later(self, release: impl FnOnce() -> CUresult + Send + Sync) -> impl FnOnce() + Send + Sync {
        move || _ = self.enter().map(|_entered| release())
    }
}

pub struct Entered {
    mode: CUstreamCaptureMode,
    on_this_thread: PhantomData<*const ()>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: these undo what `enter` did on this thread.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
            sys::cuCtxPopCurrent_v2(&mut ptr::null_mut());
        }
    }
}

/// Under unified addressing, the host and the GPUs call memory by the same numbers.
pub fn number_of<T>(address: *const T) -> u64 {
    address.expose_provenance() as u64
}

pub fn address_of(number: u64) -> *mut u8 {
    ptr::with_exposed_provenance_mut(number as usize)
}
