//! The memory that ranks share: buffers for windows, and the scratch memory of GPUs.

mod device_windows;
mod fetch;
mod handle;
mod mailbox;
mod mirror;
pub(crate) mod peers;
mod pinned_pool;
mod scratch;
mod staging;
mod targets;
mod windows;
mod zero_copy;

use std::thread;

use oxccl_backend::{Device, Result, Reuse};

pub(crate) use device_windows::{DeviceViews, DeviceWindows};
pub(crate) use fetch::fetch_from;
pub(crate) use handle::{Handle, PeerMemory};
pub(crate) use mailbox::{COMMANDS, Command, Mailbox};
pub(crate) use mirror::{Mirror, Mirrors};
pub(crate) use peers::Peers;
pub(crate) use pinned_pool::{PinnedBlock, PinnedPool};
pub(crate) use scratch::{Controls, Pointers, Scratch};
pub(crate) use staging::{Block, Bounces, DeviceBlocks, Staging};
pub(crate) use targets::{Serial, Target, Targets, check_range, copy_shared};
pub(crate) use windows::{Number as WindowNumber, Views};
pub(crate) use zero_copy::{PeerInput, ZeroCopy};

/// Has `device` copy, and waits for that, even if it fails.
///
/// # Safety
/// Both ranges are valid until this returns, and do not overlap.
pub(crate) unsafe fn copy_and_wait(
    device: &dyn Device,
    source: *const u8,
    destination: *mut u8,
    bytes: usize,
) -> Result<()> {
    if bytes == 0 {
        return Ok(());
    }
    // SAFETY: by this function's own condition.
    let outcome = unsafe { device.copy(source, destination, bytes, Reuse::Soon) };
    if let Some(mark) = device.mark()? {
        while !device.has_reached(mark)? {
            thread::yield_now();
        }
    }
    outcome
}
