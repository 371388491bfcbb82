//! This rank's parts of windows, as ranks on other hosts name them in puts, gets and signals.

use std::sync::Arc;
use std::{hint, ptr};

use oxccl_backend::table::Table;
use oxccl_backend::{Device, Result, error};

use super::copy_and_wait;

/// A window has the same serial number on every rank. Unlike its number, it is never used again, so a put that comes
/// late cannot land in another window.
pub(crate) type Serial = u64;

pub(crate) struct Target {
    pub address: *mut u8,
    pub bytes: usize,
    /// `None` for host memory.
    pub device: Option<Arc<dyn Device>>,
}

// SAFETY: any thread may use a window's memory while the window is open.
unsafe impl Send for Target {}

#[derive(Default)]
pub(crate) struct Targets {
    open: Table<Target, Serial>,
    count: Serial,
}

impl Targets {
    /// Every rank calls this for each window.
    pub fn open(&mut self, target: Option<Target>) -> Serial {
        self.count += 1;
        if let Some(target) = target {
            self.open.insert(self.count, target);
        }
        self.count
    }

    pub fn close(&mut self, window: Serial) {
        self.open.remove(window);
    }

    /// The address of a range of a window, and its device. `rank` is this rank. They are valid while `self` is locked.
    pub fn find(
        &self,
        window: Serial,
        offset: usize,
        bytes: usize,
        rank: usize,
    ) -> Result<(*mut u8, Option<&dyn Device>)> {
        let Some(target) = self.open.get(window) else {
            return Err(error!(
                InvalidUsage,
                "a put or a get names a window that rank {rank} has deregistered"
            ));
        };
        check_range(offset, bytes, target.bytes, rank)?;
        Ok((target.address.wrapping_add(offset), target.device.as_deref()))
    }
}

/// Fails unless a range lies within the `registered` bytes of `rank`.
pub(crate) fn check_range(offset: usize, bytes: usize, registered: usize, rank: usize) -> Result<()> {
    if offset.checked_add(bytes).is_some_and(|end| end <= registered) {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "{bytes} bytes at offset {offset} are outside the {registered} bytes that rank {rank} registered",
        offset = offset as isize
    ))
}

/// Copies to or from a window, which other ranks may be reading and writing meanwhile.
///
/// # Safety
/// Both ranges are valid until this returns: for `device`, or else for the host.
pub(crate) unsafe fn copy_shared(
    device: Option<&dyn Device>,
    source: *const u8,
    destination: *mut u8,
    bytes: usize,
) -> Result<()> {
    if bytes == 0 || ptr::eq(source, destination) {
        return Ok(());
    }
    if let Some(device) = device {
        // SAFETY: by this function's own condition.
        return unsafe { copy_and_wait(device, source, destination, bytes) };
    }
    // Rust has no copy of relaxed atomic bytes. A foreign function that the compiler cannot recognise is one: a race
    // leaves each byte with some rank's value.
    let copy = hint::black_box(libc::memmove as unsafe extern "C" fn(_, _, _) -> _);
    // SAFETY: as above.
    unsafe { copy(destination.cast(), source.cast(), bytes) };
    Ok(())
}
