//! Allocating and pinning memory, and telling its kinds apart.

use std::ffi::c_void;
use std::mem;
use std::ops::Range;

use oxccl_backend::{MemoryKind, Region, Result, error};
use oxccl_gpu::Place;

use crate::call::{Context, address_of, lock, number_of};
use crate::chip::Chip;
use crate::sys::{self, CUmemAllocationHandleType as HandleType, CUmemorytype};

/// Every context has it, at the host's address. The flags for allocating and registering are the same.
const PORTABLE_AND_MAPPED: u32 = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;

pub const AS_FILE: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// More than any GPU has. The driver would grant it as managed memory, and call it invalid as pinned.
const MAX_BYTES: usize = 1 << 44;

/// What the driver knows of an address. Each field has room for its attribute, and stays 0 if there is none.
#[derive(Default)]
pub struct Facts {
    is_known: bool,
    address: u64,
    memory_type: u64,
    device_address: u64,
    /// Never used again, as addresses are.
    pub id: u64,
    is_managed: u64,
    ordinal: u64,
    has_ipc_handle: u64,
    allocation: [u64; 2],
    handle_types: u64,
    mapping: [u64; 2],
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Device(usize),
    Managed(usize),
    Pinned,
    Pageable,
    /// As after the driver has shut down.
    Unknown,
}

impl Facts {
    /// It needs no context, and never waits.
    pub fn of(address: *const u8) -> Self {
        let mut facts = Self { address: number_of(address), ..Self::default() };
        // By their numbers in `CUpointer_attribute`, since old toolkits lack the last names.
        let mut attributes = [2u32, 3, 7, 8, 9, 10, 11, 12, 14, 19, 18];
        let mut places = [
            &raw mut facts.memory_type,
            &raw mut facts.device_address,
            &raw mut facts.id,
            &raw mut facts.is_managed,
            &raw mut facts.ordinal,
            &raw mut facts.has_ipc_handle,
            &raw mut facts.allocation[0],
            &raw mut facts.allocation[1],
            &raw mut facts.handle_types,
            &raw mut facts.mapping[0],
            &raw mut facts.mapping[1],
        ];
        let (count, address) = (attributes.len() as u32, facts.address);
        // SAFETY: the driver is open, and writes at most 8 bytes to each place.
        let result = unsafe {
            sys::cuPointerGetAttributes(
                count,
                attributes.as_mut_ptr().cast(),
                places.as_mut_ptr().cast(),
                address,
            )
        };
        Self { is_known: result == sys::CUresult::CUDA_SUCCESS, ..facts }
    }

    pub fn kind(&self) -> Kind {
        let is = |memory_type: CUmemorytype| self.memory_type == memory_type as u64;
        match () {
            _ if !self.is_known => Kind::Unknown,
            _ if self.is_managed != 0 => Kind::Managed(self.ordinal as usize),
            _ if is(CUmemorytype::CU_MEMORYTYPE_DEVICE) => Kind::Device(self.ordinal as usize),
            _ if is(CUmemorytype::CU_MEMORYTYPE_HOST) && self.device_address == self.address => Kind::Pinned,
            _ => Kind::Pageable,
        }
    }

    /// The allocation, if it is one of `cudaMalloc`.
    pub fn plain(&self) -> Option<Range<u64>> {
        (self.has_ipc_handle != 0).then(|| self.allocation[0]..self.allocation[0] + self.allocation[1])
    }

    /// The mapping, if it is virtual memory that can be exported as a file.
    pub fn exportable_mapping(&self) -> Option<Range<u64>> {
        (self.handle_types & u64::from(AS_FILE.0) != 0)
            .then(|| self.mapping[0]..self.mapping[0] + self.mapping[1])
    }
}

pub fn place_of(chip: &Chip, address: *const u8) -> Place {
    let facts = Facts::of(address);
    let is_imported = || lock(&chip.imports).iter().any(|range| range.contains(&facts.address));
    match facts.kind() {
        Kind::Managed(_) => Place::Device,
        Kind::Device(ordinal) if ordinal == chip.ordinal => Place::Device,
        Kind::Device(ordinal) if chip.has_peer(ordinal) && facts.plain().is_some() => Place::Device,
        Kind::Device(_) if is_imported() => Place::Device,
        Kind::Device(_) | Kind::Unknown => Place::Elsewhere,
        Kind::Pinned => Place::Pinned,
        Kind::Pageable => Place::Host,
    }
}

/// To free it waits for all the work in `context`.
pub fn allocate(context: Context, kind: MemoryKind, bytes: usize) -> Result<Region> {
    if bytes > MAX_BYTES {
        return Err(error!(OutOfMemory, "no GPU has {bytes} bytes"));
    }
    let (_entered, bytes) = (context.enter()?, bytes.max(1));
    // SAFETY: a context is current, and the memory is freed once, in the same way as it was made.
    unsafe {
        let number = match kind {
            MemoryKind::Device => get!(cuMemAlloc_v2(bytes))?,
            MemoryKind::Shared => {
                get!(cuMemAllocManaged(bytes, sys::CUmemAttach_flags::CU_MEM_ATTACH_GLOBAL as u32))?
            }
            MemoryKind::Host => number_of(get!(cuMemHostAlloc(bytes, PORTABLE_AND_MAPPED))?),
            _ => return Err(kind.unsupported()),
        };
        let free = move || match kind {
            MemoryKind::Host => sys::cuMemFreeHost(address_of(number).cast()),
            _ => sys::cuMemFree_v2(number),
        };
        Ok(Region::new(address_of(number), context.later(free)))
    }
}

/// Memory that is never freed, since nothing says when the last kernel has finished with it.
pub fn allocate_for_good(chip: &'static Chip, kind: MemoryKind, bytes: usize) -> Result<*mut u8> {
    let own = chip.sites()?.own;
    let region = allocate(own.context, kind, bytes)?;
    let (address, _entered) = (region.address(), own.context.enter()?);
    mem::forget(region);
    // SAFETY: the memory is new, and the stream is of this context.
    unsafe {
        if kind == MemoryKind::Host {
            address.write_bytes(0, bytes);
        } else {
            call!(cuMemsetD8Async(number_of(address), 0, bytes, own.stream.0))?;
            call!(cuStreamSynchronize(own.stream.0))?;
        }
    }
    Ok(address)
}

/// # Safety
/// As for [`oxccl_backend::DeviceMemory::pin`].
pub unsafe fn pin(chip: &'static Chip, address: *mut u8, bytes: usize) -> Option<Region> {
    let context = chip.sites().ok().filter(|sites| chip.can_pin && sites.are_apart())?.own.context;
    let (_entered, number) = (context.enter().ok()?, number_of(address));
    // SAFETY: the contract is the caller's.
    unsafe {
        call!(cuMemHostRegister_v2(address.cast::<c_void>(), bytes, PORTABLE_AND_MAPPED)).ok()?;
        Some(Region::new(address, context.later(move || sys::cuMemHostUnregister(address_of(number).cast()))))
    }
}
