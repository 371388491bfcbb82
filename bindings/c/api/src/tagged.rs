//! Tagged sends and receives.

use std::ffi::c_int;
use std::ptr;

use oxccl::{DataType, Operation, RawBuffers, Result};
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::comm::COMMS;
use oxccl_c_shared::group;
use oxccl_c_shared::plain::{MessageStatus, StatusOut};
use oxccl_c_shared::table::Handle;

use crate::status::Status;

const ANY_RANK: c_int = -1;

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclSendTagged(
    input: *const u8,
    bytes: usize,
    peer: c_int,
    tag: u64,
    comm: Handle,
) -> Status {
    // SAFETY: the header asks this of the caller.
    let buffers = unsafe { RawBuffers::new(input, ptr::null_mut(), bytes, DataType::U8) };
    boundary("oxcclSendTagged", || {
        run(comm, Operation::SendTagged { to: peer as usize, tag }, buffers, StatusOut::NONE)
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclRecvTagged(
    output: *mut u8,
    bytes: usize,
    peer: c_int,
    tag: u64,
    comm: Handle,
    status: *mut MessageStatus,
) -> Status {
    // SAFETY: the header asks this of the caller.
    let (buffers, status) =
        unsafe { (RawBuffers::new(ptr::null(), output, bytes, DataType::U8), StatusOut::new(status)) };
    let from = (peer != ANY_RANK).then_some(peer as usize);
    boundary("oxcclRecvTagged", || run(comm, Operation::RecvTagged { from, tag }, buffers, status))
}

/// Makes the call, or adds it to the open group. It keeps no order with calls that are not tagged.
fn run(comm: Handle, operation: Operation<'_>, buffers: RawBuffers, status: StatusOut) -> Result<()> {
    status.set(None);
    let comm = COMMS.get(comm)?;
    if group::is_open() {
        return group::defer_plain(comm, operation, buffers, status);
    }
    comm.core.run_with_status(operation, buffers).map(|received| status.set(received))
}
