//! Memory that the host reaches directly, or else through a device's copies.

use std::ptr;
use std::sync::atomic::{AtomicU64, Ordering, fence};

use oxccl_backend::{Device, Result};

use crate::memory::copy_and_wait;

#[derive(Clone, Copy)]
pub(super) struct Location<'a> {
    pub address: *mut u8,
    /// `None` for host memory.
    pub device: Option<&'a dyn Device>,
}

impl Location<'_> {
    pub fn on_host(address: *mut u8) -> Self {
        Self { address, device: None }
    }

    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset), ..self }
    }

    /// # Safety
    /// Both ranges are valid, and they are the same or do not overlap.
    pub unsafe fn copy_to(self, to: Self, bytes: usize) -> Result<()> {
        // SAFETY: by this function's own condition.
        unsafe {
            match (self.device, to.device) {
                _ if bytes == 0 || self.address == to.address => {}
                (None, None) => ptr::copy_nonoverlapping(self.address, to.address, bytes),
                (Some(first), Some(second)) if first.identity() != second.identity() => {
                    let mut between = Vec::<u8>::with_capacity(bytes);
                    copy_and_wait(first, self.address, between.as_mut_ptr(), bytes)?;
                    copy_and_wait(second, between.as_ptr(), to.address, bytes)?;
                }
                (Some(device), _) | (_, Some(device)) => {
                    copy_and_wait(device, self.address, to.address, bytes)?
                }
            }
        }
        Ok(())
    }

    /// Reads flags, each whole, and acquires what was written before them.
    ///
    /// # Safety
    /// So many aligned words are here.
    pub unsafe fn load(self, words: &mut [u64]) -> Result<()> {
        if self.device.is_some() {
            // SAFETY: by this function's own condition.
            return unsafe { self.copy_to(Self::on_host(words.as_mut_ptr().cast()), size_of_val(words)) };
        }
        for (index, word) in words.iter_mut().enumerate() {
            // SAFETY: by this function's own condition.
            *word =
                unsafe { AtomicU64::from_ptr(self.address.cast::<u64>().add(index)) }.load(Ordering::Relaxed);
        }
        fence(Ordering::Acquire);
        Ok(())
    }

    /// Writes flags, each whole, after all earlier accesses.
    ///
    /// # Safety
    /// As for [`load`](Self::load).
    pub unsafe fn store(self, words: &[u64]) -> Result<()> {
        // It also orders streaming stores, which a long copy may have used.
        fence(Ordering::SeqCst);
        if self.device.is_some() {
            // SAFETY: by this function's own condition.
            return unsafe {
                Self::on_host(words.as_ptr().cast_mut().cast()).copy_to(self, size_of_val(words))
            };
        }
        for (index, &word) in words.iter().enumerate() {
            // SAFETY: by this function's own condition.
            unsafe { AtomicU64::from_ptr(self.address.cast::<u64>().add(index)) }
                .store(word, Ordering::Relaxed);
        }
        Ok(())
    }
}
