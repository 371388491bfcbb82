//! Owned OpenCL objects, and errors that name the call.

use std::ffi::c_void;

use bytemuck::Pod;
use opencl_sys::{
    CL_COMPLETE, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_OUT_OF_HOST_MEMORY, cl_context, cl_device_id, cl_event,
    cl_int,
};
use oxccl_backend::{Error, Result, error};

use crate::api::{self, Status};

pub trait StatusExt<T> {
    /// Turns a failure into an error that names `call`.
    fn context(self, call: &str) -> Result<T>;
}

impl<T> StatusExt<T> for Status<T> {
    fn context(self, call: &str) -> Result<T> {
        self.map_err(|code| failure(call, code))
    }
}

#[cold]
#[inline(never)]
fn failure(call: &str, code: cl_int) -> Error {
    let name = api::name_of(code).unwrap_or("an error");
    match code {
        api::NO_LOADER => error!(
            Device,
            "cannot load libOpenCL.so.1: install an OpenCL loader (such as the package ocl-icd-libopencl1) \
             and the device's OpenCL driver"
        ),
        api::NO_FUNCTION => error!(Device, "{call} is missing: libOpenCL.so.1 is older than OpenCL 2.1"),
        CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_HOST_MEMORY => {
            error!(OutOfMemory, "{call} failed: {name}")
        }
        _ => error!(Device, "{call} failed: {name} ({code})"),
    }
}

/// The value that a query returned, or zero if the driver does not know the parameter.
pub fn value_of<T: Pod>(answer: Status<Vec<u8>>) -> T {
    bytemuck::try_pod_read_unaligned(&answer.unwrap_or_default()).unwrap_or(T::zeroed())
}

/// The same for text.
pub fn text_of(answer: Status<Vec<u8>>) -> String {
    String::from_utf8_lossy(&answer.unwrap_or_default()).trim_matches(['\0', ' ', '\n']).to_owned()
}

/// One reference to an object of any kind.
pub struct Handle {
    raw: *mut c_void,
    release: unsafe fn(*mut c_void) -> Status,
}

// SAFETY: OpenCL's calls are thread-safe, except for setting a kernel's arguments, which needs `&mut Queues`.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// # Safety
    /// The caller gives up a reference to `raw`, of the kind that `release` takes.
    pub unsafe fn new(raw: *mut c_void, release: unsafe fn(*mut c_void) -> Status) -> Self {
        Self { raw, release }
    }

    /// A new in-order queue.
    ///
    /// # Safety
    /// `device` belongs to `context`.
    pub unsafe fn queue(context: cl_context, device: cl_device_id) -> Result<Self> {
        // SAFETY: the caller vouches for both, and the new reference is ours.
        unsafe {
            let queue = api::create_queue(context, device);
            Ok(Self::new(queue.context("clCreateCommandQueueWithProperties")?, api::release_queue))
        }
    }

    pub fn raw(&self) -> *mut c_void {
        self.raw
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: the reference is ours.
        _ = unsafe { (self.release)(self.raw) };
    }
}

/// Whether the command of `event` has finished. If it has failed, the error calls it `what`.
///
/// # Safety
/// The event is alive.
pub unsafe fn is_complete(event: cl_event, what: &str) -> Result<bool> {
    // SAFETY: guaranteed by the caller.
    let status = unsafe { api::event_status(event) }.context("clGetEventInfo")?;
    if status < 0 { Err(failure(what, status)) } else { Ok(status == CL_COMPLETE) }
}
