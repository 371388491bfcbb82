//! All that this library asks of CUDA: which device a rank uses, and what its streams stand for.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;

use oxccl::Result;
use oxccl::cuda::{self, Device, Stream};
use oxccl_c_shared::call::IdentifiedStream;
use oxccl_c_shared::cuda::{default_device, stream};
use oxccl_c_shared::memory::Location;

/// A rank's device. CUDA's runtime creates contexts lazily, so a program may well have none when it creates a
/// communicator. A rank therefore works on the host until a call shows it a device, and then keeps that one.
#[derive(Clone, Default)]
pub struct Gpu {
    /// The number that `ncclCommInitAll` was given.
    wanted: Option<c_int>,
    device: OnceLock<Device>,
}

impl Gpu {
    /// The device of this thread's context, if it has one.
    pub fn current() -> Result<Self> {
        Self::default().resolved()
    }

    pub fn numbered(ordinal: c_int) -> Result<Self> {
        Self { wanted: Some(ordinal), ..Self::default() }.resolved()
    }

    fn resolved(self) -> Result<Self> {
        self.device(&[], false)?;
        Ok(self)
    }

    /// The device's number, or while there is none, the one that the runtime would choose.
    pub fn ordinal(&self) -> c_int {
        self.device.get().map_or(self.wanted.unwrap_or(0), |device| device.ordinal() as c_int)
    }

    /// The stream of a call on `buffers`, with its op's scalar, or `None` if it is to block on the host.
    ///
    /// # Safety
    /// `raw` is null or a live stream of the device, until the call or its group has ended.
    pub unsafe fn stream(
        &self,
        raw: *mut c_void,
        buffers: [*const u8; 3],
    ) -> Result<Option<IdentifiedStream>> {
        let Some(device) = self.device(&buffers, !raw.is_null())? else { return Ok(None) };
        // Code that was written for the host never synchronises a stream, so the call must block, even if a
        // context exists by now.
        if raw.is_null() && are_pageable(buffers) {
            // SAFETY: the default stream is always alive. Some GPUs' kernels can write pageable memory.
            return unsafe { Stream::adopt(device, raw) }?.finish().map(|()| None);
        }
        // SAFETY: guaranteed by the caller.
        unsafe { stream(device, raw) }.map(Some)
    }

    fn device(&self, buffers: &[*const u8], is_needed: bool) -> Result<Option<&Device>> {
        if self.device.get().is_some() || !is_needed && !cuda::is_loaded() {
            return Ok(self.device.get());
        }
        let found = match self.wanted {
            Some(ordinal) => Some(Device::numbered(ordinal as usize)?),
            None => match buffers.iter().copied().find_map(Device::holding) {
                None if is_needed => Some(default_device()?),
                None => Device::current()?,
                owner => owner,
            },
        };
        Ok(found.map(|device| self.device.get_or_init(|| device)))
    }
}

/// Whether there is a buffer, and CUDA knows of none.
fn are_pageable(buffers: [*const u8; 3]) -> bool {
    let mut given = buffers.into_iter().filter(|buffer| !buffer.is_null()).peekable();
    given.peek().is_some() && given.all(cuda::is_pageable)
}

/// Where this thread's allocations go.
pub fn current_location() -> Result<Location> {
    cuda::is_loaded().then(|| default_device().map(|device| device.shared())).transpose()
}

pub fn location_of(address: *const u8) -> Location {
    Device::holding(address).map(|device| device.shared())
}
