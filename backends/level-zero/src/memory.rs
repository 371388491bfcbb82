//! Allocating and pinning memory, and telling its kinds apart.

use std::ffi::{CStr, c_void};
use std::sync::Arc;
use std::{mem, ptr};

use oxccl_backend::{MemoryKind, Region, Result};
use oxccl_gpu::Place;

use crate::call::{Handle, text};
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
        }
    };
    Ok(owned(context, address?))
}

fn on_host(extension: *const c_void) -> ze_host_mem_alloc_desc_t {
    ze_host_mem_alloc_desc_t { stype: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, pNext: extension, flags: 0 }
}

fn owned(context: &Arc<Context>, address: *mut c_void) -> Region {
    let (context, memory) = (Arc::clone(context), Handle::new(address));
    // SAFETY: it is freed once, and no work uses a region that is dropped.
    Region::new(address.cast(), move || _ = unsafe { status!(zeMemFree(context.raw(), memory.raw())) })
}

/// How a driver pins memory that it did not allocate.
pub enum Pinning {
    /// The standard extension, after which kernels reach the memory too.
    Mapping,
    /// Intel's older one, which only serves copies.
    Import(zexDriverImportExternalPointer_t, zexDriverReleaseImportedPointer_t),
}

impl Pinning {
    pub fn of(Found { driver, .. }: Found) -> Self {
        let wanted = CStr::from_bytes_with_nul(ZE_EXTERNAL_MEMORY_MAPPING_EXT_NAME).map(CStr::to_bytes);
        let function = |name: &CStr| {
            // SAFETY: a listed driver lasts as long as the process.
            unsafe { get!(zeDriverGetExtensionFunctionAddress(driver, name.as_ptr())).unwrap_or_default() }
        };
        // SAFETY: as above. The functions have these types, and null is `None`.
        unsafe {
            let extensions = list!(zeDriverGetExtensionProperties(driver), Default::default());
            if extensions.iter().flatten().any(|extension| Ok(text(&extension.name).as_bytes()) == wanted) {
                return Self::Mapping;
            }
            Self::Import(
                mem::transmute::<*mut c_void, zexDriverImportExternalPointer_t>(function(
                    c"zexDriverImportExternalPointer",
                )),
                mem::transmute::<*mut c_void, zexDriverReleaseImportedPointer_t>(function(
                    c"zexDriverReleaseImportedPointer",
                )),
            )
        }
    }
}

/// # Safety
/// As for [`oxccl_backend::Device::pin`].
pub unsafe fn pin(context: &Arc<Context>, address: *mut u8, bytes: usize) -> Option<Region> {
    let (driver, memory) = (context.driver, Handle::new(address.cast::<c_void>()));
    match context.pinning {
        Pinning::Mapping => {
            let mapping = ze_external_memmap_sysmem_ext_desc_t {
                stype: ZE_STRUCTURE_TYPE_EXTERNAL_MEMMAP_SYSMEM_EXT_DESC,
                pNext: ptr::null(),
                pSystemMemory: memory.raw(),
                size: bytes as u64,
            };
            let description = on_host((&raw const mapping).cast());
            // SAFETY: the caller's promise is what the extension asks.
            let mapped = unsafe { get!(zeMemAllocHost(context.raw(), &description, bytes, ALIGNMENT)) };
            Some(owned(context, mapped.ok()?))
        }
        Pinning::Import(import, release) => {
            let (import, release) = import.zip(release)?;
            // SAFETY: the caller's promise, which lasts until the release.
            unsafe {
                (import(driver.raw(), memory.raw(), bytes) == ZE_RESULT_SUCCESS)
                    .then(|| Region::new(address, move || _ = release(driver.raw(), memory.raw())))
            }
        }
    }
}
