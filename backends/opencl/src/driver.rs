//! OpenCL as a [`Driver`].

use std::ptr;
use std::sync::{Arc, OnceLock};

use crate::scheduler::{Arithmetic, Driver, Engines, Location, Module};
use opencl_sys::{cl_context, cl_device_id};
use oxccl_backend::{DeviceMemory, Identity, MemoryKind, Region, Result};

use crate::api::{create_context, release_context, release_device, retain_context, retain_device};
use crate::engines::Queues;
use crate::handle::{Handle, StatusExt};
use crate::memory::Memory;
use crate::properties::Properties;

pub struct OpenCl {
    pub properties: Properties,
    device: Handle,
    /// A context of our own takes time and device memory, so it is made when it is first needed.
    memory: OnceLock<Result<Arc<Memory>>>,
}

/// # Safety
/// `device` is alive.
unsafe fn retain(device: cl_device_id) -> Result<Handle> {
    // SAFETY: guaranteed by the caller, and the new reference is ours.
    unsafe {
        retain_device(device).context("clRetainDevice")?;
        Ok(Handle::new(device, release_device))
    }
}

impl OpenCl {
    /// # Safety
    /// `device` is alive. So is `context` if there is one, and `device` belongs to it.
    pub unsafe fn new(context: Option<cl_context>, device: cl_device_id) -> Result<Self> {
        // SAFETY: guaranteed by the caller, and the new reference is ours.
        unsafe {
            let (device, properties) = (retain(device)?, Properties::of(device)?);
            let mut memory = OnceLock::new();
            if let Some(context) = context {
                retain_context(context).context("clRetainContext")?;
                let context = Handle::new(context, release_context);
                memory = Ok(Memory::new(context, retain(device.raw())?, &properties)?).into();
            }
            Ok(Self { properties, device, memory })
        }
    }

    pub fn id(&self) -> cl_device_id {
        self.device.raw()
    }

    pub fn is_in(&self, context: cl_context) -> bool {
        matches!(self.memory.get(), Some(Ok(memory)) if memory.context() == context)
    }

    pub fn memory(&self) -> Result<&Arc<Memory>> {
        let memory = self.memory.get_or_init(|| {
            // SAFETY: the device is alive, and the context is ours and is made for it.
            unsafe {
                let context = create_context(self.id()).context("clCreateContext")?;
                Memory::new(Handle::new(context, release_context), retain(self.id())?, &self.properties)
            }
        });
        memory.as_ref().map_err(Clone::clone)
    }
}

// SAFETY: regions are the context's own, and no two devices share an identity.
unsafe impl DeviceMemory for OpenCl {
    fn name(&self) -> &str {
        &self.properties.name
    }

    fn identity(&self) -> Identity {
        // One for each device, not each context: OpenCL does not promise that a context's devices can use
        // each other's memory.
        Identity::new(*b"opencl\0\0", ptr::from_ref(self).addr() as u64)
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        self.memory()?.allocate(kind, bytes)
    }

    unsafe fn pin(&self, address: *mut u8, bytes: usize) -> Option<Region> {
        // SAFETY: guaranteed by the caller.
        Some(unsafe { self.memory().ok()?.pin(address, bytes) })
    }
}

// SAFETY: the context's memory says where an address lies.
unsafe impl Driver for OpenCl {
    fn arithmetic(&self) -> Arithmetic {
        self.properties.arithmetic
    }

    fn location_of(&self, address: *const u8) -> Location {
        self.memory().map_or(Location::Unknown, |memory| memory.location_of(address))
    }

    fn start(&self, arithmetic: Arithmetic) -> Result<Box<dyn Engines>> {
        Ok(Box::new(Queues::new(self.memory()?, &self.properties, Module::all(arithmetic))?))
    }
}
