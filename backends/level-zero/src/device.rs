//! Listing devices, and adopting an application's.

use std::ffi::c_void;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, Weak};

use oxccl_backend::gpu::Kernel;
use oxccl_backend::{Result, error};

use crate::call::{self, lock};
use crate::context::{Context, Found, find_all};
use crate::gpu::Gpu;
use crate::sys::*;

/// A GPU in one Level Zero context. A process has one for each such pair, which clones share.
#[derive(Clone)]
pub struct Device {
    pub(crate) gpu: Arc<Gpu>,
}

/// [`Device::all`], as the core takes them.
pub fn devices() -> Result<Vec<Arc<dyn oxccl_backend::Device>>> {
    Ok(Device::all()?.iter().map(Device::shared).collect())
}

fn list() -> Result<Vec<Device>> {
    call::start()?;
    let description = ze_context_desc_t { stype: ZE_STRUCTURE_TYPE_CONTEXT_DESC, ..Default::default() };
    let mut devices = Vec::new();
    for found in find_all()? {
        if found.parent.is_none() && found.properties()?.type_ == ZE_DEVICE_TYPE_GPU {
            // SAFETY: the context can use all of its driver's devices, and is never destroyed.
            devices.push(unsafe {
                let context: ze_context_handle_t = get!(zeContextCreate(found.driver, &description))?;
                Device::adopt(context.cast(), found.device.cast())?
            });
        }
    }
    if devices.is_empty() { Err(call::no_gpu()) } else { Ok(devices) }
}

impl Device {
    /// The GPUs of this machine, each in a context that the library keeps until the process ends.
    ///
    /// # Errors
    /// If there is no loader, no driver or no GPU. The message says what to install.
    pub fn all() -> Result<Vec<Self>> {
        static LISTED: OnceLock<Result<Vec<Device>>> = OnceLock::new();
        LISTED.get_or_init(list).clone()
    }

    /// An application's `ze_device_handle_t`, which may be a sub-device, in its `ze_context_handle_t`.
    ///
    /// Kernels are compiled again once every use of the pair has ended, so keep the result.
    ///
    /// # Safety
    /// `context` can use `device`. It outlives the result and all that comes of it: streams, memory, and
    /// the communicators that have used either.
    pub unsafe fn adopt(context: *mut c_void, device: *mut c_void) -> Result<Self> {
        // Weak, since a later context may get the address of one that has been destroyed.
        static ADOPTED: Mutex<Vec<Weak<Gpu>>> = Mutex::new(Vec::new());
        if context.is_null() {
            return Err(error!(InvalidArgument, "the Level Zero context is null"));
        }
        call::start()?;
        let (context, device) = (context.cast(), device.cast());
        let mut adopted = lock(&ADOPTED);
        adopted.retain(|gpu| gpu.strong_count() > 0);
        let mut known = adopted.iter().filter_map(Weak::upgrade);
        if let Some(gpu) = known.find(|gpu| (gpu.context.raw(), gpu.context.device()) == (context, device)) {
            return Ok(Self { gpu });
        }
        // SAFETY: the caller's promise.
        let gpu = Gpu::new(unsafe { Context::new(context, find(device)?)? });
        adopted.push(Arc::downgrade(&gpu));
        Ok(Self { gpu })
    }

    /// What communicators and buffers take.
    pub fn shared(&self) -> Arc<dyn oxccl_backend::Device> {
        self.gpu.clone()
    }

    /// Its `ze_context_handle_t`.
    pub fn context(&self) -> *mut c_void {
        self.gpu.context.raw().cast()
    }

    /// Its `ze_device_handle_t`.
    pub fn id(&self) -> *mut c_void {
        self.gpu.context.device().cast()
    }

    /// A `ze_module_handle_t` and a `ze_kernel_handle_t` for a runtime that launches the library's kernels in
    /// queues of its own, as SYCL does. They last as long as the device, and each call makes a new kernel.
    #[doc(hidden)]
    pub fn export_kernel(&self, kernel: Kernel) -> Result<(*mut c_void, *mut c_void)> {
        self.gpu.kernels()?.export(kernel).map(|(module, kernel)| (module.cast(), kernel.cast()))
    }
}

fn find(device: ze_device_handle_t) -> Result<Found> {
    let found = find_all()?.into_iter().find(|found| found.device == device);
    found.ok_or_else(|| error!(InvalidArgument, "{device:p} is not a device that Level Zero lists"))
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.gpu.context.name)
    }
}
