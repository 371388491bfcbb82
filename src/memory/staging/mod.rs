//! The pinned memory through which the host's protocol reaches a device.

mod pinned;

use std::sync::Arc;

use crate::config::backends::shm::Segment;
use oxccl_backend::{Device, Identity, Region};

pub(crate) use pinned::{Block, Bounces};

/// Two blocks of [`Block::BOUNCE_BYTES`] in a device's memory, one after the other.
pub(crate) struct DeviceBlocks {
    pub device: Identity,
    pub address: usize,
}

#[derive(Default)]
pub(crate) struct Staging {
    /// Pinned memory that no queue is using.
    pub spare_blocks: Vec<Block>,
    /// Device memory that the network has registered, and that no message is using.
    pub device_blocks: Vec<DeviceBlocks>,
    /// Once a device has been asked to pin the segment. The pin is dropped first.
    pinned_segment: Option<(Option<Region>, Arc<Segment>)>,
}

impl Staging {
    /// Before data is first staged: pinning makes all the segment's pages take memory.
    #[cold]
    pub fn pin_segment(&mut self, device: &dyn Device, segment: &Arc<Segment>) {
        self.pinned_segment.get_or_insert_with(|| {
            let (address, bytes) = segment.pages();
            // SAFETY: the mapping is this rank's own, and is kept with the pin.
            (unsafe { device.pin(address, bytes) }, Arc::clone(segment))
        });
    }
}
