//! Undoing what libfabric's providers do to the process while they start.
//!
//! - psm and psm2 (libpsm_infinipath 3.3, libpsm2 11.2) take over SIGSEGV, SIGINT, SIGTERM and others as soon
//!   as they are loaded, whichever provider is used. shm (1.17 to 2.6) does with its first endpoint.
//! - So does UCX's libucs, which the ucx provider (2.6) loads.
//! - psm2 and psm3 may pin the thread that opens an endpoint.
//! - Many start threads, which would take the application's signals.

use std::ffi::c_int;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::{array, mem, ptr};

use super::library::text;

/// The signals below the real-time ones.
const SIGNALS: usize = 32;

/// Parts of the file names of libfabric, its plug-ins, and the libraries of its providers.
const PROVIDER_FILES: [&str; 5] = ["libfabric", "-fi.so", "libpsm", "libinfinipath", "libucs"];

/// Blocks this thread's signals. When dropped, it restores them, their handlers and the thread's affinity.
pub struct ProcessGuard {
    actions: [libc::sigaction; SIGNALS],
    mask: libc::sigset_t,
    affinity: Option<libc::cpu_set_t>,
    /// Serialises the guards, or one could save a provider's handler as if it were the application's.
    _lock: MutexGuard<'static, ()>,
}

impl ProcessGuard {
    pub fn new() -> Self {
        static LOCK: Mutex<()> = Mutex::new(());
        let _lock = LOCK.lock().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: all zeroes is a valid set, and each call gets the size that it expects.
        unsafe {
            let (mut all, mut mask, mut cores) = mem::zeroed();
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut mask);
            let known = libc::sched_getaffinity(0, size_of_val(&cores), &mut cores) == 0;
            Self { actions: array::from_fn(action), mask, affinity: known.then_some(cores), _lock }
        }
    }
}

impl Drop for ProcessGuard {
    fn drop(&mut self) {
        for (signal, before) in self.actions.iter().enumerate() {
            let handler = action(signal).sa_sigaction;
            // A handler that another thread of the application has installed meanwhile stays.
            if handler != before.sa_sigaction && belongs_to_a_provider(handler) {
                // SAFETY: this action was in force a moment ago.
                unsafe { libc::sigaction(signal as c_int, before, ptr::null_mut()) };
            }
        }
        // SAFETY: both sets were filled by the system.
        unsafe {
            if let Some(cores) = &self.affinity {
                libc::sched_setaffinity(0, size_of_val(cores), cores);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, &self.mask, ptr::null_mut());
        }
    }
}

#[inline(never)]
fn action(signal: usize) -> libc::sigaction {
    // SAFETY: all zeroes is the default action, and the call only reads the current one.
    unsafe {
        let mut action = mem::zeroed();
        libc::sigaction(signal as c_int, ptr::null(), &mut action);
        action
    }
}

fn belongs_to_a_provider(handler: libc::sighandler_t) -> bool {
    // SAFETY: any address may be looked up. The file name stays null if it is in no library.
    let path = unsafe {
        let mut symbol: libc::Dl_info = mem::zeroed();
        libc::dladdr(handler as _, &mut symbol);
        text(symbol.dli_fname)
    };
    let file = path.rsplit('/').next().unwrap_or_default();
    PROVIDER_FILES.iter().any(|part| file.contains(part))
}
