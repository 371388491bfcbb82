//! Memory that peers can map, and its registration.

use std::ffi::c_int;
use std::ptr;

use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::memory::{self, Peer, pointer_into};
use oxccl_c_shared::table::Handle;

use crate::comm::DEVICE;
use crate::status::Status;
use crate::stream;

const WINDOW_COLL_SYMMETRIC: c_int = 1;
const WINDOW_ONE_SIDED: c_int = 0x100;

#[unsafe(no_mangle)]
extern "C" fn onecclMemAlloc(address: Out<*mut u8>, bytes: usize) -> Status {
    boundary("onecclMemAlloc", || {
        let out = address.cleared("ptr", ptr::null_mut())?;
        let device = DEVICE.get().map_or(Ok(None), stream::chosen_device)?;
        memory::allocate(device, bytes).map(|address| out.set(address))
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclMemFree(address: *mut u8) -> Status {
    boundary("onecclMemFree", || memory::free(address, "onecclMemAlloc"))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommRegister(comm: Handle, address: *mut u8, bytes: usize, made: Out<Handle>) -> Status {
    boundary("onecclCommRegister", || memory::register(comm, address, bytes, made))
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommDeregister(comm: Handle, registration: Handle) -> Status {
    boundary("onecclCommDeregister", || memory::deregister(comm, registration))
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
        let device = memory::check_flags(flags, WINDOW_COLL_SYMMETRIC | WINDOW_ONE_SIDED)
            .and_then(|()| stream::device_of(address));
        memory::open_window(comm, address, bytes, device, (flags & WINDOW_ONE_SIDED != 0, true), window)
    })
}

#[unsafe(no_mangle)]
extern "C" fn onecclCommWindowDeregister(comm: Handle, window: Handle) -> Status {
    boundary("onecclCommWindowDeregister", || memory::close_window(comm, window))
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetPeerDevicePointer(
    window: Handle,
    offset: usize,
    peer: c_int,
    address: Out<*mut u8>,
) -> Status {
    boundary("onecclGetPeerDevicePointer", || pointer_into(window, offset, Peer::Rank(peer), address))
}

/// The load-store accessible (LSA) team is the ranks of this host.
#[unsafe(no_mangle)]
extern "C" fn onecclGetLsaDevicePointer(
    window: Handle,
    offset: usize,
    peer: c_int,
    address: Out<*mut u8>,
) -> Status {
    boundary("onecclGetLsaDevicePointer", || pointer_into(window, offset, Peer::Neighbour(peer), address))
}

#[unsafe(no_mangle)]
extern "C" fn onecclGetLocalDevicePointer(window: Handle, offset: usize, address: Out<*mut u8>) -> Status {
    boundary("onecclGetLocalDevicePointer", || pointer_into(window, offset, Peer::Own, address))
}
