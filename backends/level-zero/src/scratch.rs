//! The library's own device memory, which peers map as a dma-buf.
//!
//! An IPC handle would do, but Intel's driver opens one under a lock that `sycl::free` keeps while it waits for
//! all kernels. Those may be waiting for the import.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Arc, Mutex};
use std::{io, mem, ptr};

use oxccl_backend::{Error, Region, Result, error};

use crate::call::lock;
use crate::context::Context;
use crate::memory::{self, ALIGNMENT};
use crate::sys::*;

/// The descriptors of a device's scratch memory, by its address.
#[derive(Default)]
pub struct Scratch(Arc<Mutex<Vec<(usize, OwnedFd)>>>);

impl Scratch {
    pub fn allocate(&self, context: &Context, bytes: usize) -> Result<Region> {
        if context.has_tiles {
            return Err(error!(
                Device,
                "{} spreads memory over its tiles, which peers cannot map: set ZE_FLAT_DEVICE_HIERARCHY=FLAT",
                context.name
            ));
        }
        // A peer would read compressed memory as garbage.
        let uncompressed = ze_memory_compression_hints_ext_desc_t {
            stype: ZE_STRUCTURE_TYPE_MEMORY_COMPRESSION_HINTS_EXT_DESC,
            pNext: ptr::null(),
            flags: ZE_MEMORY_COMPRESSION_HINTS_EXT_FLAG_UNCOMPRESSED,
        };
        let (stype, flags) =
            (ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_DESC, ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF);
        let exportable =
            ze_external_memory_export_desc_t { stype, pNext: (&raw const uncompressed).cast(), flags };
        let description = memory::on_device((&raw const exportable).cast(), 0);
        let stype = ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_EXPORT_FD;
        let mut export = ze_external_memory_export_fd_t { stype, pNext: ptr::null(), flags, fd: -1 };
        let (stype, next) = (ZE_STRUCTURE_TYPE_MEMORY_ALLOCATION_PROPERTIES, (&raw mut export).cast());
        let mut properties = ze_memory_allocation_properties_t { stype, pNext: next, ..Default::default() };
        // SAFETY: the descriptions outlive the calls. The descriptor is the driver's, until the memory is freed.
        let (region, file) = unsafe {
            let address =
                get!(zeMemAllocDevice(context.raw(), &description, bytes, ALIGNMENT, context.device()))?;
            let region = memory::owning(context, address);
            call!(zeMemGetAllocProperties(context.raw(), address, &mut properties, ptr::null_mut()))?;
            if export.fd < 0 {
                return Err(error!(Device, "the driver of {} exports no dma-buf", context.name));
            }
            (region, duplicate(BorrowedFd::borrow_raw(export.fd))?)
        };
        let (files, address) = (Arc::clone(&self.0), region.address());
        lock(&files).push((address.addr(), file));
        Ok(Region::new(address, move || lock(&files).retain(|(start, _)| *start != region.address().addr())))
    }

    /// `None` unless scratch memory starts at `address`.
    pub fn descriptor_of(&self, address: *const u8) -> Option<Result<OwnedFd>> {
        let files = lock(&self.0);
        files.iter().find(|(start, _)| *start == address.addr()).map(|(_, file)| duplicate(file))
    }
}

pub fn duplicate(file: impl AsFd) -> Result<OwnedFd> {
    file.as_fd().try_clone_to_owned().map_err(cannot_copy)
}

fn cannot_copy(cause: io::Error) -> Error {
    Error::system("copy a descriptor of device memory", cause)
}

/// Since March 2026, Intel's driver closes the descriptor that it imports. So it gets a copy, which is closed
/// here if it is still open. The copy has a high number, which no other thread opens meanwhile.
pub fn import(context: &Context, file: OwnedFd, bytes: usize) -> Result<Region> {
    static IMPORTING: Mutex<()> = Mutex::new(());
    let _alone = lock(&IMPORTING);
    // SAFETY: the descriptor is open.
    let copy_from = |lowest: RawFd| unsafe { libc::fcntl(file.as_raw_fd(), libc::F_DUPFD_CLOEXEC, lowest) };
    let mut copies = [256, 32, 0].into_iter().map(|distance| copy_from(file.as_raw_fd() + distance));
    let fd = copies.find(|&fd| fd >= 0).ok_or_else(|| cannot_copy(io::Error::last_os_error()))?;
    let (stype, flags) = (ZE_STRUCTURE_TYPE_EXTERNAL_MEMORY_IMPORT_FD, ZE_EXTERNAL_MEMORY_TYPE_FLAG_DMA_BUF);
    let import = ze_external_memory_import_fd_t { stype, pNext: ptr::null(), flags, fd };
    let description = memory::on_device((&raw const import).cast(), 0);
    // SAFETY: the description outlives the call, and a descriptor of the same file is the copy.
    unsafe {
        let address = get!(zeMemAllocDevice(context.raw(), &description, bytes, ALIGNMENT, context.device()));
        if inode_of(fd) == inode_of(file.as_raw_fd()) {
            libc::close(fd);
        }
        Ok(memory::owning(context, address?))
    }
}

/// `None` if the descriptor is closed.
fn inode_of(fd: RawFd) -> Option<(u64, u64)> {
    // SAFETY: zeros are a valid `stat`, and any number may be asked about.
    unsafe {
        let mut status: libc::stat = mem::zeroed();
        (libc::fstat(fd, &mut status) == 0).then_some((status.st_dev, status.st_ino))
    }
}
