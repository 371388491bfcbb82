//! What an application does with CUDA, in the primary context of the first GPU.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each is a few calls of the driver, as its manual has them"
)]

use std::ffi::{CStr, c_void};
use std::mem::{MaybeUninit, zeroed};
use std::ptr::null_mut;

use cudarc::driver::sys::*;
use oxccl::cuda::Stream;

/// The least that virtual memory is mapped in.
pub const PAGE: usize = 2 << 20;

/// `set` writes its second argument to one word.
const KERNEL: &CStr = c".version 6.3
.target sm_70
.address_size 64
.visible .entry set(.param .u64 place, .param .u32 value) {
    .reg .b64 a; .reg .b32 v;
    ld.param.u64 a, [place]; ld.param.u32 v, [value]; st.global.u32 [a], v;
    ret;
}";

fn get<T>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut result = MaybeUninit::zeroed();
    call(result.as_mut_ptr()).result().unwrap();
    unsafe { result.assume_init() }
}

fn enter() {
    super::gpu();
    unsafe { cuCtxSetCurrent(get(|context| cuDevicePrimaryCtxRetain(context, 0))) }.result().unwrap();
}

pub fn synchronise() {
    enter();
    unsafe { cuCtxSynchronize() }.result().unwrap();
}

pub fn from_pool(bytes: usize) -> *mut u8 {
    enter();
    let (stream, address);
    unsafe {
        stream = get(|stream| cuStreamCreate(stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32));
        address = get(|address| cuMemAllocAsync(address, bytes, stream));
        cuStreamSynchronize(stream).result().unwrap();
    }
    address as _
}

/// One range of `pieces` allocations, as PyTorch's expandable segments are.
pub fn virtual_memory(pages_a_piece: usize, pieces: usize, is_exportable: bool) -> *mut u8 {
    enter();
    let bytes = pages_a_piece * PAGE;
    unsafe {
        let start = get(|start| cuMemAddressReserve(start, pieces * bytes, 0, 0, 0));
        let (mut properties, mut access): (CUmemAllocationProp, CUmemAccessDesc) = (zeroed(), zeroed());
        properties.type_ = CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED;
        properties.location.type_ = CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE;
        if is_exportable {
            properties.requestedHandleTypes =
                CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
        }
        for piece in 0..pieces {
            let memory = get(|memory| cuMemCreate(memory, bytes, &properties, 0));
            cuMemMap(start + (piece * bytes) as u64, bytes, 0, memory, 0).result().unwrap();
        }
        (access.location, access.flags) =
            (properties.location, CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
        cuMemSetAccess(start, pieces * bytes, &access, 1).result().unwrap();
        start as _
    }
}

#[derive(Clone, Copy)]
pub struct Kernel(CUfunction);

impl Kernel {
    pub fn load() -> Self {
        enter();
        unsafe {
            let module = get(|module| cuModuleLoadData(module, KERNEL.as_ptr().cast()));
            Self(get(|kernel| cuModuleGetFunction(kernel, module, c"set".as_ptr())))
        }
    }

    pub fn set(self, stream: &Stream, mut place: *mut u8, mut value: u32) {
        let mut arguments = [(&raw mut place).cast::<c_void>(), (&raw mut value).cast()];
        let (stream, arguments) = (stream.raw().cast(), arguments.as_mut_ptr());
        unsafe { cuLaunchKernel(self.0, 1, 1, 1, 1, 1, 1, 0, stream, arguments, null_mut()) }
            .result()
            .unwrap();
    }
}

/// Waits for the stream, as a copy to ordinary memory does.
pub fn fetch(stream: &Stream, place: *mut u8) -> u32 {
    enter();
    get(|value: *mut u32| unsafe { cuMemcpyDtoHAsync_v2(value.cast(), place as u64, 4, stream.raw().cast()) })
}

/// Captures what `body` gives the stream, and fails if that has ruined the graph.
pub fn capture(stream: &Stream, body: impl FnOnce()) {
    enter();
    let stream = stream.raw().cast();
    unsafe { cuStreamBeginCapture_v2(stream, CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL) }
        .result()
        .unwrap();
    body();
    get(|graph| unsafe { cuStreamEndCapture(stream, graph) });
}

pub fn ipc_handle(address: *mut u8) -> [u8; 64] {
    enter();
    bytemuck::cast(get(|handle| unsafe { cuIpcGetMemHandle(handle, address as u64) }).reserved)
}

pub fn open_ipc_handle(handle: [u8; 64]) -> *mut u8 {
    enter();
    let handle = CUipcMemHandle { reserved: bytemuck::cast(handle) };
    get(|address| unsafe { cuIpcOpenMemHandle_v2(address, handle, 1) }) as _
}
