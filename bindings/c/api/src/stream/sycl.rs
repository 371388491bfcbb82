//! SYCL's queues and devices, as those of the backend beneath them.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use oxccl::Result;
use oxccl::backend::{Device, Hold, Stream, error};
use oxccl_c_shared::call::Named;

use super::bridge::{self, Bridge, Native};
use super::native::{Backend, Gate, Remains, level_zero, opencl};

/// Each is kept, since it would otherwise compile its kernels again for every call.
fn backend_of(native: Native) -> Result<&'static dyn Backend> {
    static ADOPTED: Mutex<Vec<(Native, &dyn Backend)>> = Mutex::new(Vec::new());
    let mut adopted = ADOPTED.lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(&(_, backend)) = adopted.iter().find(|(known, _)| *known == native) {
        return Ok(backend);
    }
    let adopt = if native.is_level_zero { level_zero::adopt } else { opencl::adopt };
    // SAFETY: the bridge keeps the pair alive for ever.
    let backend = Box::leak(unsafe { adopt(native.context, native.device) }?);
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
    bridge::get()?.map_or(Ok(None), |bridge| device(|native| (bridge.device_at)(index, native)))
}

/// `None` unless it is SYCL's device or shared memory. A program that has only host memory needs no bridge.
pub fn device_of(address: *const u8) -> Result<Option<Arc<dyn Device>>> {
    let Ok(Some(bridge)) = bridge::get() else { return Ok(None) };
    device(|native| (bridge.device_of)(address, native))
}

/// # Safety
/// If the process has loaded SYCL, `queue` points to a `sycl::queue`.
pub unsafe fn open(queue: *mut c_void) -> Result<Named> {
    let bridge = bridge::get()?.ok_or_else(|| {
        error!(
            InvalidArgument,
            "stream must be NULL or come from an oxcclStreamFrom function: it cannot point to a sycl::queue, \
             because this program has not loaded libsycl"
        )
    })?;
    let (mut raw, mut identity, mut native) = (ptr::null_mut(), 0, Native::NONE);
    // SAFETY: by this function's own condition.
    unsafe { (bridge.open_queue)(queue, &mut raw, &mut identity, &mut native) }.checked()?;
    let copy = QueueCopy { bridge, raw };
    Ok(Named { identity, stream: Box::new(Queue { copy, backend: backend_of(native)? }) })
}

struct QueueCopy {
    bridge: &'static Bridge,
    raw: *mut c_void,
}

// SAFETY: any thread may use a SYCL queue.
unsafe impl Send for QueueCopy {}

impl Drop for QueueCopy {
    fn drop(&mut self) {
        // SAFETY: it is this one's own, and its holds do not need it.
        unsafe { (self.bridge.close_queue)(self.raw) }
    }
}

struct Queue {
    copy: QueueCopy,
    backend: &'static dyn Backend,
}

// SAFETY: the bridge marks the end of the queue, and makes later work wait for the gate.
unsafe impl Stream for Queue {
    fn device(&self) -> Arc<dyn Device> {
        self.backend.device()
    }

    fn hold(&self) -> Result<Box<dyn Hold>> {
        let (bridge, gate, mut raw) = (self.copy.bridge, self.backend.gate()?, ptr::null_mut());
        // SAFETY: the gate is an event of the queue's context.
        unsafe { (bridge.hold_queue)(self.copy.raw, gate.raw(), &mut raw) }.checked()?;
        Ok(Box::new(Stop { bridge, raw, gate: Some(gate) }))
    }
}

struct Stop {
    bridge: &'static Bridge,
    raw: *mut c_void,
    gate: Option<Box<dyn Gate>>,
}

// SAFETY: any thread may ask about a SYCL event, and the release is atomic.
unsafe impl Send for Stop {}
// SAFETY: as above.
unsafe impl Sync for Stop {}

// SAFETY: the bridge asks its mark, and the gate opens when this is dropped.
unsafe impl Hold for Stop {
    fn is_reached(&self) -> Result<bool> {
        let mut is_reached = false;
        // SAFETY: the bridge keeps the hold until it is released.
        unsafe { (self.bridge.is_reached)(self.raw, &mut is_reached) }.checked().map(|()| is_reached)
    }
}

impl Drop for Stop {
    fn drop(&mut self) {
        unsafe extern "C" fn free(remains: *mut c_void) {
            // SAFETY: the bridge hands back, once, what it was given below.
            drop(unsafe { Box::from_raw(remains.cast::<Remains>()) });
        }
        let remains = self.gate.take().and_then(Gate::open);
        let remains = remains.map_or(ptr::null_mut(), |remains| Box::into_raw(Box::new(remains)));
        // SAFETY: this is the last use of the hold.
        unsafe { (self.bridge.release)(self.raw, remains.cast(), free) }
    }
}
