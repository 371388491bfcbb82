//! Memory for the application that other ranks can map.
//!
//! A process's allocations are ranges of one sparse file, so that they cost one descriptor together.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use oxccl_backend::{Result, error};
use rustix::fs::{FallocateFlags, fallocate};

use crate::Mapping;
use crate::mapping::{create_file, grow_file};
use crate::process::{Generation, PerProcess, lock};

#[derive(Default)]
struct Heap {
    file: Weak<OwnedFd>,
    /// Ranges are never used twice, so a stale mapping in a peer shows nothing new.
    end: u64,
    live: Vec<Weak<Allocation>>,
}

static HEAP: PerProcess<Mutex<Heap>> = PerProcess::new();

/// Zeroed, page-aligned memory in a file that can be handed to other processes.
pub struct Allocation {
    file: Arc<OwnedFd>,
    offset: u64,
    mapping: Mapping,
    generation: Generation,
}

impl Allocation {
    /// At least `bytes`.
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        // The kernel would accept any size for a sparse file, and kill the process later.
        let system = rustix::system::sysinfo();
        let memory = (system.totalram as usize + system.totalswap as usize) * system.mem_unit as usize;
        if bytes > memory {
            return Err(error!(OutOfMemory, "cannot allocate {bytes} bytes on a machine that has {memory}"));
        }
        let bytes = bytes.max(1).next_multiple_of(rustix::param::page_size());

        let mut heap = lock(HEAP.get());
        let (file, offset) = match heap.file.upgrade() {
            Some(file) => (file, heap.end),
            None => (Arc::new(create_file(c"oxccl-heap")?), 0),
        };
        let end = offset + bytes as u64;
        grow_file(&file, end)?;
        let mapping = Mapping::new(&file, offset, bytes)?;
        (heap.file, heap.end) = (Arc::downgrade(&file), end);
        let allocation = Arc::new(Self { file, offset, mapping, generation: Generation::current() });
        heap.live.retain(|known| known.strong_count() > 0);
        heap.live.push(Arc::downgrade(&allocation));
        Ok(allocation)
    }

    /// The allocation that holds all of the range, with the range's offset in the file.
    pub fn containing(address: *const u8, bytes: usize) -> Option<(Arc<Self>, u64)> {
        lock(HEAP.get()).live.iter().filter_map(Weak::upgrade).find_map(|allocation| {
            let start = address.addr().checked_sub(allocation.address().addr())?;
            let offset = allocation.offset + start as u64;
            (start.checked_add(bytes)? <= allocation.mapping.bytes()).then_some((allocation, offset))
        })
    }

    /// The first byte.
    pub fn address(&self) -> *mut u8 {
        self.mapping.address()
    }

    /// The file behind the memory.
    pub fn file(&self) -> &Arc<OwnedFd> {
        &self.file
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child shares these pages, and must not take them from its parent.
        if self.generation.is_current() {
            let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            // If this fails, the pages go when the file does.
            let _ = fallocate(&self.file, hole, self.offset, self.mapping.bytes() as u64);
        }
    }
}
