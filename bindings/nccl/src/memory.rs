//! Memory that peers can map, and its registration.

use std::ffi::c_int;
use std::ptr;
use std::sync::atomic::Ordering;

use oxccl::Result;
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::memory::{self, Peer, pointer_into};
use oxccl_c_shared::table::Handle;

use crate::gpu;
use crate::rank::{RANKS, comm_handle};

/// `NCCL_WIN_COLL_SYMMETRIC`, and the `NCCL_WIN_STRICT_ORDERING` of later releases.
const WINDOW_FLAGS: c_int = 0b11;

/// NCCL gives a null handle when it declines to register, so programs hand those back.
fn release(comm: Handle, handle: Handle, how: fn(Handle, Handle) -> Result<()>) -> Result<()> {
    let comm = comm_handle(comm)?;
    if handle == Handle::NULL { Ok(()) } else { how(comm, handle) }
}

export! {
    fn ncclMemAlloc(address: Out<*mut u8>, bytes: usize) {
        let out = address.cleared("ptr", ptr::null_mut())?;
        memory::allocate(gpu::current_location()?, bytes).map(|address| out.set(address))
    }

    fn ncclMemFree(address: *mut u8) {
        memory::free(address, "ncclMemAlloc")
    }

    fn ncclCommRegister(comm: Handle, address: *mut u8, bytes: usize, made: Out<Handle>) {
        memory::register(comm_handle(comm)?, address, bytes, made)
    }

    fn ncclCommDeregister(comm: Handle, registration: Handle) {
        release(comm, registration, memory::deregister)
    }

    fn ncclCommWindowRegister(comm: Handle, address: *mut u8, bytes: usize, made: Out<Handle>, flags: c_int) {
        let location = memory::check_flags(flags, WINDOW_FLAGS).map(|()| gpu::location_of(address));
        let is_on_host = bytes > 0 && matches!(location, Ok(None));
        memory::open_window(comm_handle(comm)?, address, bytes, location, (true, false), made)?;
        if is_on_host {
            RANKS.get(comm)?.host_window.store(address, Ordering::Relaxed);
        }
        Ok(())
    }

    fn ncclCommWindowDeregister(comm: Handle, window: Handle) {
        release(comm, window, memory::close_window)
    }

    // These three are from later releases of NCCL.

    fn ncclWinGetUserPtr(comm: Handle, window: Handle, address: Out<*mut u8>) {
        comm_handle(comm).and_then(|_| pointer_into(window, 0, Peer::Own, address))
    }

    fn ncclGetPeerDevicePointer(window: Handle, offset: usize, peer: c_int, address: Out<*mut u8>) {
        pointer_into(window, offset, Peer::Rank(peer), address)
    }

    fn ncclGetLsaDevicePointer(window: Handle, offset: usize, peer: c_int, address: Out<*mut u8>) {
        pointer_into(window, offset, Peer::Neighbour(peer), address)
    }
}
