//! One device in one context: what is known of it, and what its queues and streams share.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use oxccl_backend::{Result, error};
use oxccl_gpu::Arithmetic;

use crate::call::{Handle, check, lock, text};
use crate::ipc::{self, Uuid};
use crate::lane::Layout;
use crate::memory::Pinning;
use crate::supplies::{Event, Supplies};
use crate::sys::*;

/// How often a device with unfinished work is asked whether it has hung, which takes system calls.
const HEALTH_INTERVAL: Duration = Duration::from_millis(500);

pub struct Context {
    handle: Handle<_ze_context_handle_t>,
    device: Handle<_ze_device_handle_t>,
    pub driver: Handle<_ze_driver_handle_t>,
    pub name: String,
    pub uuid: Uuid,
    /// No other context or device in the process has it, even after this one has gone.
    pub number: u64,
    pub max_allocation: u64,
    pub arithmetic: Arithmetic,
    pub layout: Layout,
    pub pinning: Pinning,
    pub has_ipc: bool,
    /// The other devices whose memory this one can read.
    pub peers: OnceLock<Vec<Uuid>>,
    pub supplies: Mutex<Supplies>,
    last_health_check: Mutex<Instant>,
}

/// A device or a part of one, as its driver lists it.
#[derive(Clone, Copy)]
pub struct Found {
    pub driver: ze_driver_handle_t,
    pub device: ze_device_handle_t,
    pub is_part: bool,
}

/// Every device of every driver, each followed by its parts.
pub fn find_all() -> Result<Vec<Found>> {
    fn add(found: Found, all: &mut Vec<Found>) {
        all.push(found);
        // SAFETY: the driver has just listed the device.
        let parts = unsafe { list!(zeDeviceGetSubDevices(found.device), ptr::null_mut()) };
        for device in parts.unwrap_or_default() {
            add(Found { device, is_part: true, ..found }, all);
        }
    }
    let mut all = Vec::new();
    // SAFETY: the loader has been started, and has just listed each driver.
    unsafe {
        for driver in list!(zeDriverGet(), ptr::null_mut())? {
            // A driver whose hardware is absent must not hide the others.
            for device in list!(zeDeviceGet(driver), ptr::null_mut()).unwrap_or_default() {
                add(Found { driver, device, is_part: false }, &mut all);
            }
        }
    }
    Ok(all)
}

impl Found {
    pub fn properties(self) -> Result<ze_device_properties_t> {
        let empty =
            ze_device_properties_t { stype: ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, ..Default::default() };
        // SAFETY: a listed device lasts as long as the process.
        unsafe { get!(zeDeviceGetProperties(self.device), empty) }
    }

    fn arithmetic(self) -> Result<Arithmetic> {
        const IEEE: u32 =
            ZE_DEVICE_FP_FLAG_DENORM | ZE_DEVICE_FP_FLAG_INF_NAN | ZE_DEVICE_FP_FLAG_ROUND_TO_NEAREST;
        const DIVISION: u32 = ZE_DEVICE_FP_FLAG_ROUNDED_DIVIDE_SQRT;
        let stype = ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES;
        let empty = ze_device_module_properties_t { stype, ..Default::default() };
        // SAFETY: a listed device lasts as long as the process.
        let module = unsafe { get!(zeDeviceGetModuleProperties(self.device), empty)? };
        let has = |flags: u32, wanted: u32| flags & wanted == wanted;
        Ok(Arithmetic {
            f32: has(module.fp32flags, IEEE),
            f32_division: has(module.fp32flags, DIVISION),
            f64: has(module.flags, ZE_DEVICE_MODULE_FLAG_FP64) && has(module.fp64flags, IEEE | DIVISION),
        })
    }
}

impl Context {
    /// # Safety
    /// `handle` is a context that can use the device, and outlives the result.
    pub unsafe fn new(handle: ze_context_handle_t, found: Found) -> Result<Self> {
        static MADE: AtomicU64 = AtomicU64::new(0);
        let properties = found.properties()?;
        let name = text(&properties.name);
        let layout = Layout::of(found)?.ok_or_else(|| error!(Device, "{name} cannot run kernels"))?;
        Ok(Self {
            handle: Handle::new(handle),
            device: Handle::new(found.device),
            driver: Handle::new(found.driver),
            name,
            uuid: properties.uuid.id,
            number: MADE.fetch_add(1, Ordering::Relaxed),
            max_allocation: properties.maxMemAllocSize,
            arithmetic: found.arithmetic()?,
            layout,
            pinning: Pinning::of(found),
            has_ipc: ipc::is_possible(found),
            peers: OnceLock::new(),
            supplies: Mutex::new(Supplies::new(handle, found.device)),
            last_health_check: Mutex::new(Instant::now()),
        })
    }

    pub fn raw(&self) -> ze_context_handle_t {
        self.handle.raw()
    }

    pub fn device(&self) -> ze_device_handle_t {
        self.device.raw()
    }

    /// Whether `event` has been signalled. It fails if the device is lost.
    pub fn has_fired(&self, event: Event) -> Result<bool> {
        // SAFETY: events last as long as their context, and any thread may ask.
        match unsafe { status!(zeEventQueryStatus(event.raw())) } {
            ZE_RESULT_NOT_READY => self.check_health().map(|()| false),
            status => check("zeEventQueryStatus", status).map(|()| true),
        }
    }

    /// Intel's driver says for ever that the events of a hung device are not ready.
    fn check_health(&self) -> Result<()> {
        let mut last = lock(&self.last_health_check);
        if last.elapsed() < HEALTH_INTERVAL {
            return Ok(());
        }
        *last = Instant::now();
        drop(last);
        // SAFETY: any thread may ask.
        match unsafe { status!(zeDeviceGetStatus(self.device())) } {
            ZE_RESULT_ERROR_DEVICE_LOST => check("zeDeviceGetStatus", ZE_RESULT_ERROR_DEVICE_LOST),
            _ => Ok(()),
        }
    }
}
