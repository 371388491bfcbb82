//! Device memory: identifying, allocating, pinning and sharing it.

use std::os::fd::OwnedFd;
use std::{fmt, mem, process};

use crate::{Error, PciAddress, Result, error};

/// The memory management of a [`Device`](crate::Device). Each method is a thin wrapper of a driver call.
///
/// Only the first three methods are required. The others make staging through the host faster, or avoid it.
///
/// # Safety
/// - The region from [`allocate`](Self::allocate) or [`import`](Self::import) is as long as was asked for or
///   exported, is of the stated kind, and is valid until it is dropped. A new one overlaps nothing else.
/// - [`locate`](Self::locate) gives two allocations the same id only if they are the same.
/// - Devices with equal [identities](Self::identity) can use each other's addresses.
pub unsafe trait DeviceMemory: Send + Sync {
    /// A name for messages, such as the GPU's model.
    fn name(&self) -> &str;

    /// Tells which devices can use this one's addresses and [exports](Self::export).
    fn identity(&self) -> Identity;

    /// New memory, with any contents, aligned to at least 128 bytes.
    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region>;

    /// A number for the hardware, the same in every process, or 0 if it has none. It tells ranks that they
    /// share a GPU.
    fn chip(&self) -> u64 {
        0
    }

    /// Where it lies on the PCI bus, if that is known. A rank takes the NIC nearest to its device.
    fn pci_address(&self) -> Option<PciAddress> {
        None
    }

    /// Pins host memory, if the device can, so that copies to and from it are fast until the result is
    /// dropped.
    ///
    /// # Safety
    /// The range is whole pages, stays mapped for as long, and overlaps no other that is pinned.
    unsafe fn pin(&self, _address: *mut u8, _bytes: usize) -> Option<Region> {
        None
    }

    /// The allocation that holds all of the range, if it is of a kind that can be exported.
    fn locate(&self, _address: *const u8, _bytes: usize) -> Option<Allocation> {
        None
    }

    /// What another process needs to map an allocation.
    ///
    /// # Safety
    /// It came from [`locate`](Self::locate), and has not been freed.
    unsafe fn export(&self, _allocation: Allocation) -> Result<Export> {
        Err(error!(System, "{} cannot share memory between processes", self.name()))
    }

    /// Maps the whole allocation that a device of the same [`Identity::backend`] has exported. It fails
    /// if this device's kernels could not read and write that memory.
    ///
    /// # Safety
    /// The export is unchanged since that device made it: a handle may hold addresses and descriptors.
    unsafe fn import(&self, _export: Export) -> Result<Region> {
        Err(error!(System, "{} cannot share memory between processes", self.name()))
    }
}

/// Tells devices apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Identity {
    /// A short name, padded with zeros.
    pub backend: [u8; 8],
    /// Devices of one backend and one process with the same number can use each other's addresses.
    pub address_space: u64,
}

impl Identity {
    /// The identity of the devices of `backend` that have `address_space`.
    pub const fn new(backend: [u8; 8], address_space: u64) -> Self {
        Self { backend, address_space }
    }
}

/// A [`DeviceMemory::chip`] from a driver's UUID.
pub fn chip_of(uuid: [u8; 16]) -> u64 {
    let uuid = u128::from_le_bytes(uuid);
    ((uuid >> 64) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(uuid as u64)
}

/// Where an allocation lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Device memory, which the host cannot access.
    Device,
    /// Managed memory, which migrates: the host can access it while the device does not.
    Shared,
    /// Pinned host memory.
    Host,
}

impl MemoryKind {
    /// The error of a device that does not have this kind.
    pub fn unsupported(self) -> Error {
        error!(InvalidArgument, "this device has no {self:?} memory")
    }
}

/// An allocation that the application has made.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Allocation {
    /// The driver's id for it. Unlike an address, an id is never reused.
    pub id: u64,
    /// Its first byte.
    pub start: *mut u8,
}

impl Allocation {
    /// The allocation that the driver knows as `id`.
    pub const fn new(id: u64, start: *mut u8) -> Self {
        Self { id, start }
    }
}

/// An IPC handle, with which another process maps an allocation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Export {
    /// Whatever the backend needs.
    pub handle: [u8; Self::HANDLE_BYTES],
    /// The importer gets a descriptor of its own for the same file.
    pub file: Option<OwnedFd>,
}

impl Export {
    /// The length of a handle.
    pub const HANDLE_BYTES: usize = 96;

    /// A handle, and the file that it needs, if any.
    pub const fn new(handle: [u8; Self::HANDLE_BYTES], file: Option<OwnedFd>) -> Self {
        Self { handle, file }
    }
}

/// Memory that is allocated, mapped or pinned until this is dropped. No work may be using it by then.
///
/// A forked child does not release it: the driver's state is its parent's.
pub struct Region {
    address: *mut u8,
    release: Option<Box<dyn FnOnce() + Send + Sync>>,
    process: u32,
}

// SAFETY: the address is only handed out, never dereferenced.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// `release` must own whatever it needs: a region may outlive its device.
    ///
    /// This does not check the address: the device that returns a region guarantees that it is valid.
    pub fn new(address: *mut u8, release: impl FnOnce() + Send + Sync + 'static) -> Self {
        Self { address, release: Some(Box::new(release)), process: process::id() }
    }

    /// Its first byte.
    pub fn address(&self) -> *mut u8 {
        self.address
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        match self.release.take() {
            Some(release) if self.process == process::id() => release(),
            inherited => mem::forget(inherited),
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Region({:p})", self.address)
    }
}
