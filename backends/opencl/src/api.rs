//! The functions of `libOpenCL.so.1`, with their codes as results. Each is looked up at its first call.
//!
//! The `unsafe` ones have the conditions of the function that they call.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each block calls one function, as OpenCL specifies it"
)]

use std::ffi::{CStr, CString, c_void};
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};

use opencl_sys::cl_function_types as types;
use opencl_sys::*;
use oxccl_os::Library;

/// What a call to OpenCL gives.
pub type Status<T = ()> = Result<T, cl_int>;

/// Any handle.
type Object = *mut c_void;

/// These two are no codes of OpenCL's own.
pub const NO_LOADER: cl_int = cl_int::MIN;
pub const NO_FUNCTION: cl_int = cl_int::MIN + 1;

/// The function that has this type, which bears its name.
macro_rules! function {
    ($type:ident) => {{
        static ADDRESS: AtomicPtr<c_void> = AtomicPtr::new(ptr::null_mut());
        std::mem::transmute::<*mut c_void, types::$type>(find(&ADDRESS, stringify!($type))?)
            .ok_or(NO_FUNCTION)?
    }};
}

#[inline(never)]
fn find(address: &AtomicPtr<c_void>, type_name: &str) -> Status<*mut c_void> {
    if address.load(Ordering::Acquire).is_null() {
        let name = CString::new(type_name.trim_end_matches("_t")).unwrap_or_default();
        let library = unsafe { Library::open(c"libOpenCL.so.1", libc::RTLD_LAZY) }.map_err(|_| NO_LOADER)?;
        address.store(unsafe { library.symbol(&name) }.map_err(|_| NO_FUNCTION)?, Ordering::Release);
    }
    Ok(address.load(Ordering::Relaxed))
}

pub fn check(code: cl_int) -> Status {
    if code == CL_SUCCESS { Ok(()) } else { Err(code) }
}

/// For a function that returns an object, and writes a code.
fn created(create: impl FnOnce(&mut cl_int) -> Object) -> Status<Object> {
    let mut code = CL_SUCCESS;
    let object = create(&mut code);
    check(code).map(|()| object)
}

/// For a function that returns a code, and writes an event.
pub fn enqueued(enqueue: impl FnOnce(&mut cl_event) -> cl_int) -> Status<cl_event> {
    let mut event = ptr::null_mut();
    check(enqueue(&mut event)).map(|()| event)
}

/// A list of events to wait for. An empty one must be null.
pub fn wait_list(events: &[cl_event]) -> (cl_uint, *const cl_event) {
    (events.len() as cl_uint, if events.is_empty() { ptr::null() } else { events.as_ptr() })
}

/// For a function that is asked for a length first, and then for that many bytes.
fn queried(query: &dyn Fn(usize, *mut c_void, *mut usize) -> cl_int) -> Status<Vec<u8>> {
    let mut length = 0;
    check(query(0, ptr::null_mut(), &mut length))?;
    let mut bytes = vec![0; length];
    check(query(length, bytes.as_mut_ptr().cast(), ptr::null_mut())).map(|()| bytes)
}

/// The same for a list of objects.
fn listed(list: &dyn Fn(cl_uint, *mut Object, *mut cl_uint) -> cl_int) -> Status<Vec<Object>> {
    let mut count = 0;
    check(list(0, ptr::null_mut(), &mut count))?;
    let mut objects = vec![ptr::null_mut(); count as usize];
    if count > 0 {
        check(list(count, objects.as_mut_ptr(), ptr::null_mut()))?;
    }
    Ok(objects)
}

macro_rules! on_one_object {
    ($($name:ident: $type:ident,)*) => {$(
        pub unsafe fn $name(object: Object) -> Status {
            check(unsafe { function!($type)(object) })
        }
    )*};
}

on_one_object! {
    retain_device: clRetainDevice_t,
    release_device: clReleaseDevice_t,
    retain_context: clRetainContext_t,
    release_context: clReleaseContext_t,
    retain_queue: clRetainCommandQueue_t,
    release_queue: clReleaseCommandQueue_t,
    release_event: clReleaseEvent_t,
    release_buffer: clReleaseMemObject_t,
    release_program: clReleaseProgram_t,
    release_kernel: clReleaseKernel_t,
    flush: clFlush_t,
    finish: clFinish_t,
}

pub fn platforms() -> Status<Vec<cl_platform_id>> {
    let list = unsafe { function!(clGetPlatformIDs_t) };
    listed(&|room, platforms, count| unsafe { list(room, platforms, count) })
}

pub unsafe fn devices(platform: cl_platform_id) -> Status<Vec<cl_device_id>> {
    let list = unsafe { function!(clGetDeviceIDs_t) };
    listed(&|room, devices, count| unsafe { list(platform, CL_DEVICE_TYPE_ALL, room, devices, count) })
}

pub unsafe fn extension(platform: cl_platform_id, name: &CStr) -> Status<*mut c_void> {
    Ok(unsafe { function!(clGetExtensionFunctionAddressForPlatform_t)(platform, name.as_ptr()) })
}

pub unsafe fn device_info(device: cl_device_id, parameter: cl_uint) -> Status<Vec<u8>> {
    let query = unsafe { function!(clGetDeviceInfo_t) };
    queried(&|room, value, length| unsafe { query(device, parameter, room, value, length) })
}

pub unsafe fn queue_info(queue: cl_command_queue, parameter: cl_uint) -> Status<Vec<u8>> {
    let query = unsafe { function!(clGetCommandQueueInfo_t) };
    queried(&|room, value, length| unsafe { query(queue, parameter, room, value, length) })
}

pub unsafe fn build_log(program: cl_program, device: cl_device_id) -> Status<Vec<u8>> {
    let query = unsafe { function!(clGetProgramBuildInfo_t) };
    queried(&|room, value, length| unsafe {
        query(program, device, CL_PROGRAM_BUILD_LOG, room, value, length)
    })
}

pub unsafe fn work_group_size(kernel: cl_kernel, device: cl_device_id) -> Status<Vec<u8>> {
    let query = unsafe { function!(clGetKernelWorkGroupInfo_t) };
    queried(&|room, value, length| unsafe {
        query(kernel, device, CL_KERNEL_WORK_GROUP_SIZE, room, value, length)
    })
}

pub unsafe fn event_status(event: cl_event) -> Status<cl_int> {
    let (mut status, parameter) = (CL_QUEUED, CL_EVENT_COMMAND_EXECUTION_STATUS);
    let (room, value) = (size_of_val(&status), (&raw mut status).cast());
    check(unsafe { function!(clGetEventInfo_t)(event, parameter, room, value, ptr::null_mut()) })
        .map(|()| status)
}

pub unsafe fn create_context(device: cl_device_id) -> Status<cl_context> {
    let create = unsafe { function!(clCreateContext_t) };
    created(|code| unsafe { create(ptr::null(), 1, &device, None, ptr::null_mut(), code) })
}

pub unsafe fn create_queue(context: cl_context, device: cl_device_id) -> Status<cl_command_queue> {
    let create = unsafe { function!(clCreateCommandQueueWithProperties_t) };
    created(|code| unsafe { create(context, device, ptr::null(), code) })
}

pub unsafe fn create_user_event(context: cl_context) -> Status<cl_event> {
    let create = unsafe { function!(clCreateUserEvent_t) };
    created(|code| unsafe { create(context, code) })
}

pub unsafe fn complete_user_event(event: cl_event) -> Status {
    check(unsafe { function!(clSetUserEventStatus_t)(event, CL_COMPLETE) })
}

pub unsafe fn create_program_with_il(context: cl_context, words: &[u32]) -> Status<cl_program> {
    let create = unsafe { function!(clCreateProgramWithIL_t) };
    created(|code| unsafe { create(context, words.as_ptr().cast(), size_of_val(words), code) })
}

pub unsafe fn create_program_with_source(context: cl_context, source: &[u8]) -> Status<cl_program> {
    let create = unsafe { function!(clCreateProgramWithSource_t) };
    created(|code| unsafe { create(context, 1, &mut source.as_ptr().cast(), &source.len(), code) })
}

pub unsafe fn build_program(program: cl_program, device: cl_device_id, options: &CStr) -> Status {
    check(unsafe {
        function!(clBuildProgram_t)(program, 1, &device, options.as_ptr(), None, ptr::null_mut())
    })
}

pub unsafe fn create_kernel(program: cl_program, name: &CStr) -> Status<cl_kernel> {
    let create = unsafe { function!(clCreateKernel_t) };
    created(|code| unsafe { create(program, name.as_ptr(), code) })
}

pub unsafe fn set_argument(kernel: cl_kernel, index: cl_uint, value: &[u8]) -> Status {
    check(unsafe { function!(clSetKernelArg_t)(kernel, index, value.len(), value.as_ptr().cast()) })
}

pub unsafe fn set_svm_argument(kernel: cl_kernel, index: cl_uint, address: *const u8) -> Status {
    check(unsafe { function!(clSetKernelArgSVMPointer_t)(kernel, index, address.cast()) })
}

/// It gives no code of its own.
pub unsafe fn svm_alloc(
    context: cl_context,
    flags: cl_mem_flags,
    bytes: usize,
    alignment: cl_uint,
) -> Status<*mut u8> {
    let address = unsafe { function!(clSVMAlloc_t)(context, flags, bytes, alignment) };
    if address.is_null() { Err(CL_MEM_OBJECT_ALLOCATION_FAILURE) } else { Ok(address.cast()) }
}

pub unsafe fn svm_free(context: cl_context, address: *mut u8) -> Status {
    unsafe { function!(clSVMFree_t)(context, address.cast()) };
    Ok(())
}

pub unsafe fn create_buffer(
    context: cl_context,
    flags: cl_mem_flags,
    bytes: usize,
    host: *mut u8,
) -> Status<cl_mem> {
    let create = unsafe { function!(clCreateBuffer_t) };
    created(|code| unsafe { create(context, flags, bytes, host.cast(), code) })
}

/// Maps the whole buffer for reading and writing, and waits for that.
pub unsafe fn map(queue: cl_command_queue, buffer: cl_mem, bytes: usize) -> Status<*mut u8> {
    let (map, access) = (unsafe { function!(clEnqueueMapBuffer_t) }, CL_MAP_READ | CL_MAP_WRITE);
    created(|code| unsafe {
        map(queue, buffer, CL_BLOCKING, access, 0, bytes, 0, ptr::null(), ptr::null_mut(), code)
    })
    .map(<*mut c_void>::cast)
}

/// It waits too.
pub unsafe fn unmap(queue: cl_command_queue, buffer: cl_mem, address: *mut u8) -> Status {
    let unmap = unsafe { function!(clEnqueueUnmapMemObject_t) };
    check(unsafe { unmap(queue, buffer, address.cast(), 0, ptr::null(), ptr::null_mut()) })?;
    unsafe { finish(queue) }
}

pub unsafe fn enqueue_svm_copy(
    queue: cl_command_queue,
    (source, destination): (*const u8, *mut u8),
    bytes: usize,
    after: &[cl_event],
) -> Status<cl_event> {
    let (copy, (waits, after)) = (unsafe { function!(clEnqueueSVMMemcpy_t) }, wait_list(after));
    enqueued(|event| unsafe {
        copy(queue, CL_NON_BLOCKING, destination.cast(), source.cast(), bytes, waits, after, event)
    })
}

/// In one dimension.
pub unsafe fn enqueue_kernel(
    queue: cl_command_queue,
    kernel: cl_kernel,
    (items, group_size): (usize, usize),
    after: &[cl_event],
) -> Status<cl_event> {
    let (launch, (waits, after)) = (unsafe { function!(clEnqueueNDRangeKernel_t) }, wait_list(after));
    enqueued(|event| unsafe {
        launch(queue, kernel, 1, ptr::null(), &items, &group_size, waits, after, event)
    })
}

/// It waits for everything before it, even in an out-of-order queue.
pub unsafe fn enqueue_marker(queue: cl_command_queue) -> Status<cl_event> {
    let enqueue = unsafe { function!(clEnqueueMarkerWithWaitList_t) };
    enqueued(|event| unsafe { enqueue(queue, 0, ptr::null(), event) })
}

pub unsafe fn enqueue_barrier(queue: cl_command_queue, after: &[cl_event]) -> Status {
    let (waits, after) = wait_list(after);
    check(unsafe { function!(clEnqueueBarrierWithWaitList_t)(queue, waits, after, ptr::null_mut()) })
}

/// The name of a code that these functions can give.
pub fn name_of(code: cl_int) -> Option<&'static str> {
    macro_rules! among {
        ($($name:ident)*) => {
            match code { $($name => Some(stringify!($name)),)* _ => None }
        };
    }
    among! {
        CL_DEVICE_NOT_FOUND CL_DEVICE_NOT_AVAILABLE CL_COMPILER_NOT_AVAILABLE CL_MEM_OBJECT_ALLOCATION_FAILURE
        CL_OUT_OF_RESOURCES CL_OUT_OF_HOST_MEMORY CL_MEM_COPY_OVERLAP CL_BUILD_PROGRAM_FAILURE CL_MAP_FAILURE
        CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST CL_INVALID_VALUE CL_INVALID_PLATFORM CL_INVALID_DEVICE
        CL_INVALID_CONTEXT CL_INVALID_COMMAND_QUEUE CL_INVALID_HOST_PTR CL_INVALID_BUILD_OPTIONS CL_INVALID_KERNEL_NAME
        CL_INVALID_ARG_VALUE CL_INVALID_ARG_SIZE CL_INVALID_WORK_GROUP_SIZE CL_INVALID_EVENT_WAIT_LIST CL_INVALID_EVENT
        CL_INVALID_OPERATION CL_INVALID_BUFFER_SIZE
    }
}
