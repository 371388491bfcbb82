//! Sharing device memory between processes.
//!
//! On Linux an IPC handle starts with a descriptor of the memory. The exporter sends a copy of that beside
//! the handle, and the importer writes its own number for it in its place. The rest of the handle matters:
//! a small allocation is an offset into a pool.

use std::array;
use std::ffi::c_char;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::Mutex;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Allocation, Export, Region, Result, error};

use crate::call::{Handle, lock};
use crate::context::{Context, Uuid};
use crate::memory::{describe, extent, make_resident};
use crate::scratch::{self, Scratch, duplicate};
use crate::sys::*;

/// The handle of an [`Export`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Exported {
    handle: [c_char; 64],
    owner: Uuid,
    bytes: u64,
    /// Not 0 for scratch memory, which needs only its descriptor.
    is_scratch: u64,
}

pub fn require_support(context: &Context) -> Result<()> {
    if context.is_recent {
        Ok(())
    } else {
        Err(error!(Device, "sharing memory needs a driver with Level Zero 1.6"))
    }
}

pub fn locate(context: &Context, address: *const u8, bytes: usize) -> Option<Allocation> {
    let (properties, is_own) = describe(context, address).ok()?;
    if properties.type_ != ZE_MEMORY_TYPE_DEVICE || !is_own || !context.is_recent {
        return None;
    }
    let (start, rest) = extent(context, address).ok()?;
    // Intel's driver gives all the allocations in a pool the pool's number.
    let id = [start.addr(), address.addr() + rest].into_iter().fold(properties.id, |id, bound| {
        id.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32) ^ bound as u64
    });
    (bytes <= rest).then_some(Allocation::new(id, start))
}

pub fn export(context: &Context, scratch: &Scratch, allocation: Allocation) -> Result<Export> {
    require_support(context)?;
    let (start, bytes) = extent(context, allocation.start)?;
    let (handle, file, is_scratch) = match scratch.descriptor_of(start) {
        Some(file) => ([0; _], file?, 1),
        None => get_handle(context, start).map(|(handle, file)| (handle.data, file, 0))?,
    };
    let exported = Exported { handle, owner: context.uuid, bytes: bytes as u64, is_scratch };
    Ok(Export::new(bytemuck::cast(exported), Some(file)))
}

fn get_handle(context: &Context, start: *mut u8) -> Result<(ze_ipc_mem_handle_t, OwnedFd)> {
    /// A handle must not be returned by two threads at once.
    static EXPORTING: Mutex<()> = Mutex::new(());
    let _alone = lock(&EXPORTING);
    // SAFETY: `start` is that of an allocation. Its descriptor is the driver's, and is open until the
    // handle is returned.
    unsafe {
        let handle = get!(zeMemGetIpcHandle(context.raw(), start.cast()))?;
        let file = descriptor_of(context, handle).and_then(|fd| duplicate(BorrowedFd::borrow_raw(fd)));
        call!(zeMemPutIpcHandle(context.raw(), handle))?;
        Ok((handle, file?))
    }
}

fn leading_descriptor(handle: &ze_ipc_mem_handle_t) -> RawFd {
    RawFd::from_ne_bytes(array::from_fn(|index| handle.data[index] as u8))
}

/// The specification leaves the layout of a handle open, so the driver must confirm it.
fn descriptor_of(context: &Context, handle: ze_ipc_mem_handle_t) -> Result<RawFd> {
    // SAFETY: the handle has not been returned yet.
    let said: u64 = unsafe { get!(zeMemGetFileDescriptorFromIpcHandleExp(context.raw(), handle))? };
    let fd = leading_descriptor(&handle);
    if u64::try_from(fd) != Ok(said) {
        return Err(error!(Device, "this driver's IPC handles do not start with a descriptor"));
    }
    Ok(fd)
}

pub fn import(context: &Context, export: Export) -> Result<Region> {
    require_support(context)?;
    let Exported { handle, owner, bytes, is_scratch } = bytemuck::cast(export.handle);
    if owner != context.uuid && !context.peers().contains(&owner) {
        return Err(error!(
            Device,
            "{} has no peer access to the device that holds the memory", context.name
        ));
    }
    let file = export.file.ok_or_else(|| error!(Device, "device memory came without its descriptor"))?;
    let region = match is_scratch {
        0 => open_handle(context, ze_ipc_mem_handle_t { data: handle }, file)?,
        _ => scratch::import(context, file, bytes as usize)?,
    };
    // Memory that is spread over tiles has a descriptor for each, and a handle holds only the first.
    if (extent(context, region.address())?.1 as u64) < bytes {
        return Err(error!(Device, "the driver has mapped only a part of the peer's memory"));
    }
    make_resident(context, &region, bytes as usize).map(|()| region)
}

fn open_handle(context: &Context, mut handle: ze_ipc_mem_handle_t, file: OwnedFd) -> Result<Region> {
    // If the number is unchanged, Intel's driver takes it for the exporter's, and asks that process for a
    // descriptor that is closed by now.
    let mut fd = file.as_raw_fd();
    let renumbered;
    if fd == leading_descriptor(&handle) {
        renumbered = duplicate(&file)?;
        fd = renumbered.as_raw_fd();
    }
    handle.data[..size_of::<RawFd>()].copy_from_slice(bytemuck::cast_slice(&fd.to_ne_bytes()));

    // SAFETY: the descriptor is open. It stays ours, and the mapping does not need it.
    let address = unsafe { get!(zeMemOpenIpcHandle(context.raw(), context.device(), handle, 0))? };
    let (owner, mapping) = (Handle::new(context.raw()), Handle::new(address));
    // SAFETY: it is closed once, no work uses a region that is dropped, and the context outlives its memory.
    let close = move || _ = unsafe { status!(zeMemCloseIpcHandle(owner.raw(), mapping.raw())) };
    Ok(Region::new(address.cast(), close))
}
