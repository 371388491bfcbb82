//! The atomics and the futex under the protocol. With `--cfg loom` they are models of themselves.

use std::time::Duration;

#[cfg(loom)]
pub(crate) use loom::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};
#[cfg(not(loom))]
use rustix::thread::futex;
#[cfg(not(loom))]
pub(crate) use std::sync::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// A word that threads of any process can sleep on.
#[cfg(not(loom))]
#[derive(Default)]
#[repr(transparent)]
pub(crate) struct Futex(pub AtomicU32);

#[cfg(not(loom))]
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

/// The word, and the kernel's lock and queue for it.
#[cfg(loom)]
#[derive(Default)]
pub(crate) struct Futex(pub AtomicU32, loom::sync::Mutex<()>, loom::sync::Condvar);

#[cfg(loom)]
impl Futex {
    /// Never times out, so that a lost wake-up is a deadlock.
    pub fn wait(&self, expected: u32, _timeout: Duration) {
        let Self(word, lock, queue) = self;
        let guard = lock.lock().unwrap();
        if word.load(Ordering::Relaxed) == expected {
            drop(queue.wait(guard));
        }
    }

    pub fn wake_all(&self) {
        let Self(_, lock, queue) = self;
        let _guard = lock.lock().unwrap();
        queue.notify_all();
    }
}
