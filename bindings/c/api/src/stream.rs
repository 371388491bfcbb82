//! Resolving C's `void *stream`, device indices and pointers to streams and devices.

mod bridge;
mod native;
mod sycl;

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use oxccl::Result;
use oxccl::backend::gpu::KernelQueue;
use oxccl::backend::{Device, Hold, Marker, Stream};
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::call::IdentifiedStream;
use oxccl_c_shared::table::{Handle, Object, Ref, Table};

use crate::status::Status;

/// A stream, queue or list of CUDA, OpenCL or Level Zero, behind a handle.
struct Wrapped(IdentifiedStream);

impl Object for Wrapped {
    const NAME: &str = "stream";
    const TAG: u64 = 0xcb << 48;
}

/// A call's reference to a wrapped stream, which keeps it alive if its handle is destroyed.
struct StreamRef(Ref<Wrapped>);

// SAFETY: the stream inside promises the same.
unsafe impl Stream for StreamRef {
    fn device(&self) -> Arc<dyn Device> {
        self.0.0.stream.device()
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        self.0.0.stream.hold()
    }

    fn kernels(&self) -> Option<&dyn KernelQueue> {
        self.0.0.stream.kernels()
    }

    fn record(&self) -> Result<Option<Marker>> {
        self.0.0.stream.record()
    }

    fn wait_for(&self, marker: &Marker) -> Result<bool> {
        self.0.0.stream.wait_for(marker)
    }
}

static STREAMS: Table<Wrapped, 4096> = Table::new();

/// # Safety
/// `stream` is not null, and is what the header asks for.
pub unsafe fn decode(stream: *mut c_void) -> Result<IdentifiedStream> {
    let handle = Handle(stream.addr() as u64);
    // A handle's tag tells it from a `sycl::queue *`: Linux maps such high addresses only on request.
    if (handle.0 ^ Wrapped::TAG) >> Wrapped::TAG.trailing_zeros() != 0 {
        // SAFETY: guaranteed by the caller.
        return unsafe { sycl::open(stream) };
    }
    let wrapped = STREAMS.get(handle)?;
    let identity = wrapped.0.identity;
    Ok(IdentifiedStream { identity, stream: std::sync::Arc::new(StreamRef(wrapped)) })
}

/// The device on which `onecclMemAlloc` allocates after `onecclSetDevice(index)`, or `None` for the host.
pub fn chosen_device(index: c_int) -> Result<Option<Arc<dyn Device>>> {
    sycl::device_at(index as u32)
}

/// Reports now any error that would fail every call on a SYCL device, since PyTorch checks only the results
/// of set-up.
pub fn prepare(index: Option<c_int>) -> Result<()> {
    index.map_or(Ok(()), |index| sycl::prepare(index as u32))
}

/// The device of a buffer that is registered as a window, or `None` for the host.
pub fn device_of(address: *const u8) -> Result<Option<Arc<dyn Device>>> {
    let owner = STREAMS
        .iter()
        .map(|stream| StreamRef(stream).device())
        .find(|device| !device.is_host_memory(address));
    Ok(sycl::device_of(address)?.or(owner))
}

fn publish(function: &str, made: Out<Handle>, adopt: &dyn Fn() -> Result<IdentifiedStream>) -> Status {
    boundary(function, || {
        let out = made.cleared("stream", Handle::NULL)?;
        STREAMS.insert(Wrapped(adopt()?)).map(|handle| out.set(handle))
    })
}

/// For a `queue` whose address is its identity.
fn create(
    function: &str,
    made: Out<Handle>,
    queue: *mut c_void,
    adopt: &dyn Fn() -> Result<native::AnyStream>,
) -> Status {
    publish(function, made, &|| Ok(IdentifiedStream { identity: queue.addr(), stream: adopt()?.into() }))
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclStreamFromCuda(made: Out<Handle>, stream: *mut c_void) -> Status {
    // SAFETY: the header asks for a stream that outlives the handle.
    publish("oxcclStreamFromCuda", made, &|| unsafe { native::cuda_stream(stream) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclStreamFromOpenCL(made: Out<Handle>, queue: *mut c_void) -> Status {
    // SAFETY: the header asks for a live queue.
    create("oxcclStreamFromOpenCL", made, queue, &|| unsafe { native::opencl_stream(queue) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclStreamFromLevelZeroList(
    made: Out<Handle>,
    context: *mut c_void,
    device: *mut c_void,
    list: *mut c_void,
) -> Status {
    // SAFETY: the header asks for what this needs.
    let adopt = || unsafe { native::level_zero_stream(context, device, list, None) };
    create("oxcclStreamFromLevelZeroList", made, list, &adopt)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclStreamFromLevelZeroQueue(
    made: Out<Handle>,
    context: *mut c_void,
    device: *mut c_void,
    queue: *mut c_void,
    ordinal: u32,
) -> Status {
    // SAFETY: the header asks for what this needs.
    let adopt = || unsafe { native::level_zero_stream(context, device, queue, Some(ordinal)) };
    create("oxcclStreamFromLevelZeroQueue", made, queue, &adopt)
}

#[unsafe(no_mangle)]
extern "C" fn oxcclStreamDestroy(stream: Handle) -> Status {
    boundary("oxcclStreamDestroy", || STREAMS.get(stream)?.close())
}
