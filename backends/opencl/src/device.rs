//! The machine's devices, and those that an application passes in.

use std::ffi::c_void;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::scheduler::{Arithmetic, Gpu};
use opencl_sys::CL_PLATFORM_NOT_FOUND_KHR;
use oxccl_backend::{Result, error};

use crate::api;
use crate::driver::OpenCl;
use crate::handle::StatusExt;

/// How many adopted devices are kept, with their contexts and kernels, while nothing else uses them.
const MAX_IDLE: usize = 16;

static KNOWN: Mutex<Known> = Mutex::new(Known { listed: Vec::new(), adopted: Vec::new() });

struct Known {
    listed: Vec<Device>,
    /// Oldest first.
    adopted: Vec<Device>,
}

fn known() -> MutexGuard<'static, Known> {
    KNOWN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// [`Device::all`], as the core takes them.
pub fn devices() -> Result<Vec<Arc<dyn oxccl_backend::Device>>> {
    Ok(Device::all()?.iter().map(Device::shared).collect())
}

/// An OpenCL device in one context. Clones share it.
#[derive(Clone)]
pub struct Device {
    pub(crate) gpu: Arc<Gpu>,
    pub(crate) driver: Arc<OpenCl>,
}

impl Device {
    /// Every device that has USM or SVM, CPUs last, each in a context of the library's own. It fails if
    /// there is none.
    pub fn all() -> Result<Vec<Self>> {
        let mut known = known();
        if known.listed.is_empty() {
            known.listed = list()?;
        }
        Ok(known.listed.clone())
    }

    /// An application's `cl_device_id` in its `cl_context`. The same pair gives the same device.
    ///
    /// # Safety
    /// Both are alive, and the device belongs to the context.
    pub unsafe fn adopt(context: *mut c_void, device: *mut c_void) -> Result<Self> {
        let Known { listed, adopted } = &mut *known();
        let is_same = |known: &&Self| known.driver.id() == device && known.driver.is_in(context);
        if let Some(same) = adopted.iter().chain(&*listed).find(is_same) {
            return Ok(same.clone());
        }
        // SAFETY: guaranteed by the caller.
        let new = Self::new(unsafe { OpenCl::new(Some(context), device) }?);
        let is_idle = |known: &Self| Arc::strong_count(&known.gpu) == 1;
        if adopted.iter().filter(|known| is_idle(known)).count() >= MAX_IDLE
            && let Some(oldest) = adopted.iter().position(is_idle)
        {
            adopted.remove(oldest);
        }
        adopted.push(new.clone());
        Ok(new)
    }

    fn new(driver: OpenCl) -> Self {
        let driver = Arc::new(driver);
        Self { gpu: Arc::new(Gpu::new(driver.clone())), driver }
    }

    /// For tests: a copy that shares this device's memory, and leaves to the host the arithmetic that `limit`
    /// lacks.
    #[doc(hidden)]
    pub fn limited(&self, limit: Arithmetic) -> Self {
        Self { gpu: Arc::new(Gpu::limited(self.driver.clone(), limit)), driver: self.driver.clone() }
    }

    /// The device as the core takes it.
    pub fn shared(&self) -> Arc<dyn oxccl_backend::Device> {
        self.gpu.clone()
    }

    /// Its `cl_device_id`.
    pub fn id(&self) -> *mut c_void {
        self.driver.id()
    }

    /// Its `cl_context`, which lives as long as the device.
    pub fn context(&self) -> Result<*mut c_void> {
        Ok(self.driver.memory()?.context())
    }

    /// Whether its memory is USM, and not SVM.
    pub fn has_usm(&self) -> bool {
        self.driver.properties.usm.is_some()
    }

    /// For tests: whether its kernels are loaded from SPIR-V, and not from source.
    #[doc(hidden)]
    pub fn takes_spirv(&self) -> bool {
        self.driver.properties.takes_spirv
    }
}

fn list() -> Result<Vec<Device>> {
    let platforms = match api::platforms() {
        Err(CL_PLATFORM_NOT_FOUND_KHR) => Vec::new(),
        platforms => platforms.context("clGetPlatformIDs")?,
    };
    let (mut devices, mut cpus, mut refusal) = (Vec::new(), Vec::new(), None);
    for platform in platforms {
        // A driver for hardware that is not here must not hide the others.
        // SAFETY: platforms are always alive.
        for id in unsafe { api::devices(platform) }.unwrap_or_default() {
            // SAFETY: a platform's own devices are always alive.
            match unsafe { OpenCl::new(None, id) } {
                Ok(driver) if driver.properties.is_cpu => cpus.push(Device::new(driver)),
                Ok(driver) => devices.push(Device::new(driver)),
                Err(error) => refusal = Some(error),
            }
        }
    }
    devices.append(&mut cpus);
    if devices.is_empty() {
        return Err(refusal.unwrap_or_else(|| {
            error!(
                Device,
                "OpenCL finds no device: install the device's OpenCL driver (such as the package \
                 intel-opencl-icd), and check that /etc/OpenCL/vendors or OCL_ICD_VENDORS names it"
            )
        }));
    }
    Ok(devices)
}
