//! One MPI request, with its buffer.
//!
//! MPI cannot cancel a message that is half sent, so it never gets the caller's memory. Each message has a
//! buffer of its own, which is leaked if the message is dropped while it is in flight.

use std::ffi::c_int;
use std::mem::{self, MaybeUninit};

use mpi::{Rank, ffi};
use oxccl_backend::{Result, error};

use crate::group::Group;
use crate::library::Library;

/// The other end of a message, and the tag that MPI matches.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Envelope {
    pub process: Rank,
    pub tag: c_int,
}

pub(crate) struct Message {
    library: Library,
    request: ffi::MPI_Request,
    /// MPI owns the first `bytes` of its capacity, until `has_finished`.
    buffer: Vec<u8>,
    bytes: usize,
    has_finished: bool,
}

// SAFETY: with a `Library`, any thread may use a request.
unsafe impl Send for Message {}

impl Message {
    /// Starts to send `parts` as one message. An empty one finishes only once it has been received.
    pub fn send(group: Group, to: Envelope, parts: [&[u8]; 2], pool: &mut BufferPool) -> Result<Self> {
        let is_empty = parts.iter().all(|part| part.is_empty());
        let send = if is_empty { ffi::MPI_Issend } else { ffi::MPI_Isend };
        let mut message = Self::new(group.library, parts.iter().map(|part| part.len()).sum(), pool)?;
        parts.into_iter().for_each(|part| message.buffer.extend_from_slice(part));
        let (address, bytes) = (message.buffer.as_ptr().cast(), message.bytes as c_int);
        // SAFETY: the message keeps the buffer for as long as MPI uses it.
        group.library.call("send", || unsafe {
            send(address, bytes, ffi::RSMPI_UINT8_T, to.process, to.tag, group.comm, &mut message.request)
        })?;
        Ok(message)
    }

    /// Starts to receive the next message, if a probe finds one. Its length is then known, so no receive is
    /// ever truncated or has to be cancelled.
    pub fn receive(group: Group, from: Envelope, pool: &mut BufferPool) -> Result<Option<Self>> {
        let Group { library, comm } = group;
        let (mut matched, mut status, mut found, mut bytes) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), 0, 0);
        let (matched, status) = (matched.as_mut_ptr(), status.as_mut_ptr());
        // SAFETY: a probe that finds a message sets both its handle and the status. The message keeps the
        // buffer for as long as MPI uses it.
        unsafe {
            library.call("probe", || {
                ffi::MPI_Improbe(from.process, from.tag, comm, &mut found, matched, status)
            })?;
            if found == 0 {
                return Ok(None);
            }
            library.call("get a message's length", || {
                ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut bytes)
            })?;
            let mut message = Self::new(library, bytes as usize, pool)?;
            let (address, request) = (message.buffer.as_mut_ptr().cast(), &raw mut message.request);
            library
                .call("receive", || ffi::MPI_Imrecv(address, bytes, ffi::RSMPI_UINT8_T, matched, request))?;
            Ok(Some(message))
        }
    }

    fn new(library: Library, bytes: usize, pool: &mut BufferPool) -> Result<Self> {
        let mut buffer = pool.0.pop_if(|_| bytes > 0).unwrap_or_default();
        buffer
            .try_reserve_exact(bytes)
            .map_err(|_| error!(OutOfMemory, "cannot allocate {bytes} bytes for MPI"))?;
        Ok(Self { library, request: no_request(), buffer, bytes, has_finished: false })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Makes progress, and returns the message's bytes if its request has completed.
    pub fn test(&mut self) -> Result<Option<&[u8]>> {
        let mut finished = 0;
        // MPICH reports a failure in `MPI_Testsome` to `MPI_COMM_WORLD`, which would end the process.
        // SAFETY: the request is active, or null.
        self.library.call("test a request", || unsafe {
            ffi::MPI_Test(&mut self.request, &mut finished, ffi::RSMPI_STATUS_IGNORE)
        })?;
        self.has_finished = finished != 0;
        Ok(self.has_finished.then(|| {
            // SAFETY: the sender or MPI has written that many bytes.
            unsafe { self.buffer.set_len(self.bytes) };
            &*self.buffer
        }))
    }
}

impl Drop for Message {
    fn drop(&mut self) {
        // Do not test a null request: one that never started, or has failed, would seem to have filled its
        // buffer.
        if self.request == no_request() || matches!(self.test(), Ok(Some(_))) {
            return;
        }
        mem::forget(mem::take(&mut self.buffer));
        if self.request != no_request() {
            // SAFETY: the request is active, and its buffer now lasts for ever.
            let _ =
                self.library.call("free a request", || unsafe { ffi::MPI_Request_free(&mut self.request) });
        }
    }
}

fn no_request() -> ffi::MPI_Request {
    // SAFETY: it is a constant.
    unsafe { ffi::RSMPI_REQUEST_NULL }
}

/// Empty buffers, kept because new ones would be faulted in and registered with the NIC again.
#[derive(Default)]
pub(crate) struct BufferPool(Vec<Vec<u8>>);

impl BufferPool {
    const MAX_BUFFERS: usize = 16;

    pub fn reclaim(&mut self, mut message: Message) {
        if message.has_finished && self.0.len() < Self::MAX_BUFFERS {
            message.buffer.clear();
            self.0.push(mem::take(&mut message.buffer));
        }
    }
}
