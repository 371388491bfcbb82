//! Other ranks' allocations, as this process maps them. All the views of an arena share one mapping.

use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex, Weak};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Result, error};

use oxccl_os::Mapping;
use oxccl_os::process::{PerProcess, lock};

/// The mapped arenas, sorted by id.
type Mappings = Vec<(u64, Weak<Mapping>)>;

static MAPPINGS: PerProcess<Mutex<Mappings>> = PerProcess::new();

/// Where a part of an [`Allocation`](crate::Allocation) lies.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Extent {
    /// The arena's random id.
    pub(crate) arena: u64,
    pub(crate) arena_bytes: usize,
    pub(crate) offset: usize,
    pub(crate) bytes: usize,
}

/// An [`Extent`] in this process's address space.
pub struct View {
    mapping: Arc<Mapping>,
    offset: usize,
    bytes: usize,
}

impl View {
    /// `fetch` gets the allocation's file. It is called only if that is not mapped yet.
    pub fn new(extent: Extent, fetch: &dyn Fn() -> Result<OwnedFd>) -> Result<Self> {
        let Extent { arena, arena_bytes, offset, bytes } = extent;
        let position = |mappings: &Mappings| mappings.partition_point(|(id, _)| *id < arena);
        let known = {
            let mappings = lock(MAPPINGS.get());
            mappings.get(position(&mappings)).filter(|(id, _)| *id == arena).and_then(|(_, it)| it.upgrade())
        };
        let mapping = match known {
            Some(mapping) => mapping,
            None => {
                let mapping = Arc::new(Mapping::new(fetch()?, 0, arena_bytes)?);
                mapping.exclude_from_core_dumps();
                let mut mappings = lock(MAPPINGS.get());
                mappings.retain(|(_, known)| known.strong_count() > 0);
                let position = position(&mappings);
                mappings.insert(position, (arena, Arc::downgrade(&mapping)));
                mapping
            }
        };
        if offset.saturating_add(bytes) > mapping.bytes() {
            return Err(error!(Internal, "a window lies outside its shared memory"));
        }
        Ok(Self { mapping, offset, bytes })
    }

    /// The first byte.
    #[inline]
    pub fn address(&self) -> *mut u8 {
        self.mapping.address().wrapping_add(self.offset)
    }

    /// The length.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}
