//! Finding and loading the SYCL bridge, whose source is in `bindings/sycl`.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::ptr;
use std::sync::OnceLock;

use oxccl::Result;
use oxccl::backend::error;
use oxccl_os::Library;

/// A device in a context, by the handles of its backend. They stay valid until the process ends.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub struct Native {
    pub is_level_zero: bool,
    pub context: *mut c_void,
    pub device: *mut c_void,
}

// SAFETY: both backends let any thread use these handles.
unsafe impl Send for Native {}

impl Native {
    pub const NONE: Self = Self { is_level_zero: false, context: ptr::null_mut(), device: ptr::null_mut() };
}

/// Null, or the text of an exception.
#[must_use]
#[repr(transparent)]
pub struct Outcome(*const c_char);

impl Outcome {
    pub fn checked(self) -> Result<()> {
        if self.0.is_null() {
            return Ok(());
        }
        // SAFETY: the text lasts until this thread's next call of the bridge.
        Err(error!(Device, "SYCL: {}", unsafe { CStr::from_ptr(self.0) }.to_string_lossy()))
    }
}

/// `Launch` in `bridge.cpp`.
#[repr(C)]
pub struct Launch {
    pub kernel: *const c_void,
    pub groups: usize,
    pub group_size: usize,
    pub pointers: *const *mut u8,
    pub pointer_count: usize,
    pub structure: *const u64,
    pub structure_bytes: usize,
}

/// One of the bridge's objects: a queue, an event, a point in a graph or a hold.
pub type Object = *mut c_void;

/// `Functions` in `bridge.cpp`.
#[repr(C)]
pub struct Bridge {
    pub device_at: extern "C" fn(u32, bool, &mut Native) -> Outcome,
    pub device_of: extern "C" fn(*const u8, &mut Native) -> Outcome,
    pub open_queue: unsafe extern "C" fn(*mut c_void, &mut Object, &mut u64, &mut Native) -> Outcome,
    pub close_queue: unsafe extern "C" fn(Object),
    pub ask_recording: unsafe extern "C" fn(Object, &mut bool) -> Outcome,
    pub adopt_kernel: unsafe extern "C" fn(Object, *mut c_void, *mut c_void, &mut Object) -> Outcome,
    pub launch: unsafe extern "C" fn(Object, &Launch) -> Outcome,
    pub finish: unsafe extern "C" fn(Object) -> Outcome,
    pub record: unsafe extern "C" fn(Object, &mut Object) -> Outcome,
    pub wait_for: unsafe extern "C" fn(Object, Object) -> Outcome,
    pub free_event: unsafe extern "C" fn(Object),
    pub mark_graph: unsafe extern "C" fn(Object, &mut Object) -> Outcome,
    pub follow_in_graph: unsafe extern "C" fn(Object, Object) -> Outcome,
    pub free_point: unsafe extern "C" fn(Object),
    pub hold_queue: unsafe extern "C" fn(Object, *mut c_void, &mut Object) -> Outcome,
    pub is_reached: unsafe extern "C" fn(Object, &mut bool) -> Outcome,
    pub release: unsafe extern "C" fn(Object),
}

/// An object of the bridge, and the function that frees it.
pub struct Owned {
    pub raw: Object,
    end: unsafe extern "C" fn(Object),
}

// SAFETY: any thread may use a SYCL queue or event, and the release of a hold is atomic.
unsafe impl Send for Owned {}
// SAFETY: as above.
unsafe impl Sync for Owned {}

impl Owned {
    /// # Safety
    /// `end` is right for the object that `make` writes if it succeeds.
    pub unsafe fn new(
        end: unsafe extern "C" fn(Object),
        make: impl FnOnce(&mut Object) -> Outcome,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        make(&mut raw).checked().map(|()| Self { raw, end })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: the promise of `new`, and this is its last use.
        unsafe { (self.end)(self.raw) }
    }
}

/// The bridge for the process's `libsycl`, or `None` while it has not loaded one.
pub fn get() -> Result<Option<&'static Bridge>> {
    static LOADED: OnceLock<&Bridge> = OnceLock::new();
    if let Some(bridge) = LOADED.get() {
        return Ok(Some(bridge));
    }
    let Some(major) = loaded_sycl() else { return Ok(None) };
    let bridge = load(major)?;
    Ok(Some(LOADED.get_or_init(|| bridge)))
}

/// The N of a path that ends in `libsycl.so.N`, or in a longer version.
fn major_in(path: &Path) -> Option<u32> {
    path.file_name()?.to_str()?.strip_prefix("libsycl.so.")?.split('.').next()?.parse().ok()
}

fn loaded_sycl() -> Option<u32> {
    unsafe extern "C" fn visit(object: *mut libc::dl_phdr_info, _: usize, _: *mut c_void) -> c_int {
        // SAFETY: the loader describes an object, and keeps it loaded meanwhile.
        let path = unsafe { path_at((*object).dlpi_name) };
        let linked = || path.ends_with("libsycl.so").then(|| major_in(&path.canonicalize().ok()?))?;
        major_in(path).or_else(linked).unwrap_or(0) as c_int
    }
    // SAFETY: `visit` does not use its data. The first answer that is not 0 is the result.
    let major = unsafe { libc::dl_iterate_phdr(Some(visit), ptr::null_mut()) };
    (major > 0).then_some(major as u32)
}

/// # Safety
/// `text` is a C string that outlives `'a`.
unsafe fn path_at<'a>(text: *const c_char) -> &'a Path {
    // SAFETY: guaranteed by the caller.
    Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

/// The file that holds this code, as it was named to the loader.
fn own_path() -> Option<&'static Path> {
    let mut found = MaybeUninit::<libc::Dl_info>::uninit();
    // SAFETY: success fills `found`, with a name that lasts as long as this code.
    unsafe {
        (libc::dladdr(own_path as *const c_void, found.as_mut_ptr()) != 0)
            .then(|| path_at(found.assume_init().dli_fname))
    }
}

fn load(major: u32) -> Result<&'static Bridge> {
    let name = format!("liboxccl-sycl.so.{major}");
    let own = own_path().map(Path::to_path_buf);
    let resolved = own.as_ref().and_then(|own| own.canonicalize().ok());
    let mut beside = [own, resolved].into_iter().flatten().map(|own| own.with_file_name(&name));
    // A program that is linked with the archive relies on the loader's own search.
    let path = beside.find(|path| path.exists()).unwrap_or_else(|| PathBuf::from(&name));
    let path = CString::new(path.into_os_string().into_vec()).expect("a path has no NUL");

    // SAFETY: the bridge is never closed, and the symbol's name stands for its layout.
    let bridge =
        unsafe { Library::open(&path, libc::RTLD_NOW).and_then(|it| it.symbol(c"oxccl_sycl_bridge_3")) };
    bridge.map_err(|cause| {
        error!(
            Device,
            "this program uses libsycl.so.{major}, which needs the SYCL bridge {name} of this version beside \
             libccl.so.2: run oxccl's install/install.sh with SYCL_ROOT or CMPLR_ROOT set to that SYCL's \
             folder ({cause})"
        )
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_libsycl_itself_has_a_version() {
        let major = |path| major_in(Path::new(path));
        assert_eq!(major("/opt/lib/libsycl.so.8"), Some(8));
        assert_eq!(major("libsycl.so.10.0.0-0"), Some(10));
        for other in ["", "libsycl.so", "libsycl-jit.so.21", "liboxccl-sycl.so.8", "libsycl.so.8/libm.so.6"] {
            assert_eq!(major(other), None, "{other}");
        }
    }
}
