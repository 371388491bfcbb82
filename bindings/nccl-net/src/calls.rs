//! The calls that NCCL makes, in one form for all versions of its interface.
//!
//! # Safety
//! NCCL passes valid pointers, and objects that the plugin gave it and that it has not closed. One of its
//! threads may register memory with a connection while another sends on it.

use std::ffi::{c_int, c_void};
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard};

use oxccl_backend::{Error, Result, error};
use oxccl_os::process::lock;

use crate::connecting::{self, ConnectorId, Context};
use crate::connection::{Connection, MAX_REQUESTS, RequestKind, Span};
use crate::devices::Device;
use crate::handshake::{ConnectProgress, Connector, Listener, ListenerInfo};
use crate::log::{self, Logger, Status, boundary};
use crate::{gpu_direct, settings};

/// `NCCL_PTR_HOST`, `NCCL_PTR_CUDA` and `NCCL_PTR_DMABUF`.
pub const HOST_MEMORY: c_int = 1;
pub const DEVICE_MEMORY: c_int = 2;
pub const DMA_BUF: c_int = 4;

/// `NCCL_NET_OPTIONAL_RECV_COMPLETION`: NCCL puts it in place of the request if the GPU polls the receive's
/// memory, and does not wait for its completion.
const OPTIONAL_COMPLETION: usize = 1;

/// Set if NCCL may use a protocol in which the GPU polls a receive's memory (LL or LL128), and will not say
/// for which receives.
static GPU_POLLS_ALL: AtomicBool = AtomicBool::new(false);

/// What NCCL carries from a listener to a sender, in 128 bytes of any alignment.
#[repr(C, packed)]
pub struct Handle {
    info: ListenerInfo,
    /// The connection attempt in progress. NCCL passes the same copy to each call of `connect`, and offers
    /// nowhere else to keep state.
    connector: Option<ConnectorId>,
}

const _: () = assert!(size_of::<Handle>() <= 128);

/// A connection as NCCL holds it. A request is its address, with the request's index in the low bits.
#[repr(align(32))]
pub struct Comm(Mutex<Box<Connection>>);

const _: () = assert!(align_of::<Comm>() >= MAX_REQUESTS);

impl Comm {
    fn into_raw(connection: Box<Connection>) -> *mut Self {
        Box::into_raw(Box::new(Self(Mutex::new(connection))))
    }

    fn lock(&self) -> MutexGuard<'_, Box<Connection>> {
        lock(&self.0)
    }

    /// # Safety
    /// As for [`Connection::post`].
    unsafe fn post(&self, kind: RequestKind, span: Span, request: &mut *const Self) -> Result<()> {
        *request = ptr::null();
        // SAFETY: guaranteed by the caller.
        if let Some(index) = unsafe { self.lock().post(kind, span) }? {
            *request = ptr::from_ref(self).map_addr(|address| address | index);
        }
        Ok(())
    }
}

/// `has_optional_completion` is whether this version of the interface has [`OPTIONAL_COMPLETION`].
pub fn init(logger: Logger, has_optional_completion: bool) -> Status {
    boundary(|| {
        log::write_to(logger);
        let marks_polled_receives = has_optional_completion && settings::allows_optional_completion();
        GPU_POLLS_ALL
            .store(!marks_polled_receives && !settings::has_only_simple_protocol(), Ordering::Relaxed);
        let declined = |cause: Error| Error::new(cause.kind(), format!("the plugin cannot be used: {cause}"));
        for (index, device) in Device::all().map_err(declined)?.iter().enumerate() {
            log::info(&format!("Using [{index}] {}", device.description));
        }
        Ok(())
    })
}

pub extern "C" fn devices(count: &mut c_int) -> Status {
    boundary(|| Device::all().map(|all| *count = all.len() as c_int))
}

pub unsafe extern "C" fn listen(device: c_int, handle: *mut Handle, listener: &mut *mut Listener) -> Status {
    boundary(|| {
        let new = Box::new(Listener::new(Device::numbered(device)?)?);
        // SAFETY: there is room for it.
        unsafe { handle.write(Handle { info: new.info, connector: None }) };
        *listener = Box::into_raw(new);
        Ok(())
    })
}

/// Leaves `comm` null until it has connected.
pub fn connect(context: Context, device: c_int, handle: &mut Handle, comm: &mut *mut Comm) -> Status {
    boundary(|| {
        *comm = null_mut();
        let earlier = { handle.connector }.filter(|_| { handle.info }.is_ours());
        let connector = match earlier.and_then(connecting::resume) {
            Some(connector) => connector,
            None => {
                connecting::drop_stale();
                Box::new(Connector::new(Device::numbered(device)?, handle.info)?)
            }
        };
        match connector.step()? {
            ConnectProgress::Pending(connector) => {
                handle.connector = Some(connecting::park(context, connector))
            }
            ConnectProgress::Connected(connection) => *comm = Comm::into_raw(connection),
        }
        Ok(())
    })
}

/// Leaves `comm` null until a sender has connected.
pub extern "C" fn accept(listener: &mut Listener, comm: &mut *mut Comm) -> Status {
    *comm = null_mut();
    boundary(|| listener.step().map(|connection| *comm = connection.map_or(null_mut(), Comm::into_raw)))
}

pub unsafe extern "C" fn register(
    comm: &Comm,
    address: *mut u8,
    bytes: usize,
    kind: c_int,
    registration: &mut *mut Span,
) -> Status {
    boundary(|| {
        let span = Span { address, bytes };
        // SAFETY: NCCL keeps the memory until it has deregistered it.
        unsafe {
            if kind == HOST_MEMORY {
                comm.lock().register(span)?;
            } else {
                let memory = require_device_memory(kind).and_then(|()| gpu_direct::export(span))?;
                comm.lock().register_device(&memory)?;
            }
        }
        *registration = Box::into_raw(Box::new(span));
        Ok(())
    })
}

/// NCCL closes `file` afterwards.
pub unsafe extern "C" fn register_dma_buf(
    comm: &Comm,
    address: *mut u8,
    bytes: usize,
    kind: c_int,
    offset: u64,
    file: RawFd,
    registration: &mut *mut Span,
) -> Status {
    // SAFETY: the descriptor is open, and NCCL keeps the memory until it has deregistered it.
    boundary(|| unsafe {
        require_device_memory(kind)?;
        let file = BorrowedFd::borrow_raw(file).try_clone_to_owned();
        let (file, span) =
            (file.map_err(|cause| Error::system("keep a dma-buf", cause))?, Span { address, bytes });
        let memory = gpu_direct::describe(span, file, offset as usize)?;
        comm.lock().register_device(&memory)?;
        *registration = Box::into_raw(Box::new(span));
        Ok(())
    })
}

fn require_device_memory(kind: c_int) -> Result<()> {
    if kind == DEVICE_MEMORY && Device::all()?.iter().any(|device| device.takes_device_memory) {
        return Ok(());
    }
    Err(error!(InvalidArgument, "only host memory can be registered, not memory of type {kind}"))
}

pub extern "C" fn deregister(comm: &Comm, registration: Option<Box<Span>>) -> Status {
    boundary(|| {
        if let Some(span) = registration {
            comm.lock().deregister(*span);
        }
        Ok(())
    })
}

/// The tag is unused: it only chooses among the buffers of a grouped receive, which the plugin does not
/// offer.
pub unsafe extern "C" fn send(
    comm: &Comm,
    address: *mut u8,
    bytes: usize,
    _tag: c_int,
    _registration: *mut c_void,
    request: &mut *const Comm,
) -> Status {
    // SAFETY: NCCL keeps the memory until the request has finished, or it has deregistered it.
    boundary(|| unsafe { comm.post(RequestKind::Send, Span { address, bytes }, request) })
}

pub unsafe extern "C" fn receive(
    comm: &Comm,
    buffers: c_int,
    address: &*mut u8,
    bytes: &usize,
    _tags: *const c_int,
    _registrations: *mut c_void,
    request: &mut *const Comm,
) -> Status {
    let is_polled_by_gpu = request.addr() == OPTIONAL_COMPLETION || GPU_POLLS_ALL.load(Ordering::Relaxed);
    let kind = if is_polled_by_gpu { RequestKind::PolledReceive } else { RequestKind::Receive };
    boundary(|| {
        if buffers != 1 {
            return Err(error!(InvalidArgument, "a receive has {buffers} buffers, but maxRecvs is 1"));
        }
        // SAFETY: as for a send.
        unsafe { comm.post(kind, Span { address: *address, bytes: *bytes }, request) }
    })
}

/// A null request says that no flush is needed: a receive of device memory finishes only after its own.
pub extern "C" fn flush(
    _comm: &Comm,
    _buffers: c_int,
    _addresses: *const c_void,
    _sizes: *const c_int,
    _registrations: *mut c_void,
    request: &mut *const Comm,
) -> Status {
    *request = ptr::null();
    Status::Success
}

pub unsafe extern "C" fn test(request: *const Comm, done: &mut c_int, bytes: Option<&mut c_int>) -> Status {
    *done = 0;
    boundary(|| {
        let index = request.addr() % align_of::<Comm>();
        // SAFETY: the request came from `Comm::post`.
        let comm = unsafe { &*request.byte_sub(index) };
        if let Some(length) = comm.lock().test(index)? {
            *done = 1;
            if let Some(bytes) = bytes {
                *bytes = length as c_int;
            }
        }
        Ok(())
    })
}

pub extern "C" fn close<T>(object: Option<Box<T>>) -> Status {
    boundary(|| {
        drop(object);
        Ok(())
    })
}
