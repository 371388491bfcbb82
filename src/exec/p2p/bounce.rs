//! Messages in a device's memory, which pass through two pinned buffers: the device copies one chunk while the
//! link moves the other. Where the network can use device memory, the two buffers lie there.

use oxccl_backend::{Device, Mark, Result, Reuse};

use super::network::{MAX_ENCLOSED, NetReceiver, NetSender, PIECE_BYTES};
use super::shared::{RingReceiver, RingSender};
use super::{HostPart, Link};
use crate::exec::host::{Progress, Resources};
use crate::memory::{Block, DeviceBlocks};
use crate::plan::call::Span;

const CHUNK: usize = Block::BOUNCE_BYTES;

// A peer with host memory cuts the message into the same pieces.
const _: () = assert!(CHUNK.is_multiple_of(PIECE_BYTES));

#[derive(Default)]
pub(super) struct BounceBuffers {
    /// Chunk `i` uses block `i % 2`. They go back to the pool after each message.
    blocks: Vec<Block>,
    /// In their place.
    on_device: Option<DeviceBlocks>,
    /// For each block, the end of the device's last copy, until the device has reached it.
    marks: [Option<Mark>; 2],
    /// The chunks that the device has been told to copy, and those that the link has moved.
    copied: usize,
    moved: usize,
}

impl BounceBuffers {
    /// # Safety
    /// As for [`Sender::poll`](super::Sender::poll).
    #[cold]
    pub unsafe fn send(
        &mut self,
        link: &mut Link<RingSender, NetSender>,
        device: &dyn Device,
        input: Span,
        resources: &mut Resources,
    ) -> Result<Progress> {
        let (chunks, mut progress) = (input.bytes.div_ceil(CHUNK), Progress::Blocked);
        self.choose_blocks(link, input.bytes, device, resources);
        while self.copied < chunks.min(self.moved + 2) {
            let (start, part) = self.chunk(self.copied, input.bytes, device, resources);
            let (source, block) = (input.address.wrapping_add(start), part.base.wrapping_add(start));
            // SAFETY: the caller guarantees the input, and the link has finished with the block.
            unsafe { device.copy(source, block, part.end - start, Reuse::Soon)? };
            self.marks[self.copied % 2] = device.mark()?;
            (self.copied, progress) = (self.copied + 1, Progress::Moved);
        }
        if !self.is_idle(self.moved % 2, device)? {
            return Ok(progress.max(Progress::NeedsPolling));
        }
        let (_, part) = self.chunk(self.moved, input.bytes, device, resources);
        // SAFETY: the device has filled the block, which is kept until the link has finished with it.
        match unsafe { link.send(part, resources)? } {
            Progress::Finished if self.moved + 1 == chunks => Ok(self.finish(resources)),
            Progress::Finished => {
                self.moved += 1;
                Ok(Progress::Moved)
            }
            other => Ok(progress.max(other)),
        }
    }

    /// # Safety
    /// As for [`Receiver::poll`](super::Receiver::poll).
    #[cold]
    pub unsafe fn receive(
        &mut self,
        link: &mut Link<RingReceiver, NetReceiver>,
        device: &dyn Device,
        (output, bytes): (*mut u8, usize),
        resources: &mut Resources,
    ) -> Result<Progress> {
        if self.moved == bytes.div_ceil(CHUNK) {
            let is_done = self.is_idle(0, device)? && self.is_idle(1, device)?;
            return Ok(if is_done { self.finish(resources) } else { Progress::NeedsPolling });
        }
        if !self.is_idle(self.moved % 2, device)? {
            return Ok(Progress::NeedsPolling);
        }
        self.choose_blocks(link, bytes, device, resources);
        let (start, part) = self.chunk(self.moved, bytes, device, resources);
        // SAFETY: the device has finished with the block, which is kept until the link has too.
        let progress = unsafe { link.receive(part, resources)? };
        if progress == Progress::Finished {
            let (block, destination) = (part.base.wrapping_add(start), output.wrapping_add(start));
            // SAFETY: the caller guarantees the output, and the block is kept until the device reaches the mark.
            unsafe { device.copy(block, destination, part.end - start, Reuse::Soon)? };
            self.marks[self.moved % 2] = device.mark()?;
            self.moved += 1;
        }
        Ok(progress.min(Progress::Moved))
    }

    /// A message that has no blocks yet takes some in device memory, unless the CPU copies it or there are none.
    fn choose_blocks<Ring, Net>(
        &mut self,
        link: &Link<Ring, Net>,
        bytes: usize,
        device: &dyn Device,
        resources: &mut Resources,
    ) {
        let spare = &mut resources.staging.device_blocks;
        if self.blocks.is_empty()
            && self.on_device.is_none()
            && matches!(link, Link::Net(_))
            && bytes > MAX_ENCLOSED
        {
            let index = spare.iter().position(|blocks| blocks.device == device.identity());
            self.on_device = index.map(|index| spare.swap_remove(index));
        }
    }

    /// Where chunk `index` of a message of `bytes` starts, and where it lies for the link.
    fn chunk(
        &mut self,
        index: usize,
        bytes: usize,
        device: &dyn Device,
        resources: &mut Resources,
    ) -> (usize, HostPart) {
        let block = match &self.on_device {
            Some(blocks) => std::ptr::with_exposed_provenance_mut(blocks.address + index % 2 * CHUNK),
            None if index % 2 < self.blocks.len() => self.blocks[index % 2].start(),
            None => self.blocks.push_mut(resources.take_block(CHUNK, device)).start(),
        };
        let start = index * CHUNK;
        (start, HostPart { base: block.wrapping_sub(start), end: bytes.min(start + CHUNK) })
    }

    /// Whether the device has finished with `block`.
    fn is_idle(&mut self, block: usize, device: &dyn Device) -> Result<bool> {
        if let Some(mark) = self.marks[block]
            && device.has_reached(mark)?
        {
            self.marks[block] = None;
        }
        Ok(self.marks[block].is_none())
    }

    fn finish(&mut self, resources: &mut Resources) -> Progress {
        resources.staging.spare_blocks.append(&mut self.blocks);
        resources.staging.device_blocks.extend(self.on_device.take());
        (self.copied, self.moved) = (0, 0);
        Progress::Finished
    }
}
