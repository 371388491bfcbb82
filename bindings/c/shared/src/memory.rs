//! Memory that peers can map, and its registration.

use std::ffi::c_int;
use std::ptr;
use std::sync::Arc;

use oxccl::backend::{Device, MemoryKind, Region, error};
use oxccl::internal::{DeviceComm, ForeignWindow, Step};
use oxccl::{Result, SharedBuffer};

use crate::abi::Out;
use crate::comm::{COMMS, Comm, Owned};
use crate::group;
use crate::index::Index;
use crate::table::{Handle, Object, Ref, Table};

/// Where memory lies: on a device, or with `None` on the host.
pub type Location = Option<Arc<dyn Device>>;

/// A local registration. It has no state, since peers map only windows, which all ranks register together.
pub(crate) struct Registration;

impl Object for Region {
    const NAME: &str = "allocation";
    const TAG: u64 = 0xc3 << 48;
}

impl Object for Registration {
    const NAME: &str = "registration";
    const TAG: u64 = 0xc5 << 48;
}

/// Its tag is below a window's, so a communicator releases it first. That ends the kernels which may use the windows.
impl Object for Box<DeviceComm> {
    const NAME: &str = "device communicator";
    const TAG: u64 = 0xbf << 48;
}

/// `oxccl/device.hpp` knows this tag, to tell a window that kernels cannot use.
impl Object for Box<ForeignWindow> {
    const NAME: &str = "window";
    const TAG: u64 = 0xc7 << 48;
}

static ALLOCATIONS: Table<Region> = Table::new();
static ALLOCATIONS_BY_ADDRESS: Index = Index::new();
pub(crate) static REGISTRATIONS: Table<Owned<Registration>> = Table::new();
pub(crate) static WINDOWS: Table<Owned<Box<ForeignWindow>>> = Table::new();
pub static DEVICE_COMMS: Table<Owned<Box<DeviceComm>>, 4096> = Table::new();
/// C knows a window that kernels can use by an address in device memory, and not by its handle.
static WINDOWS_BY_ADDRESS: Index = Index::new();

pub fn allocate(location: Location, bytes: usize) -> Result<*mut u8> {
    let region = match location {
        Some(device) => device.allocate(MemoryKind::Device, bytes.max(1))?,
        None => {
            let buffer = SharedBuffer::<u8>::new(bytes)?;
            Region::new(buffer.as_raw(), move || drop(buffer))
        }
    };
    let address = region.address();
    ALLOCATIONS_BY_ADDRESS.add(address.addr(), ALLOCATIONS.insert(region)?);
    Ok(address)
}

/// `allocator` is the API's name for [`allocate`].
pub fn free(address: *mut u8, allocator: &str) -> Result<()> {
    if address.is_null() {
        return Ok(());
    }
    let indexed = ALLOCATIONS_BY_ADDRESS.pop(address.addr()).and_then(|handle| ALLOCATIONS.try_get(handle));
    // A forked child's index lacks what it has inherited.
    match indexed.or_else(|| ALLOCATIONS.iter().find(|buffer| buffer.address() == address)) {
        Some(buffer) => buffer.close(),
        None => Err(error!(InvalidArgument, "{address:p} is not a live allocation from {allocator}")),
    }
}

fn check_buffer(address: *mut u8, bytes: usize) -> Result<()> {
    match address.addr().checked_add(bytes) {
        _ if address.is_null() && bytes > 0 => Err(error!(InvalidArgument, "buff is a null pointer")),
        None => Err(error!(InvalidArgument, "buff runs past the end of the address space")),
        Some(_) => Ok(()),
    }
}

pub fn register(comm: Handle, address: *mut u8, bytes: usize, made: Out<Handle>) -> Result<()> {
    let (out, comm) = (made.cleared("handle", Handle::NULL)?, COMMS.get(comm)?);
    check_buffer(address, bytes)?;
    REGISTRATIONS.insert_for(&comm, Registration).map(|handle| out.set(handle))
}

pub fn deregister(comm: Handle, registration: Handle) -> Result<()> {
    REGISTRATIONS.close_for(&COMMS.get(comm)?, registration)
}

pub fn check_flags(flags: c_int, known: c_int) -> Result<()> {
    match flags & !known {
        0 => Ok(()),
        _ => Err(error!(InvalidArgument, "{flags:#x} is not a set of window flags")),
    }
}

/// A collective. If `location` is an error, the call is rejected, and still takes a sequence number.
pub fn open_window(
    comm: Handle,
    address: *mut u8,
    bytes: usize,
    location: Result<Location>,
    (takes_host_calls, is_for_kernels): (bool, bool),
    made: Out<Handle>,
) -> Result<()> {
    let out = made.cleared("window", Handle::NULL);
    let arguments =
        out.and_then(|out| check_buffer(address, bytes).and(location).map(|location| (out, location)));
    let address = address.expose_provenance();
    group::set_up_collective(comm, arguments, move |comm, (out, location)| {
        let buffer = (ptr::with_exposed_provenance_mut(address), bytes);
        // SAFETY: the headers ask this of the caller.
        let window = unsafe {
            ForeignWindow::register(&comm.core, location, buffer, takes_host_calls, is_for_kernels)
        }?;
        let on_device = window.device_handle().map(<*mut u8>::expose_provenance);
        let handle = WINDOWS.insert_for(comm, Box::new(window))?;
        on_device.inspect(|&address| WINDOWS_BY_ADDRESS.add(address, handle));
        out.set(on_device.map_or(handle, |address| Handle(address as u64)));
        Ok(())
    })
}

/// The handle in [`WINDOWS`] for what C has.
fn handle_of(window: Handle) -> Handle {
    match WINDOWS.try_get(window) {
        Some(_) => window,
        None => WINDOWS_BY_ADDRESS.first(window.0 as usize).unwrap_or(window),
    }
}

pub(crate) fn forget_address(window: &Ref<Owned<Box<ForeignWindow>>>) {
    window
        .value
        .device_handle()
        .inspect(|address| WINDOWS_BY_ADDRESS.remove(address.addr(), window.handle()));
}

pub fn close_window(comm: Handle, window: Handle) -> Result<()> {
    let (comm, window) = (COMMS.get(comm)?, handle_of(window));
    forget_address(&WINDOWS.get_for(&comm, window)?);
    WINDOWS.close_for(&comm, window)
}

/// Checks a put from `address`, or a get to it. The window's device is the one for its copies.
pub fn transfer_step(
    comm: &Ref<Comm>,
    is_put: bool,
    (window, peer, offset): (Handle, c_int, usize),
    (address, bytes): (*mut u8, usize),
) -> Result<(Step, Ref<Owned<Box<ForeignWindow>>>)> {
    let window = WINDOWS.get_for(comm, handle_of(window))?;
    check_buffer(address, bytes)?;
    let step = window.value.transfer_step(&comm.core, is_put, (peer as usize, offset), (address, bytes))?;
    Ok((step, window))
}

pub enum Peer {
    Own,
    Rank(c_int),
    /// By its index among the ranks of this host.
    Neighbour(c_int),
}

pub fn pointer_into(window: Handle, offset: usize, peer: Peer, address: Out<*mut u8>) -> Result<()> {
    let (out, window) = (address.cleared("out_ptr", ptr::null_mut())?, WINDOWS.get(handle_of(window))?);
    let window = window.value.window();
    let rank = match (peer, window.neighbours()) {
        (Peer::Own, _) => window.rank(),
        (Peer::Rank(rank), _) => rank as usize,
        (Peer::Neighbour(index), ranks) => *ranks.get(index as usize).ok_or_else(|| {
            error!(InvalidArgument, "peer {index} is not among the {} ranks of this host", ranks.len())
        })?,
    };
    out.set(window.peer_pointer(rank, offset)?.unwrap_or_default());
    Ok(())
}
