//! The functions of `cl_intel_unified_shared_memory`.
//!
//! The loader has none of them: each platform hands out its own.

use std::ffi::{CStr, c_void};
use std::{mem, ptr};

use crate::scheduler::Location;
use opencl_sys::{
    CL_NON_BLOCKING, cl_bool, cl_command_queue, cl_context, cl_device_id, cl_event, cl_int, cl_kernel,
    cl_platform_id, cl_uint,
};
use oxccl_backend::MemoryKind;

use crate::api::{self, Status, check};

const ALLOC_TYPE: cl_uint = 0x419a;
const ALLOC_DEVICE: cl_uint = 0x419d;
const TYPE_HOST: cl_uint = 0x4197;
const TYPE_DEVICE: cl_uint = 0x4198;
const TYPE_SHARED: cl_uint = 0x4199;

type Allocate =
    unsafe extern "C" fn(cl_context, cl_device_id, *const u64, usize, cl_uint, *mut cl_int) -> *mut u8;

#[derive(Clone, Copy)]
pub struct Usm {
    allocate_device: Allocate,
    allocate_shared: Allocate,
    allocate_host: unsafe extern "C" fn(cl_context, *const u64, usize, cl_uint, *mut cl_int) -> *mut u8,
    free: unsafe extern "C" fn(cl_context, *mut u8) -> cl_int,
    query: unsafe extern "C" fn(cl_context, *const u8, cl_uint, usize, *mut c_void, *mut usize) -> cl_int,
    set_argument: unsafe extern "C" fn(cl_kernel, cl_uint, *const u8) -> cl_int,
    copy: unsafe extern "C" fn(
        cl_command_queue,
        cl_bool,
        *mut u8,
        *const u8,
        usize,
        cl_uint,
        *const cl_event,
        *mut cl_event,
    ) -> cl_int,
}

/// # Safety
/// `F` is the type of the function called `name`.
unsafe fn find<F>(platform: cl_platform_id, name: &CStr) -> Option<F> {
    // SAFETY: platforms are always alive, and the caller vouches for the type.
    unsafe {
        api::extension(platform, name)
            .ok()
            .filter(|address| !address.is_null())
            .map(|address| mem::transmute_copy(&address))
    }
}

impl Usm {
    pub fn of(platform: cl_platform_id) -> Option<Self> {
        // SAFETY: the fields have the types that the extension gives.
        unsafe {
            Some(Self {
                allocate_device: find(platform, c"clDeviceMemAllocINTEL")?,
                allocate_shared: find(platform, c"clSharedMemAllocINTEL")?,
                allocate_host: find(platform, c"clHostMemAllocINTEL")?,
                free: find(platform, c"clMemFreeINTEL")?,
                query: find(platform, c"clGetMemAllocInfoINTEL")?,
                set_argument: find(platform, c"clSetKernelArgMemPointerINTEL")?,
                copy: find(platform, c"clEnqueueMemcpyINTEL")?,
            })
        }
    }

    /// # Safety
    /// As for the extension's function. The same holds for the other methods.
    pub unsafe fn allocate(
        &self,
        (context, device): (cl_context, cl_device_id),
        kind: MemoryKind,
        bytes: usize,
        alignment: cl_uint,
    ) -> Status<*mut u8> {
        let (properties, mut code) = (ptr::null(), 0);
        // SAFETY: guaranteed by the caller.
        let address = unsafe {
            match kind {
                MemoryKind::Device => {
                    (self.allocate_device)(context, device, properties, bytes, alignment, &mut code)
                }
                MemoryKind::Shared => {
                    (self.allocate_shared)(context, device, properties, bytes, alignment, &mut code)
                }
                _ => (self.allocate_host)(context, properties, bytes, alignment, &mut code),
            }
        };
        if address.is_null() { Err(code) } else { Ok(address) }
    }

    pub unsafe fn free(&self, context: cl_context, address: *mut u8) {
        // SAFETY: guaranteed by the caller.
        unsafe { (self.free)(context, address) };
    }

    /// Where `address` lies, as `device` sees it, if it is USM.
    pub unsafe fn location_of(
        &self,
        (context, device): (cl_context, cl_device_id),
        address: *const u8,
    ) -> Option<Location> {
        let (mut kind, mut owner): (cl_uint, cl_device_id) = (0, ptr::null_mut());
        // SAFETY: each answer has the type that the extension gives. A failed query leaves it alone.
        unsafe {
            (self.query)(
                context,
                address,
                ALLOC_TYPE,
                size_of_val(&kind),
                (&raw mut kind).cast(),
                ptr::null_mut(),
            );
            match kind {
                TYPE_HOST => return Some(Location::Pinned),
                TYPE_DEVICE | TYPE_SHARED => {}
                _ => return None,
            }
            let answer = (&raw mut owner).cast();
            (self.query)(context, address, ALLOC_DEVICE, size_of::<cl_device_id>(), answer, ptr::null_mut());
        }
        Some(if owner == device || owner.is_null() { Location::Device } else { Location::Unknown })
    }

    pub unsafe fn set_argument(&self, kernel: cl_kernel, index: cl_uint, address: *const u8) -> Status {
        // SAFETY: guaranteed by the caller.
        check(unsafe { (self.set_argument)(kernel, index, address) })
    }

    pub unsafe fn copy(
        &self,
        queue: cl_command_queue,
        (source, destination): (*const u8, *mut u8),
        bytes: usize,
        after: &[cl_event],
    ) -> Status<cl_event> {
        let (waits, after) = api::wait_list(after);
        // SAFETY: guaranteed by the caller.
        api::enqueued(|event| unsafe {
            (self.copy)(queue, CL_NON_BLOCKING, destination, source, bytes, waits, after, event)
        })
    }
}
