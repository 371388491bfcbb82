//! The `ncclNet_t` function tables. NCCL uses the newest version that it knows.
//!
//! | Version | Serves NCCL |
//! |---|---|
//! | 6 | 2.13 to 2.23 |
//! | 9 | 2.24 to 2.27 |
//! | 11 | 2.28 and later |
//!
//! The safety of every function rests on what [`crate::calls`] expects of NCCL.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;

use crate::calls::{self, Comm, DEVICE_MEMORY, DMA_BUF, HOST_MEMORY, Handle};
use crate::connecting::{self, Context};
use crate::connection::Span;
use crate::devices::Device;
use crate::handshake::Listener;
use crate::log::{Logger, Status, boundary};

const NAME: &CStr = c"oxccl";

/// An argument that the plugin ignores: a config, a profiler's handle, or a request for offload.
type Unused = *mut c_void;

/// A function that the plugin does not have.
const ABSENT: *const () = ptr::null();

/// The members that all versions have. The types of the functions differ, and are at their definitions.
#[repr(C)]
struct Table<const MORE: usize> {
    name: *const c_char,
    init: *const (),
    devices: *const (),
    get_properties: *const (),
    listen: *const (),
    connect: *const (),
    accept: *const (),
    register: *const (),
    register_dma_buf: *const (),
    deregister: *const (),
    send: *const (),
    receive: *const (),
    flush: *const (),
    test: *const (),
    close_send: *const (),
    close_receive: *const (),
    close_listen: *const (),
    more: [*const (); MORE],
}

// SAFETY: it points only to code and constants.
unsafe impl<const MORE: usize> Sync for Table<MORE> {}

impl<const MORE: usize> Table<MORE> {
    /// The functions of version 9, from which the others differ little.
    const fn with(more: [*const (); MORE]) -> Self {
        Self {
            name: NAME.as_ptr(),
            init: init_v9 as _,
            devices: calls::devices as _,
            get_properties: properties_v9 as _,
            listen: calls::listen as _,
            connect: connect_v9 as _,
            accept: accept_v9 as _,
            register: calls::register as _,
            register_dma_buf: calls::register_dma_buf as _,
            deregister: calls::deregister as _,
            send: calls::send as _,
            receive: calls::receive as _,
            flush: calls::flush as _,
            test: calls::test as _,
            close_send: calls::close::<Comm> as _,
            close_receive: calls::close::<Comm> as _,
            close_listen: calls::close::<Listener> as _,
            more,
        }
    }
}

#[unsafe(export_name = "ncclNetPlugin_v6")]
static V6: Table<0> = Table {
    init: init_v6 as _,
    get_properties: properties_v6 as _,
    connect: connect_v6 as _,
    accept: calls::accept as _,
    register: register_v6 as _,
    send: send_v6 as _,
    receive: receive_v6 as _,
    ..Table::with([])
};

/// It adds `getDeviceMr`, `irecvConsumed` and `makeVDevice`.
#[unsafe(export_name = "ncclNetPlugin_v9")]
static V9: Table<3> = Table::with([ABSENT; 3]);

/// It adds `finalize` and `setNetAttr`.
#[unsafe(export_name = "ncclNetPlugin_v11")]
static V11: Table<5> = Table {
    init: init_v11 as _,
    get_properties: properties_v11 as _,
    listen: listen_v11 as _,
    connect: connect_v11 as _,
    send: send_v11 as _,
    receive: receive_v11 as _,
    ..Table::with([ABSENT, ABSENT, ABSENT, finalize_v11 as _, ABSENT])
};

#[repr(C)]
struct Identity {
    name: *const c_char,
    pci_path: *const c_char,
    guid: u64,
}

#[repr(C)]
struct Capacity {
    speed: c_int,
    port: c_int,
    latency: f32,
    max_comms: c_int,
    max_receives: c_int,
}

#[repr(C)]
struct PropertiesV6 {
    identity: Identity,
    memory_kinds: c_int,
    capacity: Capacity,
}

#[repr(C)]
struct PropertiesV9 {
    identity: Identity,
    memory_kinds: c_int,
    registration_is_global: c_int,
    force_flush: c_int,
    capacity: Capacity,
    offload_type: c_int,
    offload_version: c_int,
    physical_count: c_int,
    physical_devices: [c_int; 4],
    max_point_to_point_bytes: usize,
    max_collective_bytes: usize,
}

#[repr(C)]
struct PropertiesV11 {
    earlier: PropertiesV9,
    max_multi_requests: c_int,
}

/// Writes the properties of a device, in the form that `convert` gives them.
unsafe fn describe<T>(index: c_int, target: *mut T, convert: fn(PropertiesV9) -> T) -> Status {
    boundary(|| {
        let device = Device::numbered(index)?;
        let pci_path = device.pci_path.as_deref().map_or(ptr::null(), CStr::as_ptr);
        let properties = PropertiesV9 {
            identity: Identity { name: device.name.as_ptr(), pci_path, guid: index as u64 },
            memory_kinds: HOST_MEMORY | if device.takes_device_memory { DEVICE_MEMORY | DMA_BUF } else { 0 },
            registration_is_global: 0,
            force_flush: 0,
            // Grouped receives serve only GPUs that send through one another, from device memory.
            capacity: Capacity {
                speed: device.speed,
                port: 0,
                latency: 0.0,
                max_comms: 1 << 16,
                max_receives: 1,
            },
            offload_type: 0,
            offload_version: 0,
            physical_count: 1,
            physical_devices: [index, 0, 0, 0],
            max_point_to_point_bytes: oxccl_ofi::Pair::LONGEST_MESSAGE,
            max_collective_bytes: oxccl_ofi::Pair::LONGEST_MESSAGE,
        };
        // SAFETY: NCCL has room for it.
        unsafe { target.write(convert(properties)) };
        Ok(())
    })
}

unsafe extern "C" fn properties_v6(device: c_int, target: *mut PropertiesV6) -> Status {
    let convert = |PropertiesV9 { identity, memory_kinds, capacity, .. }| PropertiesV6 {
        identity,
        memory_kinds,
        capacity,
    };
    // SAFETY: see the module.
    unsafe { describe(device, target, convert) }
}

unsafe extern "C" fn properties_v9(device: c_int, target: *mut PropertiesV9) -> Status {
    // SAFETY: see the module.
    unsafe { describe(device, target, |properties| properties) }
}

unsafe extern "C" fn properties_v11(device: c_int, target: *mut PropertiesV11) -> Status {
    // SAFETY: see the module.
    unsafe { describe(device, target, |earlier| PropertiesV11 { earlier, max_multi_requests: 1 }) }
}

/// A buffer of 2 to 4 GiB comes as a negative `int`.
fn widen(bytes: c_int) -> usize {
    bytes.cast_unsigned() as usize
}

extern "C" fn init_v6(logger: Logger) -> Status {
    calls::init(logger, false)
}

extern "C" fn connect_v6(device: c_int, handle: &mut Handle, comm: &mut *mut Comm) -> Status {
    calls::connect(Context::NONE, device, handle, comm)
}

unsafe extern "C" fn register_v6(
    comm: &Comm,
    address: *mut u8,
    bytes: c_int,
    kind: c_int,
    registration: &mut *mut Span,
) -> Status {
    // SAFETY: see the module.
    unsafe { calls::register(comm, address, widen(bytes), kind, registration) }
}

unsafe extern "C" fn send_v6(
    comm: &Comm,
    address: *mut u8,
    bytes: c_int,
    tag: c_int,
    registration: Unused,
    request: &mut *const Comm,
) -> Status {
    // SAFETY: see the module.
    unsafe { calls::send(comm, address, widen(bytes), tag, registration, request) }
}

unsafe extern "C" fn receive_v6(
    comm: &Comm,
    buffers: c_int,
    address: &*mut u8,
    bytes: &c_int,
    tags: *const c_int,
    registrations: Unused,
    request: &mut *const Comm,
) -> Status {
    // In this version its old value means nothing.
    *request = ptr::null();
    // SAFETY: see the module.
    unsafe { calls::receive(comm, buffers, address, &widen(*bytes), tags, registrations, request) }
}

extern "C" fn init_v9(logger: Logger) -> Status {
    calls::init(logger, true)
}

extern "C" fn connect_v9(device: c_int, handle: &mut Handle, comm: &mut *mut Comm, _: Unused) -> Status {
    connect_v6(device, handle, comm)
}

extern "C" fn accept_v9(listener: &mut Listener, comm: &mut *mut Comm, _: Unused) -> Status {
    calls::accept(listener, comm)
}

/// NCCL calls it for each communicator.
extern "C" fn init_v11(
    context: &mut Context,
    _id: u64,
    _config: Unused,
    logger: Logger,
    _: Unused,
) -> Status {
    let status = init_v9(logger);
    // If this fails, NCCL goes on to its other networks with the same context, and one of them frees it.
    if let Status::Success = status {
        *context = Context::unique();
    }
    status
}

/// NCCL also calls it after `init` has failed.
extern "C" fn finalize_v11(context: Context) -> Status {
    boundary(|| {
        connecting::drop_all(context);
        Ok(())
    })
}

unsafe extern "C" fn listen_v11(
    _: Unused,
    device: c_int,
    handle: *mut Handle,
    listener: &mut *mut Listener,
) -> Status {
    // SAFETY: see the module.
    unsafe { calls::listen(device, handle, listener) }
}

extern "C" fn connect_v11(
    context: Context,
    device: c_int,
    handle: &mut Handle,
    comm: &mut *mut Comm,
    _: Unused,
) -> Status {
    calls::connect(context, device, handle, comm)
}

unsafe extern "C" fn send_v11(
    comm: &Comm,
    address: *mut u8,
    bytes: usize,
    tag: c_int,
    registration: Unused,
    _: Unused,
    request: &mut *const Comm,
) -> Status {
    // SAFETY: see the module.
    unsafe { calls::send(comm, address, bytes, tag, registration, request) }
}

unsafe extern "C" fn receive_v11(
    comm: &Comm,
    buffers: c_int,
    address: &*mut u8,
    bytes: &usize,
    tags: *const c_int,
    registrations: Unused,
    _: Unused,
    request: &mut *const Comm,
) -> Status {
    // SAFETY: see the module.
    unsafe { calls::receive(comm, buffers, address, bytes, tags, registrations, request) }
}
