//! The host's puts, gets and signals.

use std::ffi::c_int;

use oxccl::Result;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::comm::COMMS;
use oxccl_c_shared::memory::transfer_step;
use oxccl_c_shared::table::Handle;

use crate::status::Status;

/// # Safety
/// The buffer and the peer's part of the window are valid.
unsafe fn transfer(
    comm: Handle,
    is_put: bool,
    place: (Handle, c_int, usize),
    buffer: (*mut u8, usize),
) -> Result<()> {
    let comm = COMMS.get(comm)?;
    let (step, window) = transfer_step(&comm, is_put, place, buffer)?;
    // SAFETY: by this function's own condition.
    unsafe { comm.core.run_step(&step, window.value.device(), &|| ()) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclPut(
    input: *mut u8,
    bytes: usize,
    peer: c_int,
    window: Handle,
    offset: usize,
    comm: Handle,
) -> Status {
    // SAFETY: the header asks this of the caller.
    boundary("oxcclPut", || unsafe { transfer(comm, true, (window, peer, offset), (input, bytes)) })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclGet(
    output: *mut u8,
    bytes: usize,
    peer: c_int,
    window: Handle,
    offset: usize,
    comm: Handle,
) -> Status {
    // SAFETY: the header asks this of the caller.
    boundary("oxcclGet", || unsafe { transfer(comm, false, (window, peer, offset), (output, bytes)) })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclSignal(peer: c_int, index: c_int, comm: Handle) -> Status {
    boundary("oxcclSignal", || COMMS.get(comm)?.core.signal(peer as usize, index as usize))
}

#[unsafe(no_mangle)]
extern "C" fn oxcclWaitSignal(peer: c_int, index: c_int, count: c_int, comm: Handle) -> Status {
    boundary("oxcclWaitSignal", || {
        COMMS.get(comm)?.core.wait_signal(peer as usize, index as usize, count as usize)
    })
}

#[unsafe(no_mangle)]
extern "C" fn oxcclFlushPuts(comm: Handle) -> Status {
    boundary("oxcclFlushPuts", || COMMS.get(comm)?.core.flush_puts())
}
