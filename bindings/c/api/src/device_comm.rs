//! Device communicators, which the application's own kernels take by value.

use std::cell::Cell;
use std::ffi::{c_int, c_void};

use oxccl::Result;
use oxccl::backend::error;
use oxccl::internal::{DeviceComm, DeviceCommNeeds};
use oxccl_c_shared::abi::Out;
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::comm::COMMS;
use oxccl_c_shared::group;
use oxccl_c_shared::memory::DEVICE_COMMS;
use oxccl_c_shared::table::Handle;

use crate::status::Status;
use crate::stream;

/// An `onecclDevComm_t`.
type Value = [u64; 8];

thread_local! {
    /// This thread's last creation failed because the devices cannot have a device communicator.
    static IS_UNSUPPORTED: Cell<bool> = const { Cell::new(false) };
}

/// # Safety
/// `stream` is null, or what the header asks for.
unsafe fn create(
    function: &str,
    comm: Handle,
    needs: Result<DeviceCommNeeds>,
    (stream, is_for_oneccl): (*mut c_void, bool),
    made: Out<Value>,
) -> Status {
    IS_UNSUPPORTED.set(false);
    let status = boundary(function, || {
        let (out, index) = (made.cleared("dev_comm", [0; 8]), COMMS.get(comm)?.device);
        let device = || match stream.is_null() {
            true => stream::chosen_device(index),
            // SAFETY: by this function's own condition.
            false => Ok(Some(unsafe { stream::decode(stream) }?.stream.device())),
        };
        let arguments = out.and_then(|out| Ok((out, needs?, device()?)));
        group::set_up_collective(comm, arguments, move |comm, (out, needs, device)| {
            let made = DeviceComm::new(&comm.core, device, needs, is_for_oneccl)?;
            let made = made.inspect_err(|_| IS_UNSUPPORTED.set(true))?;
            let value = made.value();
            DEVICE_COMMS.insert_for(comm, Box::new(made)).map(|_| out.set(value))
        })
    });
    // Programs for oneCCL take this code as the sign to do without.
    if IS_UNSUPPORTED.get() { Status::NotImplemented } else { status }
}

#[unsafe(no_mangle)]
extern "C" fn onecclDevCommCreate(comm: Handle, barriers: Option<&c_int>, made: Out<Value>) -> Status {
    let needs = barriers.map(|&barriers| DeviceCommNeeds { barriers, signals: 0 });
    let needs = needs.ok_or_else(|| error!(InvalidArgument, "reqs is a null pointer"));
    // SAFETY: there is no stream.
    unsafe { create("onecclDevCommCreate", comm, needs, (std::ptr::null_mut(), true), made) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn oxcclDevCommCreate(
    comm: Handle,
    barriers: c_int,
    signals: c_int,
    stream: *mut c_void,
    made: Out<Value>,
) -> Status {
    // SAFETY: the header asks this of the caller.
    unsafe {
        create("oxcclDevCommCreate", comm, Ok(DeviceCommNeeds { barriers, signals }), (stream, false), made)
    }
}

#[unsafe(no_mangle)]
extern "C" fn onecclDevCommDestroy(comm: Handle, value: Option<&Value>) -> Status {
    boundary("onecclDevCommDestroy", || {
        let comm = COMMS.get(comm)?;
        let value = value.ok_or_else(|| error!(InvalidArgument, "dev_comm is a null pointer"))?;
        let found = DEVICE_COMMS.iter().find(|known| known.value.value() == *value);
        let found =
            found.ok_or_else(|| error!(InvalidArgument, "dev_comm is not a live device communicator"))?;
        // This releases the kernels that a failure has stopped, so the program must hear of it.
        let outcome =
            comm.core.status_of_calls().or_else(|_| oxccl::internal::unreported_failure(&comm.core));
        DEVICE_COMMS.close_for(&comm, found.handle()).and(outcome)
    })
}
