//! Memory for the application that other ranks can map.
//!
//! Allocations are ranges of arenas, which are sparse files. Each new arena adds half to the heap, so a
//! process has a few dozen at most. That bounds its descriptors, and its mappings and those of its peers, of
//! which Linux allows 65,530.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use oxccl_backend::{Result, error};
use rustix::fs::{FallocateFlags, fallocate};

use crate::Extent;
use crate::ranges::FreeRanges;
use oxccl_os::process::{Forks, Generation, PerProcess, lock};
use oxccl_os::{Mapping, create_file, grow_file, random};

const MIN_ARENA: usize = 4 << 20;

/// An arena is freed with its last allocation.
static ARENAS: PerProcess<Mutex<Vec<Weak<Arena>>>> = PerProcess::new();

struct Arena {
    id: u64,
    file: Arc<OwnedFd>,
    mapping: Mapping,
    space: Mutex<Space>,
    /// It is for one allocation, whose bytes last until every process has unmapped it.
    is_exclusive: bool,
}

#[derive(Default)]
struct Space {
    /// Free ranges have no pages, and so read as zeros.
    free: FreeRanges,
    /// The allocations, by offset.
    live: BTreeMap<usize, Weak<Allocation>>,
}

impl Arena {
    /// An arena of `wanted` bytes, or of as few as `needed` if a resource limit forbids that.
    fn new(needed: usize, wanted: usize, is_exclusive: bool) -> Result<Arc<Self>> {
        let (file, mut bytes) = (create_file(c"oxccl-heap")?, whole_pages(wanted).max(needed));
        let mapping = loop {
            match grow_file(&file, bytes as u64).and_then(|()| Mapping::new(&file, 0, bytes)) {
                Err(_) if bytes > needed => bytes = whole_pages(bytes / 2).max(needed),
                outcome => break outcome?,
            }
        };
        let mut space = Space::default();
        space.free.give(0, bytes);
        Ok(Arc::new(Self {
            id: random()?,
            file: Arc::new(file),
            mapping,
            space: Mutex::new(space),
            is_exclusive,
        }))
    }

    fn allocate(self: Arc<Self>, bytes: usize) -> Option<Arc<Allocation>> {
        let mut space = lock(&self.space);
        let (offset, arena) = (space.free.take(bytes)?, Arc::clone(&self));
        let (generation, forks) = (Generation::current(), Forks::so_far());
        let allocation = Arc::new(Allocation { arena, offset, bytes, generation, forks });
        space.live.insert(offset, Arc::downgrade(&allocation));
        Some(allocation)
    }
}

fn whole_pages(bytes: usize) -> usize {
    bytes.max(1).next_multiple_of(rustix::param::page_size())
}

/// Zeroed, page-aligned memory in a file that can be handed to other processes.
pub struct Allocation {
    arena: Arc<Arena>,
    offset: usize,
    bytes: usize,
    generation: Generation,
    forks: Forks,
}

impl Allocation {
    /// At least `bytes`.
    pub fn new(bytes: usize) -> Result<Arc<Self>> {
        Self::allocate(bytes, false)
    }

    /// Like [`new`](Self::new), in a file of its own. Peers that have mapped it may go on using it after it is dropped.
    pub fn exclusive(bytes: usize) -> Result<Arc<Self>> {
        Self::allocate(bytes, true)
    }

    fn allocate(bytes: usize, is_exclusive: bool) -> Result<Arc<Self>> {
        // The kernel would accept any size for a sparse file, and kill the process later.
        let system = rustix::system::sysinfo();
        let memory = (system.totalram as usize + system.totalswap as usize) * system.mem_unit as usize;
        if bytes > memory {
            return Err(error!(OutOfMemory, "cannot allocate {bytes} bytes on a machine that has {memory}"));
        }
        let (bytes, mut heap_bytes) = (whole_pages(bytes), 0);

        let mut arenas = lock(ARENAS.get());
        for arena in
            arenas.iter().filter_map(Weak::upgrade).filter(|arena| !is_exclusive && !arena.is_exclusive)
        {
            heap_bytes += arena.mapping.bytes();
            if let Some(allocation) = arena.allocate(bytes) {
                return Ok(allocation);
            }
        }
        let arena = Arena::new(
            bytes,
            if is_exclusive { bytes } else { MIN_ARENA.max(heap_bytes / 2) },
            is_exclusive,
        )?;
        arenas.retain(|known| known.strong_count() > 0);
        arenas.push(Arc::downgrade(&arena));
        Ok(arena.allocate(bytes).expect("a new arena has room"))
    }

    /// The allocation that holds all of the range, and what a peer needs to map the range.
    pub fn containing(address: *const u8, bytes: usize) -> Option<(Arc<Self>, Extent)> {
        let (arena, offset) = lock(ARENAS.get()).iter().filter_map(Weak::upgrade).find_map(|arena| {
            let offset = address.addr().checked_sub(arena.mapping.address().addr())?;
            (offset < arena.mapping.bytes()).then_some((arena, offset))
        })?;
        let allocation = lock(&arena.space).live.range(..=offset).next_back()?.1.upgrade()?;
        let extent = Extent { arena: arena.id, arena_bytes: arena.mapping.bytes(), offset, bytes };
        (offset.checked_add(bytes)? <= allocation.offset + allocation.bytes).then_some((allocation, extent))
    }

    /// The first byte.
    pub fn address(&self) -> *mut u8 {
        self.arena.mapping.address().wrapping_add(self.offset)
    }

    /// The file behind the memory.
    pub fn file(&self) -> &Arc<OwnedFd> {
        &self.arena.file
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A forked child shares these pages, and must not take them from its parent.
        if !self.generation.is_current() || self.arena.is_exclusive {
            return;
        }
        let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        // If this fails, the pages are freed with the arena.
        let is_zeroed = fallocate(self.file(), hole, self.offset as u64, self.bytes as u64).is_ok();
        let mut space = lock(&self.arena.space);
        space.live.remove(&self.offset);
        // A child that was forked meanwhile still has the range, and may write it.
        if is_zeroed && self.forks == Forks::so_far() {
            space.free.give(self.offset, self.bytes);
        }
    }
}
