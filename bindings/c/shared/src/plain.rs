//! The calls of a group that need no stream and follow no set-up. They go straight into one list of the core's.

use std::ffi::c_int;

use oxccl::internal::{CallList, HostCall};
use oxccl::{Operation, RawBuffers, Received, Result};

use crate::comm::Comm;
use crate::table::Ref;

/// `oxcclStatus_t`: what a tagged receive has taken.
#[repr(C)]
pub struct MessageStatus {
    rank: c_int,
    bytes: usize,
}

/// Where C wants a [`MessageStatus`], or null.
#[derive(Clone, Copy)]
pub struct StatusOut(*mut MessageStatus);

// SAFETY: whoever makes one guarantees the memory on any thread.
unsafe impl Send for StatusOut {}

impl StatusOut {
    pub const NONE: Self = Self(std::ptr::null_mut());

    /// # Safety
    /// `status` is null, or can be written by any thread until its call has been waited for.
    pub unsafe fn new(status: *mut MessageStatus) -> Self {
        Self(status)
    }

    /// Writes what has been received, or a rank of -1 if nothing has.
    pub fn set(self, received: Option<Received>) {
        let (rank, bytes) = received.map_or((-1, 0), |received| (received.from as c_int, received.bytes));
        if !self.0.is_null() {
            // SAFETY: whoever made it guarantees the memory.
            unsafe { self.0.write_unaligned(MessageStatus { rank, bytes }) };
        }
    }
}

pub(crate) struct PlainCalls {
    pub list: CallList,
    /// By index in the list.
    statuses: Vec<(usize, StatusOut)>,
    /// A thread that destroys or aborts a communicator can tell from these references that a call is using it.
    first_comm: Option<Ref<Comm>>,
    other_comms: Vec<Ref<Comm>>,
}

impl PlainCalls {
    #[inline]
    pub fn new() -> Self {
        Self { list: CallList::default(), statuses: Vec::new(), first_comm: None, other_comms: Vec::new() }
    }

    /// Validates a call and adds it. One that is invalid takes a sequence number, and fails the group too.
    #[inline]
    pub fn add(
        &mut self,
        comm: Ref<Comm>,
        operation: Operation<'_>,
        buffers: RawBuffers,
        status: StatusOut,
    ) -> Result<()> {
        if !status.0.is_null() {
            self.statuses.push((self.list.count(), status));
        }
        let outcome = self.list.add(&comm.core, operation, buffers);
        self.keep(comm);
        outcome
    }

    #[inline(always)]
    pub fn add_valid(&mut self, comm: Ref<Comm>, call: HostCall<'_>) -> Result<()> {
        let outcome = self.list.add_valid(&comm.core, call);
        self.keep(comm);
        outcome
    }

    #[inline(always)]
    fn keep(&mut self, comm: Ref<Comm>) {
        match self.other_comms.last().or(self.first_comm.as_ref()) {
            None => self.first_comm = Some(comm),
            Some(last) if last.handle() != comm.handle() => self.other_comms.push(comm),
            Some(_) => {}
        }
    }

    /// Leaves the calls running in the background, where their communicators count them as pending.
    pub fn start(&mut self) {
        self.list.start();
        (self.first_comm, self.other_comms) = (None, Vec::new());
    }

    /// Makes the calls if they have not started, and waits for them all.
    #[inline]
    pub fn finish(&mut self) -> Result<()> {
        let outcome = self.list.run();
        self.statuses.iter().for_each(|&(index, status)| status.set(self.list.received(index)));
        outcome
    }
}
