//! Waking a thread of this process that sleeps on descriptors.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use oxccl_backend::{Error, Result};
use rustix::event::{EventfdFlags, eventfd};

/// A descriptor that is readable from a [`ring`](Self::ring) to the next [`silence`](Self::silence).
pub struct Doorbell(OwnedFd);

impl Doorbell {
    /// A silent one.
    pub fn new() -> Result<Self> {
        let descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        descriptor.map(Self).map_err(|cause| Error::system("make an eventfd", cause))
    }

    /// Never blocks.
    pub fn ring(&self) {
        // Fails only if it is already ringing 2^64 times.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    /// Do this before looking for what the ring was about.
    pub fn silence(&self) {
        // Fails only if it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
