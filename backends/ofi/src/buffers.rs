//! Which memory the provider is given for a transfer: the caller's, registered if need be, or a copy.

use std::ffi::c_void;
use std::ptr;

use oxccl_backend::Result;
use oxccl_backend::transport::{MAX_TRANSFER, Transfer};

use crate::memory::Region;
use crate::resources::Resources;
use crate::slots::Direction;
use crate::sys;

/// Up to this size, a copy through registered memory is taken to cost less than a registration.
const BOUNCE_BYTES: usize = 16 << 10;

pub struct ProviderBuffer {
    pub buffer: *mut u8,
    pub bytes: usize,
    pub descriptor: *mut c_void,
}

impl ProviderBuffer {
    fn new(buffer: *mut u8, bytes: usize, region: Option<&Region>) -> Self {
        Self { buffer, bytes, descriptor: region.map_or(ptr::null_mut(), Region::descriptor) }
    }
}

impl Resources {
    /// Prepares slot `index` for `transfer`, and returns the buffer to give to the provider.
    ///
    /// # Safety
    /// The transfer's memory is valid until the slot is released, or the ports are closed.
    pub unsafe fn prepare_buffer(
        &mut self,
        index: usize,
        port: usize,
        transfer: Transfer,
        direction: Direction,
    ) -> Result<ProviderBuffer> {
        let (address, sends) = (transfer.address, direction == Direction::Send);
        let bytes = match direction {
            Direction::Send => transfer.bytes,
            Direction::Receive if self.quirks.copies_everything => MAX_TRANSFER,
            // tcp (2.6) never reports a message that is too long for a receive of no bytes.
            Direction::Receive => transfer.bytes.max(1),
        };
        let (must_copy, registers) =
            (self.quirks.copies_everything || transfer.bytes == 0, self.domain.registers());
        let range = address..address.wrapping_add(bytes);
        if !must_copy {
            let persistent = self.registry.find(port, &range);
            if persistent.is_some() || !registers {
                return Ok(ProviderBuffer::new(address, bytes, persistent));
            }
        }

        // A send's memory may be read-only, so no more access is asked for than is needed.
        let access = if sends { sys::FI_SEND } else { sys::FI_RECV };
        // SAFETY: a slot's regions are closed before their memory is given up, and before the domain.
        let mut register =
            |range| unsafe { self.registry.register(&self.domain, &self.ports[port], range, access) };
        let slot = self.slots.get(index);
        if !must_copy && bytes > BOUNCE_BYTES {
            return Ok(ProviderBuffer::new(address, bytes, Some(slot.region.insert(register(range)?))));
        }

        let room = bytes.max(BOUNCE_BYTES).next_power_of_two();
        if slot.bounce.capacity() < room {
            slot.bounce_region = None;
            slot.bounce = Vec::with_capacity(room);
        }
        let bounce = slot.bounce.as_mut_ptr();
        if registers && slot.bounce_region.is_none() {
            slot.bounce_region = Some(register(bounce..bounce.wrapping_add(slot.bounce.capacity()))?);
        }
        if sends && bytes > 0 {
            // SAFETY: the caller vouches for its memory, and the bounce buffer has room.
            unsafe { bounce.copy_from_nonoverlapping(address, bytes) };
        }
        slot.uses_bounce = true;
        Ok(ProviderBuffer::new(bounce, bytes, slot.bounce_region.as_ref()))
    }

    /// Registers memory for many transfers, if they would need it.
    ///
    /// # Safety
    /// The memory is valid until the ports are closed.
    pub unsafe fn register(&mut self, address: *mut u8, bytes: usize) -> Result<()> {
        let misreads = self.quirks.ignores_offsets && self.domain.mr_mode & sys::FI_MR_VIRT_ADDR == 0;
        if !self.domain.registers() || self.quirks.copies_everything || misreads || bytes == 0 {
            return Ok(());
        }
        // SAFETY: guaranteed by the caller. Closing the ports clears the registry.
        unsafe { self.registry.keep(&self.domain, &self.ports, address..address.wrapping_add(bytes)) }
    }
}
