//! How another thread ends a start-up.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use oxccl_backend::{Error, Result, error};
use rustix::event::{EventfdFlags, eventfd};

/// Its descriptor is readable once it has been raised.
pub(crate) struct Abort {
    raised: AtomicBool,
    bell: OwnedFd,
}

impl Abort {
    pub fn new() -> Result<Self> {
        let bell =
            eventfd(0, EventfdFlags::CLOEXEC).map_err(|cause| Error::system("make an eventfd", cause))?;
        Ok(Self { raised: AtomicBool::new(false), bell })
    }

    pub fn raise(&self) {
        if !self.raised.swap(true, Ordering::AcqRel) {
            // The first write to an eventfd cannot fail.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    pub fn is_raised(&self) -> bool {
        self.raised.load(Ordering::Acquire)
    }

    /// Fails if `rank`, whose start-up this is, has been told to end it.
    pub fn check(&self, rank: usize) -> Result<()> {
        if self.is_raised() { Err(error!(Aborted, "rank {rank} aborted the start-up")) } else { Ok(()) }
    }
}

impl AsFd for Abort {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.bell.as_fd()
    }
}
