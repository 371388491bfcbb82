//! How another thread ends a start-up.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use oxccl_backend::{Error, Result, error};
use oxccl_os::EventFd;

/// Its descriptor is readable once it has been raised.
pub(crate) struct Abort {
    raised: AtomicBool,
    notifier: EventFd,
}

impl Abort {
    pub fn new() -> Result<Self> {
        Ok(Self { raised: AtomicBool::new(false), notifier: EventFd::new()? })
    }

    pub fn raise(&self) {
        self.raised.store(true, Ordering::Release);
        self.notifier.notify();
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Acquire)
    }

    /// Fails if `rank`, whose start-up this is, has been told to end it.
    pub fn check(&self, rank: usize) -> Result<()> {
        if self.is_raised() { Err(Self::error(rank)) } else { Ok(()) }
    }

    pub fn error(rank: usize) -> Error {
        error!(Aborted, "rank {rank} aborted the start-up")
    }
}

impl AsFd for Abort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notifier.as_fd()
    }
}
