//! A call that has been validated, for a binding that only then decides whether to make it or to defer it.

use std::marker::PhantomData;

use oxccl_backend::Result;

use crate::plan::call::Call;
use crate::{Buffers, Communicator, Operation, RawBuffers};

/// A valid call on host memory. It borrows its operation's counts.
pub struct HostCall<'a> {
    call: Call,
    /// The rank and the size for which it is valid.
    place: [usize; 2],
    counts: PhantomData<Operation<'a>>,
}

impl<'a> HostCall<'a> {
    /// `None` if the call is invalid or needs a device. It has then had no effect.
    #[inline(always)]
    pub fn new(comm: &Communicator, operation: Operation<'a>, mut buffers: RawBuffers) -> Option<Self> {
        let place @ [rank, size] = [comm.rank(), comm.size()];
        let call = Call::check(operation, buffers.describe(), rank, size).ok()?;
        call.device.is_none().then_some(Self { call, place, counts: PhantomData })
    }

    /// As [`Communicator::run`].
    #[inline(always)]
    pub fn run(self, comm: &Communicator) -> Result<()> {
        // SAFETY: whoever made the buffers guarantees their memory, and the counts are borrowed.
        unsafe { comm.run_checked(self.on(comm)) }
    }

    #[inline(always)]
    pub(super) fn on(&self, comm: &Communicator) -> &Call {
        assert!(self.place == [comm.rank(), comm.size()]);
        &self.call
    }
}
