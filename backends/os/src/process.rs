//! Forks, exits, signals and panics, for a library in somebody else's process.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32, Ordering};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle};

use oxccl_backend::{Error, Result};

static FORKS: AtomicU32 = AtomicU32::new(0);
static FORKS_IN_PARENT: AtomicU32 = AtomicU32::new(0);

/// Tells a process from its forked children, without a system call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Generation(u32);

impl Generation {
    /// The calling process.
    pub fn current() -> Self {
        extern "C" fn in_child() {
            FORKS.fetch_add(1, Ordering::Relaxed);
        }
        extern "C" fn in_parent() {
            FORKS_IN_PARENT.fetch_add(1, Ordering::SeqCst);
        }
        // Not a `Once`, which a fork could copy half-way. To register twice does no harm.
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.load(Ordering::Acquire) {
            // SAFETY: the handlers only touch atomics, which is safe after a fork.
            unsafe { libc::pthread_atfork(Some(in_parent), Some(in_parent), Some(in_child)) };
            REGISTERED.store(true, Ordering::Release);
        }
        Self(FORKS.load(Ordering::Relaxed))
    }

    /// False in a child that was forked since this was taken.
    #[inline]
    pub fn is_current(self) -> bool {
        self.0 == FORKS.load(Ordering::Relaxed)
    }
}

/// Changes in the parent both before and after each fork, once a [`Generation`] has been taken.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Forks(u32);

impl Forks {
    /// The count at this moment.
    pub fn so_far() -> Self {
        Self(FORKS_IN_PARENT.load(Ordering::SeqCst))
    }
}

/// A global that starts afresh in a forked child, where the parent's locks and threads are no use.
pub struct PerProcess<T>(AtomicPtr<(Generation, T)>);

impl<T: Default + Sync> PerProcess<T> {
    /// Holds nothing until it is first used.
    #[allow(clippy::new_without_default, reason = "only for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    /// This process's value.
    pub fn get(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Ordering::Acquire);
            // SAFETY: a pointer that was stored here is never freed.
            if let Some((generation, value)) = unsafe { known.as_ref() }
                && generation.is_current()
            {
                return value;
            }
            let fresh = Box::into_raw(Box::new((Generation::current(), T::default())));
            if self.0.compare_exchange(known, fresh, Ordering::AcqRel, Ordering::Acquire).is_err() {
                // SAFETY: it came from a box, and nobody else has seen it.
                drop(unsafe { Box::from_raw(fresh) });
            }
        }
    }
}

type Hook = dyn Fn() + Send + Sync;

static EXIT_HOOKS: PerProcess<Mutex<Vec<Weak<Hook>>>> = PerProcess::new();

/// Runs a function if this process calls `exit` before this is dropped.
pub struct ExitHook {
    _hook: Arc<Hook>,
}

impl ExitHook {
    /// A forked child does not inherit it.
    pub fn new(hook: Arc<Hook>) -> Self {
        extern "C" fn at_exit() {
            lock(EXIT_HOOKS.get()).iter().filter_map(Weak::upgrade).for_each(|hook| hook());
        }
        static REGISTERED: AtomicBool = AtomicBool::new(false);
        if !REGISTERED.swap(true, Ordering::Relaxed) {
            // SAFETY: the handler is a plain function of this library.
            unsafe { libc::atexit(at_exit) };
        }
        let mut hooks = lock(EXIT_HOOKS.get());
        // Pruned only when full, and then given room for as many again, so that the cost is amortised.
        if hooks.len() == hooks.capacity() {
            hooks.retain(|known| known.strong_count() > 0);
            let live = hooks.len();
            hooks.reserve(live);
        }
        hooks.push(Arc::downgrade(&hook));
        Self { _hook: hook }
    }
}

/// Starts a thread that takes none of the application's signals.
pub fn spawn(name: &str, body: Box<dyn FnOnce() + Send>) -> Result<JoinHandle<()>> {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is filled before it is read. The new thread inherits the mask.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let thread = thread::Builder::new().name(name.into()).spawn(body);
    // SAFETY: the call above filled `before`.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), ptr::null_mut()) };
    thread.map_err(|cause| Error::system("start a thread", cause))
}

/// Locks a mutex whose contents stay sound even if a holder panicked.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
