//! A device in a context, and its memory.

use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use crate::scheduler::Location;
use opencl_sys::{
    CL_INVALID_BUFFER_SIZE, CL_MEM_ALLOC_HOST_PTR, CL_MEM_OBJECT_ALLOCATION_FAILURE, CL_MEM_READ_WRITE,
    CL_MEM_SVM_FINE_GRAIN_BUFFER, CL_MEM_USE_HOST_PTR, CL_OUT_OF_RESOURCES, cl_context, cl_device_id,
    cl_mem_flags, cl_uint,
};
use oxccl_backend::{MemoryKind, Region, Result, error};

use crate::api::{self, Status};
use crate::handle::{Handle, StatusExt};
use crate::properties::Properties;
use crate::usm::Usm;

/// The most that OpenCL promises to accept.
const ALIGNMENT: cl_uint = 128;

/// The memory of a device in a context. Its regions keep it alive.
pub struct Memory {
    /// A queue used only to map buffers, so that a mapping waits for no other work.
    queue: Handle,
    context: Handle,
    device: Handle,
    usm: Option<Usm>,
    has_fine_grained_svm: bool,
    /// Our own regions, in the order of their addresses. OpenCL cannot be asked whether an address is SVM.
    known: Mutex<Vec<(Range<usize>, Location)>>,
}

impl Memory {
    /// # Safety
    /// `device` belongs to `context`.
    pub unsafe fn new(context: Handle, device: Handle, properties: &Properties) -> Result<Arc<Self>> {
        // SAFETY: guaranteed by the caller.
        let queue = unsafe { Handle::queue(context.raw(), device.raw()) }?;
        let Properties { usm, has_fine_grained_svm, .. } = *properties;
        Ok(Arc::new(Self { queue, context, device, usm, has_fine_grained_svm, known: Mutex::default() }))
    }

    pub fn context(&self) -> cl_context {
        self.context.raw()
    }

    pub fn device(&self) -> cl_device_id {
        self.device.raw()
    }

    /// A new in-order queue on the device.
    pub fn new_queue(&self) -> Result<Handle> {
        // SAFETY: the device belongs to the context.
        unsafe { Handle::queue(self.context(), self.device()) }
    }

    pub fn location_of(&self, address: *const u8) -> Location {
        let known = self.known();
        let index = known.partition_point(|(range, _)| range.end <= address.addr());
        if let Some((_, location)) = known.get(index).filter(|(range, _)| range.contains(&address.addr())) {
            return *location;
        }
        drop(known);
        // SAFETY: both handles are alive, and any address may be asked about.
        let location =
            self.usm.and_then(|usm| unsafe { usm.location_of((self.context(), self.device()), address) });
        // The application's SVM looks like any other address, and only copies are sure to reach both.
        location.unwrap_or(Location::Unknown)
    }

    pub fn allocate(self: &Arc<Self>, kind: MemoryKind, bytes: usize) -> Result<Region> {
        if !matches!(kind, MemoryKind::Device | MemoryKind::Shared | MemoryKind::Host) {
            return Err(kind.unsupported());
        }
        let bytes = bytes.max(1);
        let region = match (self.usm, kind) {
            (Some(usm), _) => self.allocate_usm(usm, kind, bytes),
            (None, MemoryKind::Device) => self.allocate_svm(0, bytes),
            (None, MemoryKind::Shared) if self.has_fine_grained_svm => {
                self.allocate_svm(CL_MEM_SVM_FINE_GRAIN_BUFFER, bytes)
            }
            (None, _) => self.allocate_mapped(bytes),
        };
        match region {
            Err(0 | CL_INVALID_BUFFER_SIZE | CL_MEM_OBJECT_ALLOCATION_FAILURE | CL_OUT_OF_RESOURCES) => {
                Err(error!(OutOfMemory, "OpenCL cannot allocate {bytes} bytes"))
            }
            region => region.context("allocating through OpenCL"),
        }
    }

    /// # Safety
    /// As for `DeviceMemory::pin`.
    pub unsafe fn pin(self: &Arc<Self>, address: *mut u8, bytes: usize) -> Region {
        // NVIDIA's driver pins the memory of such a buffer, and then knows it by its address in any copy.
        // SAFETY: the buffer goes before the memory does. No command uses it, so it is never written back.
        let buffer = self.usm.is_none().then(|| unsafe { self.buffer(CL_MEM_USE_HOST_PTR, address, bytes) });
        self.remember(address, bytes, Location::Host, |_, _| drop(buffer))
    }

    fn allocate_usm(self: &Arc<Self>, usm: Usm, kind: MemoryKind, bytes: usize) -> Status<Region> {
        // SAFETY: the device belongs to the context.
        let address = unsafe { usm.allocate((self.context(), self.device()), kind, bytes, ALIGNMENT) }?;
        let location = if kind == MemoryKind::Host { Location::Pinned } else { Location::Device };
        // SAFETY: no work uses a region that is dropped.
        let free = move |memory: &Self, address| unsafe { usm.free(memory.context(), address) };
        Ok(self.remember(address, bytes, location, free))
    }

    fn allocate_svm(self: &Arc<Self>, flags: cl_mem_flags, bytes: usize) -> Status<Region> {
        // NVIDIA's driver often fails an allocation while another thread allocates or frees.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _guard = ONE_AT_A_TIME.lock();
        // SAFETY: the context is alive.
        let address = unsafe { api::svm_alloc(self.context(), CL_MEM_READ_WRITE | flags, bytes, ALIGNMENT) }?;
        let free = |memory: &Self, address: *mut u8| {
            let _guard = ONE_AT_A_TIME.lock();
            // SAFETY: no work uses a region that is dropped.
            _ = unsafe { api::svm_free(memory.context(), address) };
        };
        Ok(self.remember(address, bytes, Location::Device, free))
    }

    /// # Safety
    /// As for `clCreateBuffer`.
    unsafe fn buffer(&self, flags: cl_mem_flags, host: *mut u8, bytes: usize) -> Status<Handle> {
        // SAFETY: the caller vouches for the arguments, and the new reference is ours.
        unsafe {
            let buffer = api::create_buffer(self.context(), CL_MEM_READ_WRITE | flags, bytes, host)?;
            Ok(Handle::new(buffer, api::release_buffer))
        }
    }

    /// A buffer that stays mapped, which is how drivers without USM are asked for pinned memory.
    fn allocate_mapped(self: &Arc<Self>, bytes: usize) -> Status<Region> {
        // SAFETY: the driver provides the memory, and the queue is alive.
        let (address, buffer) = unsafe {
            let buffer = self.buffer(CL_MEM_ALLOC_HOST_PTR, ptr::null_mut(), bytes)?;
            (api::map(self.queue.raw(), buffer.raw(), bytes)?, buffer)
        };
        let unmap = move |memory: &Self, address| {
            // SAFETY: that is the mapping, and no work uses a region that is dropped.
            _ = unsafe { api::unmap(memory.queue.raw(), buffer.raw(), address) }
        };
        Ok(self.remember(address, bytes, Location::Host, unmap))
    }

    /// A region that is recorded as being at `location`. Dropping it removes the record, and calls `release`.
    fn remember(
        self: &Arc<Self>,
        address: *mut u8,
        bytes: usize,
        location: Location,
        release: impl FnOnce(&Self, *mut u8) + Send + Sync + 'static,
    ) -> Region {
        let start = address.expose_provenance();
        let position =
            move |known: &[(Range<usize>, Location)]| known.partition_point(|(range, _)| range.start < start);
        let mut known = self.known();
        let index = position(&known);
        known.insert(index, (start..start + bytes, location));
        let memory = Arc::clone(self);
        Region::new(address, move || {
            let mut known = memory.known();
            let index = position(&known);
            known.remove(index);
            drop(known);
            release(&memory, ptr::with_exposed_provenance_mut(start));
        })
    }

    fn known(&self) -> MutexGuard<'_, Vec<(Range<usize>, Location)>> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
