//! Allocating and pinning memory, and telling its kinds apart.

use std::ops::Range;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use oxccl_backend::{DmaBuf, Exporter, MemoryKind, Region, Result, error};

use crate::call::{Context, address_of, number_of};
use crate::chip::Chip;
use crate::sys::{self, CUmemAllocationHandleType as HandleType, CUmemorytype};

/// Every context has it, at the host's address. The flags for allocating and registering are the same.
const PORTABLE_AND_MAPPED: u32 = sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP;

pub const AS_FILE: HandleType = HandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

/// More than any GPU has. The driver would grant it as managed memory, and call it invalid as pinned.
const MAX_BYTES: usize = 1 << 44;

/// Asks for attributes by their numbers in `CUpointer_attribute`, since old toolkits lack the last names. One that the
/// memory does not have is 0. It needs no context, and never waits.
fn attributes<const N: usize>(address: *const u8, mut numbers: [u32; N]) -> Option<[u64; N]> {
    let mut values = [0; N];
    let mut places = values.each_mut().map(std::ptr::from_mut);
    // SAFETY: the driver is open, and writes at most 8 bytes to each place.
    let result = unsafe {
        sys::cuPointerGetAttributes(
            N as u32,
            numbers.as_mut_ptr().cast(),
            places.as_mut_ptr().cast(),
            number_of(address),
        )
    };
    (result == sys::CUresult::CUDA_SUCCESS).then_some(values)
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

impl Kind {
    pub fn of(address: *const u8) -> Self {
        let Some([memory_type, device_address, is_managed, ordinal]) = attributes(address, [2, 3, 8, 9])
        else {
            return Self::Unknown;
        };
        match memory_type {
            _ if is_managed != 0 => Self::Managed(ordinal as usize),
            _ if memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as u64 => Self::Device(ordinal as usize),
            _ if memory_type == CUmemorytype::CU_MEMORYTYPE_HOST as u64
                && device_address == number_of(address) =>
            {
                Self::Pinned
            }
            _ => Self::Pageable,
        }
    }
}

/// The mapping that has `address`, if it is of the memory of device `ordinal`.
pub fn mapping_on(ordinal: usize, address: *const u8) -> Option<Range<usize>> {
    let [memory_type, owner, start, bytes] = attributes(address, [2, 9, 19, 18])?.map(|value| value as usize);
    let is_own = memory_type == CUmemorytype::CU_MEMORYTYPE_DEVICE as usize && owner == ordinal;
    Some(start..start + bytes).filter(|mapping| is_own && mapping.contains(&address.addr()))
}

/// What the driver knows of the allocation at an address.
pub struct Facts {
    /// Never used again, as addresses are.
    pub id: u64,
    has_ipc_handle: u64,
    allocation: [u64; 2],
    handle_types: u64,
    mapping: [u64; 2],
}

impl Facts {
    pub fn of(address: *const u8) -> Self {
        let [id, has_ipc_handle, start, bytes, handle_types, mapping_start, mapping_bytes] =
            attributes(address, [7, 10, 11, 12, 14, 19, 18]).unwrap_or_default();
        Self {
            id,
            has_ipc_handle,
            allocation: [start, bytes],
            handle_types,
            mapping: [mapping_start, mapping_bytes],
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

/// Only NVIDIA's open kernel modules export one.
pub fn allocate_dma_buf(chip: &Chip, bytes: usize) -> Result<(Region, Result<DmaBuf>)> {
    let region = allocate(chip.primary()?, MemoryKind::Device, bytes)?;
    let exported = export_dma_buf(chip, region.address(), bytes);
    Ok((region, exported))
}

fn export_dma_buf(chip: &Chip, address: *mut u8, bytes: usize) -> Result<DmaBuf> {
    let (mut fd, _entered) = (-1 as RawFd, chip.primary()?.enter()?);
    let kind = sys::CUmemRangeHandleType::CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD;
    // SAFETY: every driver from 11.7 on has the function, which stores a new descriptor.
    let file = unsafe {
        call!(cuMemGetHandleForAddressRange((&raw mut fd).cast(), number_of(address), bytes, kind, 0))?;
        OwnedFd::from_raw_fd(fd).into()
    };
    Ok(DmaBuf { file, offset: 0, address, bytes, exporter: Exporter::Cuda(chip.ordinal as i32) })
}

/// To unpin it waits for all the work in `context`.
///
/// # Safety
/// As for [`oxccl_backend::gpu::Gpu::pin`].
pub unsafe fn pin(context: Context, address: *mut u8, bytes: usize) -> Result<Region> {
    let (_entered, number) = (context.enter()?, number_of(address));
    // SAFETY: the contract is the caller's, and the region undoes the registration.
    unsafe {
        call!(cuMemHostRegister_v2(address.cast(), bytes, PORTABLE_AND_MAPPED))?;
        let mapped = get!(cuMemHostGetDevicePointer_v2(address.cast(), 0));
        let unpin = context.later(move || sys::cuMemHostUnregister(address_of(number).cast()));
        let region = Region::new(address_of(*mapped.as_ref().unwrap_or(&0)), unpin);
        mapped.map(|_| region)
    }
}
