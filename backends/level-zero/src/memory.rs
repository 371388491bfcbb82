//! Allocating and pinning memory, and telling its kinds apart.

use std::ffi::c_void;
use std::ptr;

use oxccl_backend::{MemoryKind, Region, Result, error};

use crate::call::Handle;
use crate::context::Context;
use crate::sys::*;

pub const ALIGNMENT: usize = 128;

/// What the driver knows of the allocation at `address`, and whether it is on the host or the context's own card.
pub fn describe(context: &Context, address: *const u8) -> Result<(ze_memory_allocation_properties_t, bool)> {
    let stype = ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES;
    let mut properties = ze_memory_allocation_properties_t { stype, ..Default::default() };
    // SAFETY: any thread may ask about any address.
    let owner = unsafe { get!(zeMemGetAllocProperties(context.raw(), address.cast(), &mut properties))? };
    Ok((properties, owner.is_null() || context.shares_memory_with(owner)))
}

/// The start of the allocation at `address`, and how many of its bytes lie from `address` on.
pub fn extent(context: &Context, address: *const u8) -> Result<(*mut u8, usize)> {
    let mut start = ptr::null_mut();
    // SAFETY: any thread may ask about any address.
    let bytes: usize = unsafe { get!(zeMemGetAddressRange(context.raw(), address.cast(), &mut start))? };
    Ok((start.cast(), (start.addr() + bytes).saturating_sub(address.addr())))
}

pub fn is_on_host(context: &Context, address: *const u8) -> bool {
    describe(context, address).is_ok_and(|(properties, _)| {
        matches!(
            properties.type_,
            ZE_MEMORY_TYPE_UNKNOWN | ZE_MEMORY_TYPE_HOST | ZE_MEMORY_TYPE_HOST_IMPORTED
        )
    })
}

/// Indirect access makes all of these resident. Another device's memory is not.
pub fn is_reachable(context: &Context, address: *const u8) -> bool {
    describe(context, address)
        .is_ok_and(|(properties, is_own)| is_own && properties.type_ != ZE_MEMORY_TYPE_UNKNOWN)
}

pub fn allocate(context: &Context, kind: MemoryKind, bytes: usize) -> Result<Region> {
    let relaxed = ze_relaxed_allocation_limits_exp_desc_t {
        stype: ZE_STRUCTURE_TYPE_RELAXED_ALLOCATION_LIMITS_EXP_DESC,
        pNext: ptr::null(),
        flags: ZE_RELAXED_ALLOCATION_LIMITS_EXP_FLAG_MAX_SIZE,
    };
    // The usual limit is 4 GiB on some chips, whatever memory they have.
    let next = if bytes as u64 > context.max_allocation { (&raw const relaxed).cast() } else { ptr::null() };
    let (raw, device, bytes) = (context.raw(), context.device(), bytes.max(1));
    // SAFETY: the descriptions outlive the calls, which any thread may make.
    unsafe {
        let address = match kind {
            MemoryKind::Device => get!(zeMemAllocDevice(raw, &on_device(next, 0), bytes, ALIGNMENT, device)),
            MemoryKind::Shared => {
                get!(zeMemAllocShared(
                    raw,
                    &on_device(next, 0),
                    &on_host(ptr::null(), 0),
                    bytes,
                    ALIGNMENT,
                    device
                ))
            }
            MemoryKind::Host => get!(zeMemAllocHost(raw, &on_host(next, 0), bytes, ALIGNMENT)),
            _ => Err(kind.unsupported()),
        };
        Ok(owning(context, address?))
    }
}

pub fn on_device(extension: *const c_void, flags: u32) -> ze_device_mem_alloc_desc_t {
    ze_device_mem_alloc_desc_t {
        stype: ZE_STRUCTURE_TYPE_DEVICE_MEM_ALLOC_DESC,
        pNext: extension,
        flags,
        ordinal: 0,
    }
}

fn on_host(extension: *const c_void, flags: u32) -> ze_host_mem_alloc_desc_t {
    ze_host_mem_alloc_desc_t { stype: ZE_STRUCTURE_TYPE_HOST_MEM_ALLOC_DESC, pNext: extension, flags }
}

/// # Safety
/// `address` is an allocation of the context that nothing else frees.
pub unsafe fn owning(context: &Context, address: *mut c_void) -> Region {
    let (owner, memory) = (Handle::new(context.raw()), Handle::new(address));
    // SAFETY: it is freed once, no work uses a region that is dropped, and the context outlives its memory.
    Region::new(address.cast(), move || _ = unsafe { status!(zeMemFree(owner.raw(), memory.raw())) })
}

/// Of the ways in Intel's driver, only this one serves the kernels of every device. Imported pointers serve
/// only copies, and the standard extension maps memory for the context's first device alone.
///
/// # Safety
/// As for [`Gpu::pin`](oxccl_backend::gpu::Gpu::pin).
pub unsafe fn pin(context: &Context, address: *mut u8, bytes: usize) -> Result<Region> {
    let description = on_host(ptr::null(), ZEX_HOST_MEM_ALLOC_FLAG_USE_HOST_PTR);
    // SAFETY: the caller's promise, which lasts until the region is dropped.
    let region = unsafe {
        owning(context, get!(zeMemAllocHost(context.raw(), &description, bytes, 0), address.cast())?)
    };
    if region.address() != address {
        return Err(error!(Device, "the driver of {} cannot pin the application's memory", context.name));
    }
    Ok(region)
}

/// Makes a peer's memory resident at once, since indirect access does so only for later launches.
pub fn make_resident(context: &Context, region: &Region, bytes: usize) -> Result<()> {
    // SAFETY: the region is memory of the context, and any thread may make this call.
    unsafe {
        call!(zeContextMakeMemoryResident(context.raw(), context.device(), region.address().cast(), bytes))
    }
}
