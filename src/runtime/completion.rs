//! Where the engine reports that it has finished with a call and its buffers.

use std::cell::UnsafeCell;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering};

use oxccl_backend::{Error, Result};

/// The message that a tagged receive has taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Received {
    /// The rank that sent it.
    pub from: usize,
    /// Its length, which may be less than the buffer's.
    pub bytes: usize,
}

const PENDING: u8 = 0;
const SUCCEEDED: u8 = 1;
const FAILED: u8 = 2;

#[derive(Default)]
pub(crate) struct Completion {
    state: AtomicU8,
    /// Where the matcher keeps a posted receive. It is accessed under the engine's lock.
    posted_as: AtomicU32,
    /// What a tagged receive has taken, or an error that has failed this call alone.
    detail: UnsafeCell<Option<Result<Received>>>,
}

// SAFETY: `detail` is written only before the state is set, by one thread, and read only afterwards.
unsafe impl Sync for Completion {}

impl Completion {
    /// That of a call that was never started.
    pub fn failed(error: Error) -> Self {
        Self { state: FAILED.into(), posted_as: 0.into(), detail: Some(Err(error)).into() }
    }

    #[inline(always)]
    pub fn is_done(&self) -> bool {
        self.state.load(Ordering::Acquire) != PENDING
    }

    #[inline(always)]
    pub fn succeeded(&self) -> bool {
        self.state.load(Ordering::Acquire) == SUCCEEDED
    }

    pub fn received(&self) -> Option<Received> {
        self.detail()?.as_ref().ok().copied()
    }

    /// The error that has failed this call alone. Any other failure is the communicator's first error.
    pub fn own_error(&self) -> Option<Error> {
        self.detail()?.as_ref().err().cloned()
    }

    fn detail(&self) -> Option<&Result<Received>> {
        // SAFETY: nothing writes it once the call is done.
        self.is_done().then(|| unsafe { &*self.detail.get() }.as_ref())?
    }

    pub(super) fn posted_as(&self) -> &AtomicU32 {
        &self.posted_as
    }

    /// # Safety
    /// The completion is pending, and only the caller can set it.
    pub(super) unsafe fn set_detail(&self, detail: Result<Received>) {
        // SAFETY: nothing reads it while the call is pending.
        unsafe { *self.detail.get() = Some(detail) };
    }

    /// Ends the call. Its owner may free the completion at once, so this takes no reference.
    ///
    /// # Safety
    /// The completion is valid and pending.
    #[inline(always)]
    pub(super) unsafe fn set(this: *const Self, succeeded: bool) {
        // SAFETY: the caller guarantees it.
        unsafe { &(*this).state }.store(if succeeded { SUCCEEDED } else { FAILED }, Ordering::Release);
    }
}
