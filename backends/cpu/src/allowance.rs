//! The threads that a queue may use.

use std::cell::Cell;
use std::thread::JoinHandle;

use oxccl_backend::Result;

/// Starts a thread of this name.
pub type Spawn = fn(&str, Box<dyn FnOnce() + Send>) -> Result<JoinHandle<()>>;

/// What [`Cpu::with_threads`](crate::Cpu::with_threads) may use. Both numbers count the calling thread.
#[derive(Clone, Copy, Debug)]
pub struct Allowance {
    /// The most threads that share one copy or reduction.
    pub threads: usize,
    /// The cores, within the caller's affinity, that nobody else needs.
    pub cores: usize,
    /// For the threads of a pool.
    pub spawn: Spawn,
}

thread_local! {
    static IS_HELPED: Cell<bool> = const { Cell::new(true) };
}

/// From now on, no queue spreads the calling thread's work. It is for a thread that runs while the
/// application computes, when the other cores are not free.
pub fn work_alone() {
    IS_HELPED.set(false);
}

#[cfg(feature = "rayon")]
pub fn is_helped() -> bool {
    IS_HELPED.get()
}
