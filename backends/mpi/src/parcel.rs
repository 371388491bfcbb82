//! One message in MPI's hands.
//!
//! MPI cannot be made to let go of a message that is half sent, so it never gets the caller's memory:
//! a parcel has a buffer of its own, which is leaked if the parcel is dropped on its way.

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

pub(crate) struct Parcel {
    library: Library,
    request: ffi::MPI_Request,
    /// MPI has the first `bytes` of its capacity, until `has_finished`.
    buffer: Vec<u8>,
    bytes: usize,
    has_finished: bool,
}

// SAFETY: with a `Library`, any thread may use a request.
unsafe impl Send for Parcel {}

impl Parcel {
    /// Starts to send `parts` as one message.
    pub fn send(group: Group, to: Envelope, parts: [&[u8]; 2], spares: &mut Spares) -> Result<Self> {
        let mut parcel = Self::new(group.library, parts.iter().map(|part| part.len()).sum(), spares)?;
        parts.into_iter().for_each(|part| parcel.buffer.extend_from_slice(part));
        let (address, bytes) = (parcel.buffer.as_ptr().cast(), parcel.bytes as c_int);
        // SAFETY: the parcel keeps the buffer for as long as MPI has it.
        group.library.call("send", || unsafe {
            ffi::MPI_Isend(
                address,
                bytes,
                ffi::RSMPI_UINT8_T,
                to.process,
                to.tag,
                group.comm,
                &mut parcel.request,
            )
        })?;
        Ok(parcel)
    }

    /// Starts to receive the next message, if it has been announced. So its length is known, and no
    /// receive is ever truncated or has to be cancelled.
    pub fn receive(group: Group, from: Envelope, spares: &mut Spares) -> Result<Option<Self>> {
        let Group { library, comm } = group;
        let (mut message, mut status, mut found, mut bytes) =
            (MaybeUninit::uninit(), MaybeUninit::uninit(), 0, 0);
        let (message, status) = (message.as_mut_ptr(), status.as_mut_ptr());
        // SAFETY: a probe that finds a message sets both it and the status. The parcel keeps the buffer
        // for as long as MPI has it.
        unsafe {
            library.call("probe", || {
                ffi::MPI_Improbe(from.process, from.tag, comm, &mut found, message, status)
            })?;
            if found == 0 {
                return Ok(None);
            }
            library
                .call("measure a message", || ffi::MPI_Get_count(status, ffi::RSMPI_UINT8_T, &mut bytes))?;
            let mut parcel = Self::new(library, bytes as usize, spares)?;
            let (address, request) = (parcel.buffer.as_mut_ptr().cast(), &raw mut parcel.request);
            library
                .call("receive", || ffi::MPI_Imrecv(address, bytes, ffi::RSMPI_UINT8_T, message, request))?;
            Ok(Some(parcel))
        }
    }

    fn new(library: Library, bytes: usize, spares: &mut Spares) -> Result<Self> {
        let mut buffer = spares.0.pop().unwrap_or_default();
        buffer
            .try_reserve_exact(bytes)
            .map_err(|_| error!(OutOfMemory, "cannot allocate {bytes} bytes for MPI"))?;
        Ok(Self { library, request: no_request(), buffer, bytes, has_finished: false })
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Lets MPI work, and returns the message if MPI has finished with it.
    pub fn test(&mut self) -> Result<Option<&[u8]>> {
        let mut finished = 0;
        // MPICH reports a failure in `MPI_Testsome` to `MPI_COMM_WORLD`, which would end the process.
        // SAFETY: the request is active, or null.
        self.library.call("move a message", || unsafe {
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

impl Drop for Parcel {
    fn drop(&mut self) {
        // One that never started, or has failed, would seem to have finished with its buffer written.
        if self.request == no_request() || matches!(self.test(), Ok(Some(_))) {
            return;
        }
        mem::forget(mem::take(&mut self.buffer));
        if self.request != no_request() {
            // SAFETY: the request is active, and its buffer now lasts for ever.
            let _ = self
                .library
                .call("give a message up", || unsafe { ffi::MPI_Request_free(&mut self.request) });
        }
    }
}

fn no_request() -> ffi::MPI_Request {
    // SAFETY: it is a constant.
    unsafe { ffi::RSMPI_REQUEST_NULL }
}

/// Empty buffers, kept because new ones would be faulted in and registered with the NIC again.
#[derive(Default)]
pub(crate) struct Spares(Vec<Vec<u8>>);

impl Spares {
    const MOST: usize = 16;

    pub fn reclaim(&mut self, mut parcel: Parcel) {
        if parcel.has_finished && self.0.len() < Self::MOST {
            parcel.buffer.clear();
            self.0.push(mem::take(&mut parcel.buffer));
        }
    }
}
