//! The threads that a queue may use.

use std::cell::Cell;
use std::thread::JoinHandle;

use oxccl_backend::Result;

/// Starts a thread with the given name and body.
pub type Spawn = fn(&str, Box<dyn FnOnce() + Send>) -> Result<JoinHandle<()>>;

/// The threads and cores that [`Cpu::with_threads`](crate::Cpu::with_threads) may use. Both numbers include
/// the calling thread.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// The most threads that share one copy or reduction.
    pub threads: usize,
    /// The cores in the caller's affinity mask that no other rank needs.
    pub cores: usize,
    /// Starts the threads of the pool.
    pub spawn: Spawn,
}

thread_local! {
    static MAY_USE_HELPERS: Cell<bool> = const { Cell::new(true) };
}

/// Keeps the calling thread's copies and reductions on that thread from now on. It is for a thread that runs
/// while the application computes, when the other cores are busy.
pub fn work_alone() {
    MAY_USE_HELPERS.set(false);
}

#[cfg(feature = "rayon")]
pub fn may_use_helpers() -> bool {
    MAY_USE_HELPERS.get()
}
