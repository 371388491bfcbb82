//! The calls that NCCL makes, in one form for all versions of its interface.
//!
//! # Safety
//! NCCL passes valid pointers, and objects that the plugin gave it and that it has not closed. One of its
//! threads may register memory with a connection while another sends on it.

use std::ffi::{c_int, c_void};
use std::ptr::{self, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use oxccl_backend::{Error, Result, error};

use crate::connection::{Connection, Errand, MAX_REQUESTS, Span};
use crate::devices::Device;
use crate::dialling::{self, Context, Ticket};
use crate::handshake::{Dialled, Dialler, Invitation, Listener};
use crate::log::{self, Logger, Status, answer};
use crate::settings;

/// `NCCL_PTR_HOST`.
pub const HOST_MEMORY: c_int = 1;

/// `NCCL_NET_OPTIONAL_RECV_COMPLETION`: NCCL puts it in place of the request if the GPU will not wait to be
/// told that the receive has finished.
const OPTIONAL_COMPLETION: usize = 1;

/// NCCL may use a protocol in which the GPU watches a receive, and will not say when.
static WATCHES_ALL: AtomicBool = AtomicBool::new(false);

/// What NCCL carries from a listener to a sender, in 128 bytes of any alignment.
#[repr(C, packed)]
pub struct Handle {
    invitation: Invitation,
    /// NCCL passes the sender the same copy until it has connected, and has no other place for this.
    dialler: Option<Ticket>,
}

const _: () = assert!(size_of::<Handle>() <= 128);

/// A connection as NCCL holds it. A request is its address, with the request's index in the low bits.
#[repr(align(32))]
pub struct Comm(Mutex<Box<Connection>>);

const _: () = assert!(align_of::<Comm>() >= MAX_REQUESTS);

impl Comm {
    fn hand_out(connection: Box<Connection>) -> *mut Self {
        Box::into_raw(Box::new(Self(Mutex::new(connection))))
    }

    fn lock(&self) -> MutexGuard<'_, Box<Connection>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// # Safety
    /// As for [`Connection::post`].
    unsafe fn post(&self, errand: Errand, span: Span, request: &mut *const Self) -> Result<()> {
        *request = ptr::null();
        // SAFETY: the caller's promise.
        if let Some(index) = unsafe { self.lock().post(errand, span) }? {
            *request = ptr::from_ref(self).map_addr(|address| address | index);
        }
        Ok(())
    }
}

/// `can_mark` is whether this version of the interface has [`OPTIONAL_COMPLETION`].
pub fn init(logger: Logger, can_mark: bool) -> Status {
    answer(|| {
        log::write_to(logger);
        let marks = can_mark && settings::allows_marks();
        WATCHES_ALL.store(!marks && !settings::has_only_simple_protocol(), Ordering::Relaxed);
        let declined = |cause: Error| Error::new(cause.kind(), format!("the plugin cannot be used: {cause}"));
        for (index, device) in Device::all().map_err(declined)?.iter().enumerate() {
            log::info(&format!("Using [{index}] {}", device.description));
        }
        Ok(())
    })
}

pub extern "C" fn devices(count: &mut c_int) -> Status {
    answer(|| Device::all().map(|all| *count = all.len() as c_int))
}

pub unsafe extern "C" fn listen(device: c_int, handle: *mut Handle, listener: &mut *mut Listener) -> Status {
    answer(|| {
        let new = Box::new(Listener::new(Device::numbered(device)?)?);
        // SAFETY: there is room for it.
        unsafe { handle.write(Handle { invitation: new.invitation, dialler: None }) };
        *listener = Box::into_raw(new);
        Ok(())
    })
}

/// Leaves `comm` null until it has connected.
pub fn connect(context: Context, device: c_int, handle: &mut Handle, comm: &mut *mut Comm) -> Status {
    answer(|| {
        *comm = null_mut();
        let earlier = { handle.dialler }.filter(|_| { handle.invitation }.is_ours());
        let dialler = match earlier.and_then(dialling::resume) {
            Some(dialler) => dialler,
            None => {
                dialling::give_up_on_the_neglected();
                Box::new(Dialler::new(Device::numbered(device)?, handle.invitation)?)
            }
        };
        match dialler.step()? {
            Dialled::NotYet(dialler) => handle.dialler = Some(dialling::park(context, dialler)),
            Dialled::Connected(connection) => *comm = Comm::hand_out(connection),
        }
        Ok(())
    })
}

/// Leaves `comm` null until a sender has connected.
pub extern "C" fn accept(listener: &mut Listener, comm: &mut *mut Comm) -> Status {
    *comm = null_mut();
    answer(|| listener.step().map(|connection| *comm = connection.map_or(null_mut(), Comm::hand_out)))
}

pub unsafe extern "C" fn register(
    comm: &Comm,
    address: *mut u8,
    bytes: usize,
    kind: c_int,
    registration: &mut *mut Span,
) -> Status {
    answer(|| {
        if kind != HOST_MEMORY {
            return Err(error!(
                InvalidArgument,
                "only host memory can be registered, not memory of type {kind}"
            ));
        }
        let span = Span { address, bytes };
        // SAFETY: NCCL keeps the memory until it has deregistered it.
        unsafe { comm.lock().register(span) }?;
        *registration = Box::into_raw(Box::new(span));
        Ok(())
    })
}

pub extern "C" fn deregister(comm: &Comm, registration: Option<Box<Span>>) -> Status {
    answer(|| {
        if let Some(span) = registration {
            comm.lock().deregister(*span);
        }
        Ok(())
    })
}

/// A tag only chooses among the buffers of a grouped receive, and the plugin asks for none of those.
pub unsafe extern "C" fn send(
    comm: &Comm,
    address: *mut u8,
    bytes: usize,
    _tag: c_int,
    _registration: *mut c_void,
    request: &mut *const Comm,
) -> Status {
    // SAFETY: NCCL keeps the memory until the request has finished, or it has deregistered it.
    answer(|| unsafe { comm.post(Errand::Send, Span { address, bytes }, request) })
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
    let is_watched = request.addr() == OPTIONAL_COMPLETION || WATCHES_ALL.load(Ordering::Relaxed);
    let errand = if is_watched { Errand::WatchedReceive } else { Errand::Receive };
    answer(|| {
        if buffers != 1 {
            return Err(error!(InvalidArgument, "a receive has {buffers} buffers, but maxRecvs is 1"));
        }
        // SAFETY: as for a send.
        unsafe { comm.post(errand, Span { address: *address, bytes: *bytes }, request) }
    })
}

/// Host memory needs no flush, which a null request says.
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
    answer(|| {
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
    answer(|| {
        drop(object);
        Ok(())
    })
}
