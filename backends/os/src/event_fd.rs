//! Waking a thread of this process that sleeps on descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use oxccl_backend::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};

/// A descriptor that is readable from a [`notify`](Self::notify) to the next [`reset`](Self::reset).
pub struct EventFd(OwnedFd);

impl EventFd {
    /// It is not readable at first.
    pub fn new() -> Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        descriptor.map(Self).map_err(|cause| Error::system("make an eventfd", cause))
    }

    /// Never blocks.
    pub fn notify(&self) {
        // Fails only if 2^64 notifications are pending.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Call this before looking for the cause of the notification.
    pub fn reset(&self) {
        // Fails only if no notification is pending.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for EventFd {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
