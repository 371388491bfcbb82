//! Allocating and pinning memory, and telling its kinds apart.

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::{mem, ptr};

use oxccl_backend::{MemoryKind, Region, Result};
use oxccl_gpu::Place;

use crate::call::Handle;
use crate::context::{Context, Found};
use crate::sys::*;

const ALIGNMENT: usize = 128;

/// What the driver knows of the allocation at `address`, and whether it is for the context's own device.
pub fn describe(context: &Context, address: *const u8) -> Result<(ze_memory_allocation_properties_t, bool)> {
    let stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES;
    let mut properties = ze_memory_allocation_properties_t { stype, ..Default::default() };
    // SAFETY: any thread may ask about any address.
    let owner = unsafe { get!(zeMemGetAllocProperties(context.raw(), address.cast(), &mut properties))? };
    Ok((properties, owner.is_null() || owner == context.device()))
}

pub fn place_of(context: &Context, address: *const u8) -> Place {
    match describe(context, address).map(|(properties, is_own)| (properties.type_, is_own)) {
        Ok((ZE_MEMORY_TYPE_UNKNOWN, _)) => Place::Host,
        Ok((ZE_MEMORY_TYPE_HOST | ZE_MEMORY_TYPE_HOST_IMPORTED, _)) => Place::Pinned,
        Ok((ZE_MEMORY_TYPE_DEVICE | ZE_MEMORY_TYPE_SHARED, true)) => Place::Device,
        _ => Place::Elsewhere,
    }
}

pub fn allocate(context: &Arc<Context>, kind: MemoryKind, bytes: usize) -> Result<Region> {
    let relaxed = ze_relaxed_allocation_limits_exp_desc_t {
        stype: ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
        pNext: ptr::null(),
        flags: ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE,
    };
    // The usual limit is 4 GiB on some chips, whatever memory they have.
    let next = if bytes as u64 > context.max_allocation { (&raw const relaxed).cast() } else { ptr::null() };
    let stype = ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC;
    let on_device = ze_device_mem_alloc_desc_t { stype, pNext: next, ..Default::default() };
    let (raw, device, bytes) = (context.raw(), context.device(), bytes.max(1));
    // SAFETY: the descriptions outlive the calls, which any thread may make.
    let address = unsafe {
        match kind {
            MemoryKind::Device => get!(zeMemAllocDevice(raw, &on_device, bytes, ALIGNMENT, device)),
            MemoryKind::Shared => {
                get!(zeMemAllocShared(raw, &on_device, &on_host(ptr::null()), bytes, ALIGNMENT, device))
            }
            MemoryKind::Host => get!(zeMemAllocHost(raw, &on_host(next), bytes, ALIGNMENT)),
            _ => Err(kind.unsupported()),
        }
    };
    let (context, memory) = (Arc::clone(context), Handle::new(address?));
    // SAFETY: it is freed once, and no work uses a region that is dropped.
    let free = move || _ = unsafe { status!(zeMemFree(context.raw(), memory.raw())) };
    Ok(Region::new(memory.raw().cast(), free))
}

fn on_host(extension: *const c_void) -> ze_host_mem_alloc_desc_t {
    ze_host_mem_alloc_desc_t { stype: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, pNext: extension, flags: 0 }
}

/// Intel's functions that pin memory for all contexts. The standard extension does so for one only, but
/// several may copy through the same pages.
pub struct Pinning {
    import: zexDriverImportExternalPointer_t,
    release: zexDriverReleaseImportedPointer_t,
}

impl Pinning {
    pub fn of(Found { driver, .. }: Found) -> Self {
        // SAFETY: a listed driver lasts as long as the process. The functions have these types, in which
        // null is `None`.
        unsafe {
            let find = |name: &CStr| -> *mut c_void {
                get!(zeDriverGetExtensionFunctionAddress(driver, name.as_ptr())).unwrap_or_default()
            };
            Self {
                import: mem::transmute_copy(&find(c"zexDriverImportExternalPointer")),
                release: mem::transmute_copy(&find(c"zexDriverReleaseImportedPointer")),
            }
        }
    }
}

/// # Safety
/// As for [`oxccl_backend::DeviceMemory::pin`].
pub unsafe fn pin(context: &Context, address: *mut u8, bytes: usize) -> Option<Region> {
    let (import, release) = context.pinning.import.zip(context.pinning.release)?;
    let (driver, memory) = (context.driver, Handle::new(address.cast::<c_void>()));
    // SAFETY: the caller's promise, which lasts until the release.
    unsafe {
        (import(driver.raw(), memory.raw(), bytes) == ZE_RESULT_SUCCESS)
            .then(|| Region::new(address, move || _ = release(driver.raw(), memory.raw())))
    }
}
