//! Small blocks of a GPU's host memory, which kernels read: lists of programs, and the proxy's rings.

use oxccl_backend::{Device, MemoryKind, Region, Result};

/// An allocation may wait for the device, so they are few.
const SLAB_BYTES: usize = 256 << 10;
const MIN_BLOCK_BYTES: usize = 256;

/// Memory of a [`PinnedPool`], aligned to 128 bytes. It is valid until the pool is dropped.
pub(crate) struct PinnedBlock {
    pub address: *mut u8,
    /// The logarithm of its length.
    class: u32,
}

// SAFETY: the address is only handed out, never followed.
unsafe impl Send for PinnedBlock {}
// SAFETY: as above.
unsafe impl Sync for PinnedBlock {}

#[derive(Default)]
pub(crate) struct PinnedPool {
    slabs: Vec<Region>,
    /// What is left of the last slab.
    unused: usize,
    /// By class.
    free: Vec<Vec<PinnedBlock>>,
}

impl PinnedPool {
    /// A block with any contents. `device` is the same in every call.
    pub fn take(&mut self, device: &dyn Device, bytes: usize) -> Result<PinnedBlock> {
        let bytes = bytes.max(MIN_BLOCK_BYTES).next_power_of_two();
        let class = bytes.ilog2();
        if let Some(block) = self.free.get_mut(class as usize).and_then(Vec::pop) {
            return Ok(block);
        }
        if self.unused < bytes {
            self.slabs.push(device.allocate(MemoryKind::Host, bytes.max(SLAB_BYTES))?);
            self.unused = bytes.max(SLAB_BYTES);
        }
        self.unused -= bytes;
        Ok(PinnedBlock {
            address: self.slabs[self.slabs.len() - 1].address().wrapping_add(self.unused),
            class,
        })
    }

    /// Once no kernel uses it.
    pub fn give_back(&mut self, block: PinnedBlock) {
        let class = block.class as usize;
        self.free.resize_with(self.free.len().max(class + 1), Vec::new);
        self.free[class].push(block);
    }
}
