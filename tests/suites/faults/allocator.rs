//! The suite's global allocator, which counts.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

pub struct Heap {
    allocations: AtomicUsize,
    bytes: AtomicUsize,
}

#[global_allocator]
pub static HEAP: Heap = Heap { allocations: AtomicUsize::new(0), bytes: AtomicUsize::new(0) };

impl Heap {
    /// How many there have ever been, on any thread.
    pub fn allocations(&self) -> usize {
        self.allocations.load(Relaxed)
    }

    /// In use now.
    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }
}

// SAFETY: it only counts what the system's allocator does.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.allocations.fetch_add(1, Relaxed);
        self.bytes.fetch_add(layout.size(), Relaxed);
        // SAFETY: by the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, memory: *mut u8, layout: Layout) {
        self.bytes.fetch_sub(layout.size(), Relaxed);
        // SAFETY: by the caller's promise.
        unsafe { System.dealloc(memory, layout) }
    }
}
