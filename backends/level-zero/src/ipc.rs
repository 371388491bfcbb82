//! Sharing device memory between processes.
//!
//! On Linux an IPC handle starts with a descriptor of the memory. The exporter sends a copy of that beside
//! the handle, and the importer writes its own number for it in its place. The rest of the handle matters:
//! a small allocation is an offset into a pool.

use std::ffi::c_char;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::{array, ptr};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Allocation, Error, Export, Region, Result, error};

use crate::call::{Handle, lock};
use crate::context::{Context, Found, find_all};
use crate::memory::describe;
use crate::sys::*;

/// Names a device to other processes, whatever devices each of them sees.
pub type Uuid = [u8; 16];

/// The handle of an [`Export`].
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ticket {
    handle: [c_char; 64],
    owner: Uuid,
    bytes: u64,
    unused: u64,
}

/// Whether the driver has Level Zero 1.6. Before that, Intel's never closed a handle's descriptor, and so
/// never freed its memory; or waited, to close an import, for kernels that a held stream had stopped.
pub fn is_possible(found: Found) -> bool {
    // SAFETY: a listed driver lasts as long as the process.
    unsafe { get!(zeDriverGetApiVersion(found.driver)) }.is_ok_and(|version: u32| version >= (1 << 16) + 6)
}

fn require_ipc(context: &Context) -> Result<()> {
    if context.has_ipc {
        Ok(())
    } else {
        Err(error!(Device, "sharing memory needs a driver with Level Zero 1.6"))
    }
}

/// The other devices whose memory the context's device can read.
///
/// Intel's driver finds out by a copy on the first engine, which would wait behind a held stream. Some
/// versions note the answer with no lock.
pub fn peers(context: &Context) -> &[Uuid] {
    static ASKING: Mutex<()> = Mutex::new(());
    context.peers.get_or_init(|| {
        let _alone = lock(&ASKING);
        let mut all = find_all().unwrap_or_default();
        all.retain(|peer| {
            // SAFETY: both devices are of one driver, and last as long as the process.
            peer.driver == context.driver.raw()
                && peer.device != context.device()
                && unsafe { get!(zeDeviceCanAccessPeer(context.device(), peer.device)) }
                    .is_ok_and(|can| can != 0)
        });
        all.iter().filter_map(|peer| Some(peer.properties().ok()?.uuid.id)).collect()
    })
}

/// The start of the allocation at `address`, and how many of its bytes lie from `address` on.
fn extent(context: &Context, address: *const u8) -> Result<(*mut u8, usize)> {
    let mut start = ptr::null_mut();
    // SAFETY: any thread may ask about any address.
    let bytes: usize = unsafe { get!(zeMemGetAddressRange(context.raw(), address.cast(), &mut start))? };
    Ok((start.cast(), (start.addr() + bytes).saturating_sub(address.addr())))
}

pub fn locate(context: &Context, address: *const u8, bytes: usize) -> Option<Allocation> {
    let (properties, is_own) = describe(context, address).ok()?;
    if properties.type_ != ZE_MEMORY_TYPE_DEVICE || !is_own || !context.has_ipc {
        return None;
    }
    let (start, rest) = extent(context, address).ok()?;
    // Intel's driver gives all the allocations in a pool the pool's number.
    let id = [start.addr(), address.addr() + rest].into_iter().fold(properties.id, |id, bound| {
        id.wrapping_mul(0x9e37_79b9_7f4a_7c15).rotate_left(32) ^ bound as u64
    });
    (bytes <= rest).then_some(Allocation::new(id, start))
}

pub fn export(context: &Context, allocation: Allocation) -> Result<Export> {
    /// A handle must not be returned by two threads at once.
    static EXPORTING: Mutex<()> = Mutex::new(());
    require_ipc(context)?;
    let _alone = lock(&EXPORTING);
    let (raw, (start, bytes)) = (context.raw(), extent(context, allocation.start)?);
    // SAFETY: `start` is that of an allocation. Its descriptor is the driver's, and is open until the
    // handle is returned.
    unsafe {
        let handle = get!(zeMemGetIpcHandle(raw, start.cast()))?;
        let file = descriptor_of(context, handle).and_then(|fd| duplicate(BorrowedFd::borrow_raw(fd)));
        call!(zeMemPutIpcHandle(raw, handle))?;
        let ticket = Ticket { handle: handle.data, owner: context.uuid, bytes: bytes as u64, unused: 0 };
        Ok(Export::new(bytemuck::cast(ticket), Some(file?)))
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

fn duplicate(file: BorrowedFd<'_>) -> Result<OwnedFd> {
    file.try_clone_to_owned().map_err(|cause| Error::system("copy a descriptor of device memory", cause))
}

pub fn import(context: &Arc<Context>, export: Export) -> Result<Region> {
    require_ipc(context)?;
    let ticket: Ticket = bytemuck::cast(export.handle);
    if ticket.owner != context.uuid && !peers(context).contains(&ticket.owner) {
        return Err(error!(
            Device,
            "{} has no peer access to the device that holds the memory", context.name
        ));
    }
    let file = export.file.ok_or_else(|| error!(Device, "device memory came without its descriptor"))?;
    let mut handle = ze_ipc_mem_handle_t { data: ticket.handle };
    // If the number is unchanged, Intel's driver takes it for the exporter's, and asks that process for a
    // descriptor that is closed by now.
    let mut fd = file.as_raw_fd();
    let renumbered;
    if fd == leading_descriptor(&handle) {
        renumbered = duplicate(file.as_fd())?;
        fd = renumbered.as_raw_fd();
    }
    handle.data[..size_of::<RawFd>()].copy_from_slice(bytemuck::cast_slice(&fd.to_ne_bytes()));

    // SAFETY: the descriptor is open. It stays ours, and the mapping does not need it.
    let address = unsafe { get!(zeMemOpenIpcHandle(context.raw(), context.device(), handle, 0))? };
    let (owner, mapping) = (Arc::clone(context), Handle::new(address));
    // SAFETY: it is closed once, and no work uses a region that is dropped.
    let close = move || _ = unsafe { status!(zeMemCloseIpcHandle(owner.raw(), mapping.raw())) };
    let region = Region::new(address.cast(), close);
    // Memory that is spread over tiles has a descriptor for each, and a handle holds only the first.
    if (extent(context, region.address())?.1 as u64) < ticket.bytes {
        return Err(error!(Device, "the driver has mapped only a part of the peer's memory"));
    }
    Ok(region)
}
