//! Mapping the memory of other ranks: CUDA's IPC for `cudaMalloc`, and files for virtual memory.
//!
//! Only one context of a process may open another process's IPC handles, so that is the primary one, in which the
//! application opens its own. Neither to get a handle nor to open one waits for the context.

use std::ffi::{c_int, c_void};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{process, ptr};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Allocation, Error, Export, Region, Result, error};

use crate::call::{Context, address_of, lock, number_of};
use crate::chip::Chip;
use crate::memory::{AS_FILE, Facts, Kind};
use crate::sys;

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
    (facts.kind() == Kind::Device(chip.ordinal) && is_inside)
        .then(|| Allocation::new(facts.id, address_of(whole.start)))
}

pub fn export(chip: &'static Chip, Allocation { id, start, .. }: Allocation) -> Result<Export> {
    let (facts, sites) = (Facts::of(start), chip.sites()?);
    let (process, address) = (process::id().into(), number_of(start));
    let (mut handle, mut file) = ([0; 64], None);
    let whole = match (facts.plain(), facts.exportable_mapping()) {
        (Some(whole), _) => {
            let _entered = sites.primary.context.enter()?;
            // SAFETY: the driver checks the address.
            handle = bytemuck::cast(unsafe { get!(cuIpcGetMemHandle(address)) }?.reserved);
            whole
        }
        (_, Some(whole)) => {
            let _entered = sites.own.context.enter()?;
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

pub fn import(chip: &'static Chip, Export { handle, file, .. }: Export) -> Result<Region> {
    let (ticket, sites): (Ticket, _) = (bytemuck::cast(handle), chip.sites()?);
    let (has_leftovers, is_in_own_context) = (chip.gates.tidy(), file.is_some() && sites.are_apart());
    let region = match file {
        Some(file) => map_file(chip, sites.own.context, &file, ticket.bytes as usize)?,
        None if is_from_peer(chip, &ticket) => return Ok(Region::new(address_of(ticket.address), || ())),
        // The driver may refuse new memory while the old at its address is mapped, which will pass.
        None => open_handle(sites.primary.context, ticket.handle)
            .map_err(|cause| if has_leftovers { error!(OutOfMemory, "{cause}") } else { cause })?,
    };
    let (address, start) = (region.address(), number_of(region.address()));
    lock(&chip.imports).push(start..start + ticket.bytes);
    Ok(Region::new(address, move || {
        let mut imports = lock(&chip.imports);
        // Several communicators may have opened the same.
        if let Some(index) = imports.iter().position(|range| range.start == start) {
            imports.swap_remove(index);
        }
        drop(imports);
        if is_in_own_context { drop(region) } else { chip.gates.drop_when_all_are_open(region) }
    }))
}

/// Whether it is memory of this process, on another GPU that this one reaches.
fn is_from_peer(chip: &Chip, ticket: &Ticket) -> bool {
    let facts = Facts::of(address_of(ticket.address));
    (ticket.process, ticket.id) == (process::id().into(), facts.id)
        && matches!(facts.kind(), Kind::Device(ordinal) if chip.has_peer(ordinal))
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

fn map_file(chip: &Chip, context: Context, file: &OwnedFd, bytes: usize) -> Result<Region> {
    let _entered = context.enter()?;
    // A `CUmemAccessDesc`, whose fields have other names in other toolkits.
    let access = [
        sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE as u32,
        chip.ordinal as u32,
        sys::CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE as u32,
    ];
    let descriptor = ptr::without_provenance_mut::<c_void>(file.as_raw_fd() as usize);
    // SAFETY: the addresses are new. The mapping keeps the memory, and the region undoes what has been done.
    unsafe {
        let start = get!(cuMemAddressReserve(bytes, 0, 0, 0))?;
        let undo = move || {
            sys::cuMemUnmap(start, bytes);
            sys::cuMemAddressFree(start, bytes)
        };
        let region = Region::new(address_of(start), context.later(undo));
        let memory = get!(cuMemImportFromShareableHandle(descriptor, AS_FILE))?;
        let mapped = call!(cuMemMap(start, bytes, 0, memory, 0));
        sys::cuMemRelease(memory);
        mapped.and_then(|()| call!(cuMemSetAccess(start, bytes, access.as_ptr().cast(), 1))).map(|()| region)
    }
}
