//! Bounce buffers, of a fixed total size, for data that a kernel or the host cannot access where it is.

use oxccl_backend::{MemoryKind, Region, Result};

use super::Driver;

/// Every slot starts at a multiple of this.
const ALIGNMENT: usize = 128;

/// A ring of slots. Slots are never freed: a step that reuses one waits for the earlier steps that touch it,
/// as it does for any other memory.
pub struct Bounce {
    region: Region,
    bytes: usize,
    next: usize,
}

impl Bounce {
    pub fn new(driver: &dyn Driver, kind: MemoryKind, bytes: usize) -> Result<Self> {
        Ok(Self { region: driver.allocate(kind, bytes)?, bytes, next: 0 })
    }

    /// Makes room for `slots` of one length, and returns how many of the `wanted` bytes each holds.
    /// They fill half of the ring at most, so that two pieces can be under way.
    pub fn reserve(&mut self, slots: usize, wanted: usize) -> usize {
        let Some(most) = (self.bytes / 2).checked_div(slots) else { return wanted };
        let length = wanted.min(most - most % ALIGNMENT);
        if self.next + slots * length.next_multiple_of(ALIGNMENT) > self.bytes {
            self.next = 0;
        }
        length
    }

    /// The next `bytes` of the room that was reserved.
    pub fn take(&mut self, bytes: usize) -> *mut u8 {
        let slot = self.region.address().wrapping_add(self.next);
        self.next += bytes.next_multiple_of(ALIGNMENT);
        debug_assert!(self.next <= self.bytes);
        slot
    }
}
