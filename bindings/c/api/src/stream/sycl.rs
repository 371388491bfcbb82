//! SYCL's queues and devices, mapped to those of the backend beneath them.

#[cfg(feature = "level-zero")]
mod level_zero;
#[cfg(feature = "opencl")]
mod opencl;

use std::ffi::c_void;
use std::sync::{Arc, Mutex};

use oxccl::Result;
use oxccl::backend::{Device, error};
use oxccl::internal::lock;
use oxccl_c_shared::call::IdentifiedStream;

use super::bridge::{self, Bridge, Native, Owned};
use super::native::AnyStream;

/// A device beneath SYCL.
trait Backend: Sync {
    fn device(&self) -> Arc<dyn Device>;
    fn stream(&'static self, queue: Queue) -> Result<AnyStream>;
}

/// A copy of a `sycl::queue`.
#[cfg_attr(not(feature = "level-zero"), allow(dead_code))]
struct Queue {
    bridge: &'static Bridge,
    copy: Owned,
    id: u64,
}

/// # Safety
/// The context and the device stay alive for ever.
unsafe fn adopt(native: Native) -> Result<Box<dyn Backend>> {
    match native.is_level_zero {
        // SAFETY: guaranteed by the caller.
        #[cfg(feature = "level-zero")]
        true => unsafe { level_zero::adopt(native) },
        // SAFETY: as above.
        #[cfg(feature = "opencl")]
        false => unsafe { opencl::adopt(native) },
        #[cfg(not(all(feature = "level-zero", feature = "opencl")))]
        is_level_zero => super::native::not_built(if is_level_zero { "level-zero" } else { "opencl" }),
    }
}

/// The backend for a device. It is cached, or it would compile its kernels again for every call.
fn backend_of(native: Native) -> Result<&'static dyn Backend> {
    static ADOPTED: Mutex<Vec<(Native, &dyn Backend)>> = Mutex::new(Vec::new());
    let mut adopted = lock(&ADOPTED);
    if let Some(&(_, backend)) = adopted.iter().find(|(known, _)| *known == native) {
        return Ok(backend);
    }
    // SAFETY: the bridge keeps the pair alive for ever.
    let backend = Box::leak(unsafe { adopt(native) }?);
    adopted.push((native, backend));
    Ok(backend)
}

fn device(ask: impl FnOnce(&mut Native) -> bridge::Outcome) -> Result<Option<Arc<dyn Device>>> {
    let mut native = Native::NONE;
    ask(&mut native).checked()?;
    if native == Native::NONE { Ok(None) } else { Ok(Some(backend_of(native)?.device())) }
}

/// `None` in a process that does not use SYCL, or in which SYCL has no device.
pub fn device_at(index: u32) -> Result<Option<Arc<dyn Device>>> {
    bridge::get()?.map_or(Ok(None), |bridge| device(|native| (bridge.device_at)(index, false, native)))
}

/// Fails if every call on this device would: the bridge or a feature is missing, or the kernels do not
/// compile.
pub fn prepare(index: u32) -> Result<()> {
    let Some(bridge) = bridge::get()? else { return Ok(()) };
    let device = device(|native| (bridge.device_at)(index, true, native))?;
    device.as_deref().and_then(Device::gpu).map_or(Ok(()), |gpu| gpu.prepare().map(drop))
}

/// `None` unless it is SYCL's device or shared memory. A program that has only host memory needs no bridge.
pub fn device_of(address: *const u8) -> Result<Option<Arc<dyn Device>>> {
    let Ok(Some(bridge)) = bridge::get() else { return Ok(None) };
    device(|native| (bridge.device_of)(address, native))
}

/// # Safety
/// If the process has loaded SYCL, `queue` points to a `sycl::queue`.
pub unsafe fn open(queue: *mut c_void) -> Result<IdentifiedStream> {
    let bridge = bridge::get()?.ok_or_else(|| {
        error!(
            InvalidArgument,
            "stream must be NULL or come from an oxcclStreamFrom function: it cannot point to a sycl::queue, \
             because this program has not loaded libsycl"
        )
    })?;
    let (mut id, mut native) = (0, Native::NONE);
    // SAFETY: guaranteed by the caller.
    let copy = unsafe {
        Owned::new(bridge.close_queue, |raw| (bridge.open_queue)(queue, raw, &mut id, &mut native))?
    };
    // The id is a small number, so it cannot collide with the address of a native queue.
    Ok(IdentifiedStream {
        identity: id as usize,
        stream: backend_of(native)?.stream(Queue { bridge, copy, id })?.into(),
    })
}
