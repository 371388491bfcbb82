//! The atomics and the futex under the protocol.

use std::time::Duration;

pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

use rustix::thread::futex;

/// A word that threads of any process can sleep on.
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Futex(pub AtomicU32);

impl Futex {
    /// Sleeps while the word is `expected`, for at most `timeout`. May return early.
    pub fn wait(&self, expected: u32, timeout: Duration) {
        // Every way to fail (changed, timed out, interrupted) means "look again".
        let _ = futex::wait(&self.0, futex::Flags::empty(), expected, timeout.try_into().ok().as_ref());
    }

    pub fn wake_all(&self) {
        // Fails only for an address that is not mapped.
        let _ = futex::wake(&self.0, futex::Flags::empty(), i32::MAX as u32);
    }
}
