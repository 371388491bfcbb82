//! Memory that peers can map, and its registration.

use std::ffi::c_int;
use std::ptr;

use oxccl::backend::{MemoryKind, Region, error};
use oxccl::{Result, SharedBuffer, Window};

use crate::abi::Out;
use crate::comm::{COMMS, DEVICE, Owned};
use crate::status::{Status, boundary};
use crate::table::{Handle, Object, Table};
use crate::{group, stream};

const WINDOW_COLL_SYMMETRIC: c_int = 1;

/// A device's buffers are mapped as calls use them, and the host's gain nothing from one rank alone, so there is nothing to keep.
pub struct Registration;

impl Object for Region {
    const NAME: &str = "allocation";
    const TAG: u64 = 0xc3 << 48;
}

impl Object for Registration {
    const NAME: &str = "registration";
    const TAG: u64 = 0xc5 << 48;
}

impl Object for Box<Window> {
    const NAME: &str = "window";
    const TAG: u64 = 0xc7 << 48;
}

static ALLOCATIONS: Table<Region> = Table::new();
pub static REGISTRATIONS: Table<Owned<Registration>> = Table::new();
pub static WINDOWS: Table<Owned<Box<Window>>> = Table::new();

#[unsafe(no_mangle)]
extern "C" fn onecclMemAlloc(address: Out<*mut u8>, bytes: usize) -> Status {
    boundary("onecclMemAlloc", || {
        let place = address.cleared("ptr", ptr::null_mut())?;
        let region = match DEVICE.get().map_or(Ok(None), stream::chosen_device)? {
            Some(device) => device.allocate(MemoryKind::Device, bytes.max(1))?,
            None => {
                let buffer = SharedBuffer::<u8>::new(bytes)?;
                Region::new(buffer.as_raw(), move || drop(buffer))
            }
        };
        let address = region.address();
        ALLOCATIONS.insert(region).map(|_| place.set(address))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclMemFree(address: *mut u8) -> Status {
    boundary("onecclMemFree", || match ALLOCATIONS.iter().find(|buffer| buffer.address() == address) {
        Some(buffer) => buffer.close(),
        None if address.is_null() => Ok(()),
        None => Err(error!(InvalidArgument, "{address:p} is not a live allocation from onecclMemAlloc")),
    })
}

fn check_buffer(address: *mut u8, bytes: usize) -> Result<()> {
    match address.addr().checked_add(bytes) {
        _ if address.is_null() && bytes > 0 => Err(error!(InvalidArgument, "buff is a null pointer")),
        None => Err(error!(InvalidArgument, "buff runs past the end of the address space")),
        Some(_) => Ok(()),
    }
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommRegister(comm: Handle, address: *mut u8, bytes: usize, made: Out<Handle>) -> Status {
    boundary("onecclCommRegister", || {
        let (place, comm) = (made.cleared("handle", Handle::NULL)?, COMMS.get(comm)?);
        check_buffer(address, bytes)?;
        REGISTRATIONS.insert_for(&comm, Registration).map(|handle| place.set(handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommDeregister(comm: Handle, registration: Handle) -> Status {
    boundary("onecclCommDeregister", || REGISTRATIONS.get_for(&COMMS.get(comm)?, registration)?.close())
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommWindowRegister(
    comm: Handle,
    address: *mut u8,
    bytes: usize,
    window: Out<Handle>,
    flags: c_int,
) -> Status {
    boundary("onecclCommWindowRegister", || {
        let place = window.cleared("window", Handle::NULL).and_then(|place| match flags {
            0 | WINDOW_COLL_SYMMETRIC => check_buffer(address, bytes).map(|()| place),
            _ => Err(error!(InvalidArgument, "{flags:#x} is not a set of window flags")),
        });
        let arguments = place.and_then(|place| Ok((place, stream::device_of(address)?)));
        let address = address.expose_provenance();
        group::set_up_together(comm, arguments, move |comm, (place, device)| {
            let address = ptr::with_exposed_provenance_mut(address);
            let window = comm.core.register_on(device.as_deref(), address, bytes)?;
            WINDOWS.insert_for(comm, Box::new(window)).map(|handle| place.set(handle))
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommWindowDeregister(comm: Handle, window: Handle) -> Status {
    boundary("onecclCommWindowDeregister", || WINDOWS.get_for(&COMMS.get(comm)?, window)?.close())
}

enum Whose {
    Own,
    Rank(c_int),
    /// By its index among the ranks of this host.
    Neighbour(c_int),
}

fn pointer_into(window: Handle, offset: usize, whose: Whose, address: Out<*mut u8>) -> Result<()> {
    let (place, window) = (address.cleared("out_ptr", ptr::null_mut())?, WINDOWS.get(window)?);
    let rank = match (whose, window.value.neighbours()) {
        (Whose::Own, _) => window.value.rank(),
        (Whose::Rank(rank), _) => rank as usize,
        (Whose::Neighbour(index), ranks) => *ranks.get(index as usize).ok_or_else(|| {
            error!(InvalidArgument, "peer {index} is not among the {} ranks of this host", ranks.len())
        })?,
    };
    place.set(window.value.peer_pointer(rank, offset)?.unwrap_or_default());
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetPeerDevicePointer(
    window: Handle,
    offset: usize,
    peer: c_int,
    address: Out<*mut u8>,
) -> Status {
    boundary("onecclGetPeerDevicePointer", || pointer_into(window, offset, Whose::Rank(peer), address))
}

/// All ranks share a host, so the load-store team is the whole communicator.
#[unsafe(no_mangle)]
extern "C" fn onecclGetLsaDevicePointer(
    window: Handle,
    offset: usize,
    peer: c_int,
    address: Out<*mut u8>,
) -> Status {
    boundary("onecclGetLsaDevicePointer", || pointer_into(window, offset, Whose::Neighbour(peer), address))
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLocalDevicePointer(window: Handle, offset: usize, address: Out<*mut u8>) -> Status {
    boundary("onecclGetLocalDevicePointer", || pointer_into(window, offset, Whose::Own, address))
}
