//! A call on its way through the engine.

use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, Ordering};

use super::Channel;
use crate::call::Call;

const PENDING: u8 = 0;
const SUCCEEDED: u8 = 1;
const FAILED: u8 = 2;

/// Where the engine says that it has finished with a job and its buffers.
#[derive(Default)]
pub(crate) struct Completion(AtomicU8);

impl Completion {
    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.0.load(Ordering::Acquire) != PENDING
    }

    /// The reason for a failure is always the communicator's first error.
    #[inline(always)]
    pub fn succeeded(&self) -> bool {
        self.0.load(Ordering::Acquire) == SUCCEEDED
    }
}

pub(crate) struct Job {
    pub(super) channel: Channel,
    /// `None` for a refused call. It keeps its place in the order, so that the caller's next call
    /// cannot pair with the peers' last.
    pub(super) work: Option<(Call, NonNull<Completion>)>,
}

// SAFETY: a call is `Send`, and a completion is an atomic.
unsafe impl Send for Job {}

impl Job {
    /// # Safety
    /// `completion`, and all that `call` borrows, stay in place until the completion is done.
    #[inline(always)]
    pub unsafe fn new(call: Call, completion: &Completion) -> Self {
        Self { channel: Channel::of(&call), work: Some((call, completion.into())) }
    }

    pub fn refused(channel: Channel) -> Self {
        Self { channel, work: None }
    }

    #[inline(always)]
    pub(super) fn call(&self) -> Option<&Call> {
        self.work.as_ref().map(|(call, _)| call)
    }

    #[inline(always)]
    pub(super) fn complete(self, succeeded: bool) {
        if let Some((_, completion)) = self.work {
            // SAFETY: it stays in place until this very store, after which it is not touched.
            unsafe { completion.as_ref() }
                .0
                .store(if succeeded { SUCCEEDED } else { FAILED }, Ordering::Release);
        }
    }
}
