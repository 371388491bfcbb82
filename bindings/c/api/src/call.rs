//! Decoding the C arguments of a collective, a send or a receive, and running or deferring it.

use std::ffi::{c_int, c_void};
use std::{ptr, slice};

use oxccl::backend::error;
use oxccl::internal::HostCall;
use oxccl::{RawBuffers, Result};
use oxccl_c_shared::boundary::boundary;
use oxccl_c_shared::call::{self, Arguments, MakeOperation};
use oxccl_c_shared::comm::{COMMS, Comm};
use oxccl_c_shared::group;
use oxccl_c_shared::op::SUM;
use oxccl_c_shared::table::{Handle, Ref};

use crate::status::Status;
use crate::{abi, op, stream};

/// An array from C, with a count for each rank.
#[derive(Clone, Copy)]
pub enum Counts {
    Unused,
    Everywhere(*const usize),
    AtRoot(*const usize),
}

/// A call, as C made it.
pub struct Call {
    input: *const u8,
    output: *mut u8,
    count: usize,
    data_type: c_int,
    op: c_int,
    rank: c_int,
    counts: [Counts; 2],
}

impl Call {
    #[inline]
    pub fn new(input: *const u8, output: *mut u8, count: usize, data_type: c_int) -> Self {
        Self { input, output, count, data_type, op: SUM, rank: 0, counts: [Counts::Unused; 2] }
    }

    #[inline]
    pub fn without_data() -> Self {
        Self::new(ptr::null(), ptr::null_mut(), 0, 0)
    }

    #[inline]
    pub fn op(self, op: c_int) -> Self {
        Self { op, ..self }
    }

    #[inline]
    pub fn rank(self, rank: c_int) -> Self {
        Self { rank, ..self }
    }

    #[inline]
    pub fn counts(self, first: Counts, second: Counts) -> Self {
        Self { counts: [first, second], ..self }
    }

    /// The whole body of the exported `function`. It is inlined into each export, where `make_operation` is a
    /// constant, so only the checks that this operation needs are left.
    ///
    /// # Safety
    /// The buffers are as [`RawBuffers::new`] needs, each array has a count for each rank, and the
    /// stream is null or as [`stream::decode`] needs.
    #[inline(always)]
    pub unsafe fn make(
        self,
        function: &str,
        comm: Handle,
        stream: *mut c_void,
        make_operation: impl Fn() -> MakeOperation,
    ) -> Status {
        boundary(
            function,
            #[inline(always)]
            || {
                let (comm, make_operation) = (COMMS.get(comm)?, make_operation());
                let group = group::current();
                if stream.is_null()
                    && !group.has_steps()
                    // SAFETY: guaranteed by the caller.
                    && let Ok((arguments, buffers)) = unsafe { self.decode(&comm) }
                    && let Some(call) = HostCall::new(&comm.core, make_operation(arguments), buffers)
                {
                    return if group.is_open() { group.defer(comm, call) } else { call.run(&comm.core) };
                }
                // SAFETY: as above.
                unsafe { self.submit(comm, stream, make_operation) }
            },
        )
    }

    /// Enqueues the call in its stream, adds it to a group's steps, or refuses it.
    ///
    /// # Safety
    /// As for `make`.
    #[inline(never)]
    unsafe fn submit(
        self,
        comm: Ref<Comm>,
        stream: *mut c_void,
        make_operation: MakeOperation,
    ) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        let decoded = unsafe { self.decode(&comm) };
        // SAFETY: as above.
        let open_stream = || (!stream.is_null()).then(|| unsafe { stream::decode(stream) }).transpose();
        call::submit(comm, make_operation, self.rank as usize, decoded, open_stream)
    }

    /// # Safety
    /// As for `make`, and the arrays outlive `'a`.
    #[inline(always)]
    unsafe fn decode<'a>(&self, comm: &Ref<Comm>) -> Result<(Arguments<'a>, RawBuffers)> {
        let (data_type, op) = (abi::data_type(self.data_type)?, op::decode(self.op, comm)?);
        let rank = self.rank as usize;
        let array = |counts| match counts {
            Counts::Unused => Ok(&[][..]),
            Counts::AtRoot(_) if rank != comm.core.rank() => Ok(&[][..]),
            Counts::Everywhere(array) | Counts::AtRoot(array) if array.is_null() => {
                Err(error!(InvalidArgument, "an array of counts is a null pointer"))
            }
            Counts::Everywhere(array) | Counts::AtRoot(array) => {
                // SAFETY: guaranteed by the caller.
                Ok(unsafe { slice::from_raw_parts(array, comm.core.size()) })
            }
        };
        let counts = [array(self.counts[0])?, array(self.counts[1])?];
        // SAFETY: guaranteed by the caller.
        let buffers = unsafe { RawBuffers::new(self.input, self.output, self.count, data_type) };
        Ok((Arguments { op, rank, counts }, buffers))
    }
}
