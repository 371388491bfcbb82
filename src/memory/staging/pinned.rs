//! Host memory through which a device's data reaches a transport.

use oxccl_backend::{Device, Region, Result, Reuse};

/// A multiple of every size of page.
const PAGE: usize = 64 << 10;
const LINE: usize = 64;

/// Zeroed pages that a device can pin.
pub(crate) struct Block {
    /// Once a device has been asked. It is dropped before the memory.
    pin: Option<Option<Region>>,
    /// Reached only through `start`.
    _memory: Vec<u8>,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns the memory.
unsafe impl Send for Block {}

impl Block {
    /// The least size of the blocks in [`Staging::spare_blocks`](super::Staging::spare_blocks).
    pub const BOUNCE_BYTES: usize = 1 << 20;

    pub fn new(bytes: usize) -> Self {
        // A channel's envelope is too short to be worth pinning, and there is one for each peer.
        let alignment = if bytes < PAGE { LINE } else { PAGE };
        let bytes = bytes.next_multiple_of(alignment);
        let mut memory = vec![0; bytes + alignment];
        let start = memory.as_mut_ptr().wrapping_add(memory.as_ptr().align_offset(alignment));
        Self { pin: (alignment == LINE).then_some(None), _memory: memory, start, bytes }
    }

    pub fn start(&self) -> *mut u8 {
        self.start
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn pin(&mut self, device: &dyn Device) {
        // SAFETY: these are whole pages of the block's own memory.
        self.pin.get_or_insert_with(|| unsafe { device.pin(self.start, self.bytes) });
    }
}

/// The host's copy of a range of the device.
struct Bounce {
    on_device: *mut u8,
    on_host: *mut u8,
    bytes: usize,
    is_sent: bool,
}

/// The host's copies for one group of transfers. They take as much memory as one phase of one chunk
/// moves, however long the call is.
#[derive(Default)]
pub(crate) struct Bounces {
    blocks: Vec<Block>,
    /// The block that is being filled, and how far.
    filled: (usize, usize),
    all: Vec<Bounce>,
}

impl Bounces {
    /// Says where the host's copy of a range is. One that is to be sent starts on its way there.
    ///
    /// # Safety
    /// The range is the device's, and valid until the device is idle.
    pub unsafe fn add(
        &mut self,
        (on_device, bytes): (*mut u8, usize),
        is_sent: bool,
        device: &dyn Device,
        take_block: &mut dyn FnMut(usize) -> Block,
    ) -> Result<*mut u8> {
        let is_same = |other: &&Bounce| other.is_sent && (other.on_device, other.bytes) == (on_device, bytes);
        if let Some(sent_to_another) = self.all.iter().find(is_same) {
            return Ok(sent_to_another.on_host);
        }
        let on_host = self.reserve(bytes, take_block);
        self.all.push(Bounce { on_device, on_host, bytes, is_sent });
        if is_sent {
            // SAFETY: by this function's own condition; the block is kept until the device is idle.
            unsafe { device.copy(on_device, on_host, bytes, Reuse::Soon)? };
        }
        Ok(on_host)
    }

    fn reserve(&mut self, bytes: usize, take_block: &mut dyn FnMut(usize) -> Block) -> *mut u8 {
        loop {
            let (index, used) = self.filled;
            match self.blocks.get(index) {
                Some(block) if used + bytes <= block.bytes => {
                    self.filled.1 = (used + bytes).next_multiple_of(LINE);
                    return block.start.wrapping_add(used);
                }
                Some(_) => self.filled = (index + 1, 0),
                None => self.blocks.push(take_block(bytes)),
            }
        }
    }

    /// Hands the device what has been received. The memory can be reserved again at once: a new copy to
    /// it comes later in the queue, and a new receive waits for the queue.
    ///
    /// # Safety
    /// The transfers have finished, and the ranges are still valid.
    pub unsafe fn deliver(&mut self, device: &dyn Device) -> Result<()> {
        self.filled = (0, 0);
        self.all.drain(..).filter(|bounce| !bounce.is_sent).try_for_each(|bounce| {
            // SAFETY: by this function's own condition; the block is kept until the device is idle.
            unsafe { device.copy(bounce.on_host, bounce.on_device, bounce.bytes, Reuse::Soon) }
        })
    }

    /// Once the device is idle.
    pub fn give_back(&mut self, spare: &mut Vec<Block>) {
        spare.append(&mut self.blocks);
    }
}
