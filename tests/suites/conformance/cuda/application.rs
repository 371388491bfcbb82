//! What an application does with CUDA, in the primary context of the first GPU.

#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each is a few calls of the driver, as its manual has them"
)]

use std::ffi::{CStr, c_void};
use std::mem::{MaybeUninit, zeroed};
use std::ptr::null_mut;
use std::sync::LazyLock;
use std::time::Duration;

pub use cudarc::driver::sys::CUstreamCaptureMode as Capture;
use cudarc::driver::sys::*;
use oxccl::cuda::Stream;

use oxccl_tests::conformance::user_stream::Copy;

/// The least that virtual memory is mapped in.
pub const PAGE: usize = 2 << 20;

/// `set` writes its second argument to one word, and `pause` takes that many nanoseconds.
const KERNELS: &CStr = c".version 6.3
.target sm_70
.address_size 64
.visible .entry set(.param .u64 place, .param .u32 value) {
    .reg .b64 a; .reg .b32 v;
    ld.param.u64 a, [place]; ld.param.u32 v, [value]; st.global.u32 [a], v;
    ret;
}
.visible .entry pause(.param .u64 unused, .param .u32 nanoseconds) {
    .reg .b64 now, end; .reg .pred is_early;
    ld.param.u32 end, [nanoseconds]; mov.u64 now, %globaltimer; add.u64 end, end, now;
again:
    mov.u64 now, %globaltimer; setp.lt.u64 is_early, now, end; @is_early bra again;
    ret;
}
.visible .entry copy(.param .u64 from, .param .u64 to, .param .u64 bytes) {
    .reg .b64 source, destination, end, at, address; .reg .b32 thread, block, byte; .reg .pred is_done;
    ld.param.u64 source, [from]; ld.param.u64 destination, [to]; ld.param.u64 end, [bytes];
    mov.u32 thread, %tid.x; mov.u32 block, %ctaid.x; mad.lo.u32 thread, block, 256, thread; cvt.u64.u32 at, thread;
    setp.ge.u64 is_done, at, end; @is_done ret;
    add.u64 address, source, at; ld.global.u8 byte, [address];
    add.u64 address, destination, at; st.global.u8 [address], byte;
    ret;
}";

fn get<T>(call: impl FnOnce(*mut T) -> CUresult) -> T {
    let mut result = MaybeUninit::zeroed();
    call(result.as_mut_ptr()).result().unwrap();
    unsafe { result.assume_init() }
}

fn enter() {
    static CONTEXT: LazyLock<usize> = LazyLock::new(|| {
        super::gpu();
        get(|context| unsafe { cuDevicePrimaryCtxRetain(context, 0) }) as usize
    });
    unsafe { cuCtxSetCurrent(*CONTEXT as _) }.result().unwrap();
}

pub fn synchronise() {
    enter();
    unsafe { cuCtxSynchronize() }.result().unwrap();
}

pub fn free_bytes() -> usize {
    enter();
    get(|free| unsafe { cuMemGetInfo_v2(free, &mut 0) })
}

pub fn new_stream() -> usize {
    enter();
    get(|stream| unsafe { cuStreamCreate(stream, CUstream_flags::CU_STREAM_NON_BLOCKING as u32) }) as usize
}

pub fn is_idle(stream: &Stream) -> bool {
    enter();
    let status = unsafe { cuStreamQuery(stream.raw().cast()) };
    status != CUresult::CUDA_ERROR_NOT_READY && status.result().map(|()| true).unwrap()
}

pub fn copy(stream: &Stream, (from, to, bytes): Copy) {
    enter();
    unsafe { cuMemcpyAsync(to as u64, from as u64, bytes, stream.raw().cast()) }.result().unwrap();
}

/// Makes later work in `stream` wait for what `other` has now.
pub fn wait_for(stream: &Stream, other: &Stream) {
    enter();
    let event = get(|event| unsafe { cuEventCreate(event, CUevent_flags::CU_EVENT_DISABLE_TIMING as u32) });
    unsafe { cuEventRecord(event, other.raw().cast()) }.result().unwrap();
    unsafe { cuStreamWaitEvent(stream.raw().cast(), event, 0) }.result().unwrap();
}

pub fn from_pool(bytes: usize) -> *mut u8 {
    let stream = new_stream() as CUstream;
    let address = get(|address| unsafe { cuMemAllocAsync(address, bytes, stream) });
    unsafe { cuStreamSynchronize(stream) }.result().unwrap();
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
pub struct Kernels {
    set: usize,
    pause: usize,
    copy: usize,
}

impl Kernels {
    /// It may wait for the kernels that are running.
    pub fn load() -> Self {
        enter();
        let module = get(|module| unsafe { cuModuleLoadData(module, KERNELS.as_ptr().cast()) });
        let find = |name: &CStr| get(|kernel| unsafe { cuModuleGetFunction(kernel, module, name.as_ptr()) });
        Self { set: find(c"set") as usize, pause: find(c"pause") as usize, copy: find(c"copy") as usize }
    }

    /// Those that the process has loaded once.
    pub fn loaded() -> Self {
        static LOADED: LazyLock<Kernels> = LazyLock::new(Kernels::load);
        *LOADED
    }

    pub fn set(self, stream: &Stream, place: *mut u8, value: u32) {
        launch(self.set, stream, place, value);
    }

    pub fn copy(self, stream: &Stream, (mut from, mut to, mut bytes): Copy) {
        enter();
        let mut arguments = [(&raw mut from).cast::<c_void>(), (&raw mut to).cast(), (&raw mut bytes).cast()];
        let (blocks, stream) = (bytes.div_ceil(256).max(1) as u32, stream.raw().cast());
        unsafe {
            cuLaunchKernel(
                self.copy as _,
                blocks,
                1,
                1,
                256,
                1,
                1,
                0,
                stream,
                arguments.as_mut_ptr(),
                null_mut(),
            )
        }
        .result()
        .unwrap();
    }

    pub fn pause(self, stream: &Stream, time: Duration) {
        launch(self.pause, stream, null_mut(), time.as_nanos() as u32);
    }
}

fn launch(kernel: usize, stream: &Stream, mut address: *mut u8, mut number: u32) {
    enter();
    let mut arguments = [(&raw mut address).cast::<c_void>(), (&raw mut number).cast()];
    let (stream, arguments) = (stream.raw().cast(), arguments.as_mut_ptr());
    unsafe { cuLaunchKernel(kernel as _, 1, 1, 1, 1, 1, 1, 0, stream, arguments, null_mut()) }
        .result()
        .unwrap();
}

/// Waits for the stream, as a copy to ordinary memory does.
pub fn fetch(stream: &Stream, place: *mut u8) -> u32 {
    enter();
    get(|value: *mut u32| unsafe { cuMemcpyDtoHAsync_v2(value.cast(), place as u64, 4, stream.raw().cast()) })
}

pub struct Graph(CUgraphExec);

impl Graph {
    /// Of what `body` gives the stream. It fails if that has ruined the capture.
    pub fn capture(stream: &Stream, mode: Capture, body: impl FnOnce()) -> Self {
        enter();
        let stream = stream.raw().cast();
        unsafe { cuStreamBeginCapture_v2(stream, mode) }.result().unwrap();
        body();
        let graph = get(|graph| unsafe { cuStreamEndCapture(stream, graph) });
        let replayable = get(|replayable| unsafe { cuGraphInstantiateWithFlags(replayable, graph, 0) });
        // As PyTorch does, so nothing that a call needs may go with it.
        unsafe { cuGraphDestroy(graph) }.result().unwrap();
        Self(replayable)
    }

    pub fn replay(&self, stream: &Stream) {
        enter();
        unsafe { cuGraphLaunch(self.0, stream.raw().cast()) }.result().unwrap();
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        unsafe { cuGraphExecDestroy(self.0) }.result().unwrap();
    }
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
