//! Takes descriptors away from forked children, so that a peer sees a socket close when its owner dies.

use std::cell::UnsafeCell;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::{io, thread};

/// Whether each descriptor number is withheld from children.
struct Table {
    /// Held across every fork, so that a child finds the table true. A `Mutex` needs a guard, which
    /// cannot pass from one fork handler to the next.
    locked: AtomicBool,
    withheld: UnsafeCell<Vec<bool>>,
}

// SAFETY: only the holder of `locked` touches `withheld`.
unsafe impl Sync for Table {}

static TABLE: Table = Table { locked: AtomicBool::new(false), withheld: UnsafeCell::new(Vec::new()) };

/// Withholds what `open` returns. No fork comes in between, so `open` must not wait.
pub(super) fn open(open: impl FnOnce() -> io::Result<OwnedFd>) -> io::Result<OwnedFd> {
    with_table(|withheld| {
        let descriptor = open()?;
        let number = descriptor.as_raw_fd() as usize;
        withheld.resize(withheld.len().max(number + 1), false);
        withheld[number] = true;
        Ok(descriptor)
    })
}

/// Closes a descriptor that came from [`open`].
pub(super) fn close(descriptor: OwnedFd) {
    with_table(|withheld| {
        withheld[descriptor.as_raw_fd() as usize] = false;
        drop(descriptor);
    });
}

fn with_table<T>(body: impl FnOnce(&mut Vec<bool>) -> T) -> T {
    extern "C" fn register() {
        // SAFETY: the child's handler is async-signal-safe, and glibc forgets all three if this code is unloaded.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(in_child)) };
    }
    // Unlike `Once`, `pthread_once` survives a fork half-way.
    static REGISTERED: AtomicI32 = AtomicI32::new(libc::PTHREAD_ONCE_INIT);
    // SAFETY: nothing else touches `REGISTERED`.
    unsafe { libc::pthread_once(REGISTERED.as_ptr(), register) };

    lock();
    // SAFETY: this thread holds the lock.
    let result = body(unsafe { &mut *TABLE.withheld.get() });
    unlock();
    result
}

extern "C" fn lock() {
    while TABLE.locked.swap(true, Ordering::Acquire) {
        thread::yield_now();
    }
}

extern "C" fn unlock() {
    TABLE.locked.store(false, Ordering::Release);
}

/// Puts an unconnected socket in the place of each withheld one, for its owner in the child to close.
extern "C" fn in_child() {
    // SAFETY: the thread that forked holds the lock, and there is no other.
    let withheld = unsafe { &*TABLE.withheld.get() };
    let mut numbers = (0..withheld.len() as RawFd).filter(|&number| withheld[number as usize]).peekable();
    if let Some(&first) = numbers.peek() {
        // SAFETY: these calls are async-signal-safe, and leave the same numbers open as before.
        unsafe {
            // Makes room for the dummy in a process that is out of descriptors.
            libc::close(first);
            let dummy = libc::socket(libc::AF_UNIX, libc::SOCK_STREAM | libc::SOCK_CLOEXEC, 0);
            for number in numbers.filter(|&number| number != dummy) {
                libc::dup3(dummy, number, libc::O_CLOEXEC);
            }
            if dummy != first {
                libc::close(dummy);
            }
        }
    }
    unlock();
}
