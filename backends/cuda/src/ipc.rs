//! Mapping the memory of other ranks: CUDA's IPC for `cudaMalloc`, and files for virtual memory.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{process, ptr};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Allocation, Error, Export, Region, Result, error};

use crate::call::{Context, address_of, number_of};
use crate::chip::Chip;
use crate::memory::{AS_FILE, Facts, Kind};
use crate::{Device, sys};

const ON_DEVICE: u32 = sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Ticket {
    /// Unless there is a file.
    handle: [u8; 64],
    bytes: u64,
    /// These three tell an allocation of the importer's own process, which IPC refuses.
    process: u64,
    address: u64,
    id: u64,
}

pub fn locate(chip: &Chip, address: *const u8, bytes: usize) -> Option<Allocation> {
    let facts = Facts::of(address);
    let whole = facts.plain().or(facts.exportable_mapping())?;
    let is_inside = number_of(address) + bytes as u64 <= whole.end;
    (Kind::of(address) == Kind::Device(chip.ordinal) && is_inside)
        .then(|| Allocation::new(facts.id, address_of(whole.start)))
}

pub fn export(chip: &Chip, Allocation { id, start, .. }: Allocation) -> Result<Export> {
    let (facts, _entered) = (Facts::of(start), chip.primary()?.enter()?);
    let (process, address) = (process::id().into(), number_of(start));
    let (mut handle, mut file) = ([0; 64], None);
    let whole = match (facts.plain(), facts.exportable_mapping()) {
        (Some(whole), _) => {
            // SAFETY: the driver checks the address.
            handle = bytemuck::cast(unsafe { get!(cuIpcGetMemHandle(address)) }?.reserved);
            whole
        }
        (_, Some(whole)) => {
            file = Some(export_mapping(start)?);
            whole
        }
        _ => return Err(error!(InvalidArgument, "the memory at {start:p} has been freed")),
    };
    Ok(Export::new(
        bytemuck::cast(Ticket { handle, bytes: whole.end - whole.start, process, address, id }),
        file,
    ))
}

fn export_mapping(start: *mut u8) -> Result<OwnedFd> {
    let mut descriptor: c_int = -1;
    // SAFETY: the driver checks the address, and the descriptor that it makes is ours.
    unsafe {
        let memory = get!(cuMemRetainAllocationHandle(start.cast()))?;
        let exported = call!(cuMemExportToShareableHandle((&raw mut descriptor).cast(), memory, AS_FILE, 0));
        sys::cuMemRelease(memory);
        exported?;
        let file = OwnedFd::from_raw_fd(descriptor);
        match libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) {
            0 => Ok(file),
            _ => Err(Error::system("keep a descriptor from children", std::io::Error::last_os_error())),
        }
    }
}

pub fn import(chip: &Chip, Export { handle, file, .. }: Export) -> Result<Region> {
    let (ticket, context): (Ticket, _) = (bytemuck::cast(handle), chip.primary()?);
    let address = address_of(ticket.address);
    match file {
        Some(file) => {
            let (_entered, descriptor) =
                (context.enter()?, ptr::without_provenance_mut::<c_void>(file.as_raw_fd() as usize));
            // SAFETY: the driver checks the descriptor.
            map(
                chip,
                unsafe { get!(cuMemImportFromShareableHandle(descriptor, AS_FILE)) }?,
                ticket.bytes as usize,
            )
        }
        None if (ticket.process, ticket.id) == (process::id().into(), Facts::of(address).id)
            && is_on_peer(chip, address) =>
        {
            Ok(Region::new(address, || ()))
        }
        None => open_handle(context, ticket.handle),
    }
}

/// Whether it is a plain allocation of this process, on another GPU that this one reaches.
pub fn is_on_peer(chip: &Chip, address: *const u8) -> bool {
    Facts::of(address).plain().is_some()
        && Device::holding(address).is_some_and(|peer| chip.reaches(peer.chip))
}

/// Virtual memory, which stays for as long as any process has it mapped.
pub fn allocate_shareable(chip: &Chip, bytes: usize) -> Result<Region> {
    // A `CUmemAllocationProp`, whose fields have other names in other toolkits.
    #[repr(C, align(8))]
    struct Properties([u32; 8]);
    let pinned = sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED as u32;
    let properties = Properties([pinned, AS_FILE.0, ON_DEVICE, chip.ordinal as u32, 0, 0, 0, 0]);
    let (_entered, properties) = (chip.primary()?.enter()?, (&raw const properties).cast());
    let minimum = sys::CUmemAllocationGranularity_flags::CU_MEM_ALLOC_GRANULARITY_MINIMUM;
    // SAFETY: the properties are whole, and a context is current.
    unsafe {
        let bytes = bytes.next_multiple_of(get!(cuMemGetAllocationGranularity(properties, minimum))?);
        map(chip, get!(cuMemCreate(bytes, properties, 0))?, bytes)
    }
}

fn open_handle(context: Context, handle: [u8; 64]) -> Result<Region> {
    let _entered = context.enter()?;
    let handle = sys::CUipcMemHandle { reserved: bytemuck::cast(handle) };
    let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
    // SAFETY: the driver checks the handle, and counts how often it is open.
    unsafe {
        let start = get!(cuIpcOpenMemHandle_v2(handle, flags))?;
        Ok(Region::new(address_of(start), context.later(move || sys::cuIpcCloseMemHandle(start))))
    }
}

/// Takes over the handle. The primary context is current.
fn map(chip: &Chip, memory: sys::CUmemGenericAllocationHandle, bytes: usize) -> Result<Region> {
    // A `CUmemAccessDesc`, whose fields have other names in other toolkits.
    let access =
        [ON_DEVICE, chip.ordinal as u32, sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u32];
    // SAFETY: the addresses are new. The mapping keeps the memory, and the region undoes what has been done.
    unsafe {
        let map = || {
            let (context, start) = (chip.primary()?, get!(cuMemAddressReserve(bytes, 0, 0, 0))?);
            let undo = move || {
                sys::cuMemUnmap(start, bytes);
                sys::cuMemAddressFree(start, bytes)
            };
            let region = Region::new(address_of(start), context.later(undo));
            call!(cuMemMap(start, bytes, 0, memory, 0))?;
            call!(cuMemSetAccess(start, bytes, access.as_ptr().cast(), 1)).map(|()| region)
        };
        let region = map();
        sys::cuMemRelease(memory);
        region
    }
}
