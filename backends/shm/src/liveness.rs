//! Liveness detection that needs no descriptor: each rank holds a robust mutex, which the kernel marks when
//! its holder dies.
//!
//! It works across process-id namespaces, and a forked child does not inherit it.

use std::cell::UnsafeCell;
use std::fmt;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicU32, Ordering};

/// How a rank went away.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Absence {
    /// Its process was killed, crashed or was replaced.
    Died,
    /// Its process called `exit` with the communicator alive.
    Exited,
    /// It destroyed the communicator.
    Left,
}

impl fmt::Display for Absence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Died => "died",
            Self::Exited => "exited",
            Self::Left => "destroyed its communicator",
        })
    }
}

const VACANT: u32 = 0;
const RESERVED: u32 = 1;
const HELD: u32 = 2;
const EXITING: u32 = 3;
const LEFT: u32 = 4;

#[repr(C, align(128))]
pub(crate) struct LivenessLock {
    state: AtomicU32,
    mutex: UnsafeCell<libc::pthread_mutex_t>,
}

// SAFETY: the mutex is touched only through the pthread functions, once `state` says that it exists.
unsafe impl Sync for LivenessLock {}

impl LivenessLock {
    /// True for only one caller, in any process.
    pub fn reserve(&self) -> bool {
        self.state.compare_exchange(VACANT, RESERVED, Ordering::Relaxed, Ordering::Relaxed).is_ok()
    }

    /// Locks it on the calling thread. Returns whether the kernel will report that thread's death.
    ///
    /// # Safety
    /// It is called once, after [`reserve`](Self::reserve). The lock stays mapped until the same thread calls
    /// [`leave`](Self::leave).
    pub unsafe fn take(&self) -> bool {
        let mut attributes = MaybeUninit::uninit();
        let (attributes, mutex) = (attributes.as_mut_ptr(), self.mutex.get());
        // SAFETY: each object is initialised before use, and nobody reads the mutex before the state is
        // `HELD`.
        let robust = unsafe {
            libc::pthread_mutexattr_init(attributes);
            libc::pthread_mutexattr_setpshared(attributes, libc::PTHREAD_PROCESS_SHARED);
            libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_ROBUST);
            // Emulators such as qemu-user have no robust lists.
            let robust = libc::pthread_mutex_init(mutex, attributes) == 0;
            if !robust {
                libc::pthread_mutexattr_setrobust(attributes, libc::PTHREAD_MUTEX_STALLED);
                libc::pthread_mutex_init(mutex, attributes);
            }
            libc::pthread_mutexattr_destroy(attributes);
            libc::pthread_mutex_lock(mutex);
            robust
        };
        self.state.store(HELD, Ordering::Release);
        robust
    }

    /// # Safety
    /// The calling thread has called [`take`](Self::take), and has not called this since.
    pub unsafe fn leave(&self) {
        self.state.store(LEFT, Ordering::Release);
        // SAFETY: this thread holds the mutex.
        unsafe { libc::pthread_mutex_unlock(self.mutex.get()) };
    }

    /// Records that the process is about to exit normally. The rank counts as alive until it has.
    pub fn announce_exit(&self) {
        self.state.store(EXITING, Ordering::Release);
    }

    /// Why the rank is gone, if it is.
    pub fn absence(&self) -> Option<Absence> {
        if self.state.load(Ordering::Acquire) < HELD {
            return None;
        }
        let mutex = self.mutex.get();
        // SAFETY: the state has reached `HELD`, so the mutex exists. It is unlocked only after it was locked
        // here.
        unsafe {
            match libc::pthread_mutex_trylock(mutex) {
                libc::EOWNERDEAD => _ = libc::pthread_mutex_consistent(mutex),
                0 => {}
                _ => return None,
            }
            libc::pthread_mutex_unlock(mutex);
        }
        Some(match self.state.load(Ordering::Acquire) {
            LEFT => Absence::Left,
            EXITING => Absence::Exited,
            _ => Absence::Died,
        })
    }
}
