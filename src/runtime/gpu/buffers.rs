//! Whether a device's kernels can use the buffers of a group's calls.

use std::ops::Range;

use oxccl_backend::{Device, Result, error};

use crate::plan::call::Call;

/// To ask the driver takes a lock that all threads share. But a group's buffers are mostly slices of two allocations.
#[derive(Default)]
pub(crate) struct BufferCheck {
    /// The allocations that were last found to be within reach.
    recent: [Range<usize>; 2],
    has_pageable: bool,
}

impl BufferCheck {
    /// For a call by itself.
    pub fn covers(device: &dyn Device, call: &Call) -> bool {
        device.gpu().is_some_and(|gpu| call.spans().all(|span| gpu.reaches(span.address)))
    }

    /// Fails if a buffer is neither the host's nor within reach.
    pub fn add(&mut self, device: &dyn Device, call: &Call) -> Result<()> {
        call.spans().try_for_each(|span| self.add_buffer(device, span.address, call.kind.name()))
    }

    /// Like [`add`](Self::add), for one buffer of the call with this name.
    pub fn add_buffer(&mut self, device: &dyn Device, address: *const u8, call: &str) -> Result<()> {
        let is_known = self.recent.iter().any(|range| range.contains(&address.addr()));
        let Some(gpu) = device.gpu().filter(|_| !is_known) else { return Ok(()) };
        match gpu.reached_around(address) {
            Some(range) => self.recent = [range, self.recent[0].clone()],
            None if device.is_host_memory(address) => self.has_pageable = true,
            None => {
                let device = device.name();
                return Err(error!(
                    InvalidArgument,
                    "{call}: a buffer is on a GPU that {device} cannot reach"
                ));
            }
        }
        Ok(())
    }

    /// Whether all the buffers that were added are within reach.
    pub fn covers_all(&self) -> bool {
        !self.has_pageable
    }
}
