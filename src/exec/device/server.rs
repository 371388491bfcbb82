//! A serving kernel: it says that it has started, and then copies as the host tells it to.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering, fence};
use std::{ptr, thread};

use oxccl_backend::abi::{Mailbox, MailboxLine};
use oxccl_backend::{
    Conversion, Device, DeviceMemory, Identity, Mark, MemoryKind, Queue, Reduction, Region, Result, Reuse,
};

use crate::config::backends::{convert_on_host, reduce_on_host};
use crate::memory::{Mirror, PinnedBlock};
use crate::plan::call::Span;

/// The pinned memory through which data passes. While the kernel fills or empties one half, the CPU does the other.
pub(super) const BOUNCE_BYTES: usize = 512 << 10;

/// The device again, with a serving kernel for its copies.
pub(crate) struct Server {
    pub(super) device: Arc<dyn Device>,
    pub(super) block: PinnedBlock,
    pub(super) blocks: usize,
    pub(super) bounce: usize,
    /// The last run that has been told to end.
    pub(super) ended: AtomicU64,
}

impl Server {
    fn mailbox(&self) -> &Mailbox {
        // SAFETY: the block is aligned and has been zeroed. Its pool is dropped only after the engine's jobs.
        unsafe { &*self.block.address.cast() }
    }

    /// How often the kernel has started.
    pub fn runs(&self) -> u64 {
        self.mailbox().runs.load(Ordering::Acquire)
    }

    /// Ends run `run`, now or as soon as it has started, unless that has been done. The programs behind the kernel then
    /// run only if it `proceeds`.
    pub fn end(&self, run: u64, proceeds: bool) {
        if self.ended.swap(run, Ordering::Relaxed) != run {
            self.set_proceeds(proceeds);
            self.post(ptr::null(), ptr::null_mut(), 0);
        }
    }

    /// For the programs behind it. See [`end`](Self::end).
    pub fn condition(&self) -> u64 {
        self.block.address.expose_provenance() as u64
    }

    fn set_proceeds(&self, proceeds: bool) {
        self.mailbox().lines.iter().for_each(|line| line.proceeds.store(proceeds.into(), Ordering::Relaxed));
    }

    /// Makes any later run end at once.
    pub fn close(&self) {
        self.set_proceeds(false);
        self.mailbox().is_closed.store(1, Ordering::Release);
    }

    /// For a kernel that will get no call. A command ends its first run, so that its mailbox is kept until then.
    pub fn abandon(&self) {
        self.end(1, false);
        self.close();
    }

    /// Copies a buffer to its place in `mirror`, or else back, with no bounce.
    ///
    /// # Safety
    /// The kernel is running, and both ranges are valid.
    pub unsafe fn exchange(
        &self,
        buffer: Span,
        (mirror, place): (Mirror, *mut u8),
        is_inward: bool,
    ) -> Result<()> {
        let is_on_host = self.is_host_memory(buffer.address);
        let place = if is_on_host { place } else { mirror.for_kernels(place) };
        let (source, destination) = if is_inward { (buffer.address, place) } else { (place, buffer.address) };
        match buffer.bytes {
            0 => {}
            // SAFETY: by this function's own condition.
            bytes if is_on_host => unsafe { ptr::copy_nonoverlapping(source, destination, bytes) },
            bytes => self.post(source, destination, bytes),
        }
        self.wait()
    }

    /// Whether its one run has been told to end, and has.
    pub(super) fn has_ended(self: &Arc<Self>) -> bool {
        let is_told = Arc::strong_count(self) == 1;
        // The count is read with no ordering, and the last command came before its release.
        fence(Ordering::Acquire);
        is_told && self.is_done()
    }

    fn lines(&self) -> &[MailboxLine] {
        &self.mailbox().lines[..self.blocks]
    }

    fn is_done(&self) -> bool {
        self.lines()
            .iter()
            .all(|line| line.finished.load(Ordering::Acquire) == line.posted.load(Ordering::Relaxed))
    }

    /// The last command is done.
    fn post(&self, source: *const u8, destination: *mut u8, bytes: usize) {
        let command = [source.expose_provenance(), destination.expose_provenance(), bytes];
        for line in self.lines() {
            line.command
                .iter()
                .zip(command)
                .for_each(|(word, value)| word.store(value as u64, Ordering::Relaxed));
        }
        // A full fence, since the bounce may have been written with streaming stores.
        fence(Ordering::SeqCst);
        for MailboxLine { posted, .. } in self.lines() {
            posted.store(posted.load(Ordering::Relaxed) + 1, Ordering::Release);
        }
    }

    fn wait(&self) -> Result<()> {
        for polls in 1u64.. {
            if self.is_done() {
                break;
            }
            if polls.is_multiple_of(64) {
                self.device.gpu().map_or(Ok(()), |gpu| gpu.check())?;
                thread::yield_now();
            }
        }
        Ok(())
    }
}

// SAFETY: each copy has finished, or its device has failed, when it returns.
unsafe impl Queue for Server {
    unsafe fn copy(&self, source: *const u8, destination: *mut u8, bytes: usize, _: Reuse) -> Result<()> {
        const HALF: usize = BOUNCE_BYTES / 2;
        let half = |at: usize| ptr::with_exposed_provenance_mut::<u8>(self.bounce + at % BOUNCE_BYTES);
        let pieces = (0..bytes).step_by(HALF).map(|at| (at, HALF.min(bytes - at)));
        // SAFETY: the caller vouches for the ranges, and the kernel is never in the half that the CPU uses.
        unsafe {
            match (self.is_host_memory(source), self.is_host_memory(destination)) {
                _ if bytes == 0 => {}
                (true, true) => ptr::copy_nonoverlapping(source, destination, bytes),
                (false, false) => self.post(source, destination, bytes),
                (true, false) => {
                    for (at, length) in pieces {
                        ptr::copy_nonoverlapping(source.add(at), half(at), length);
                        self.wait()?;
                        self.post(half(at), destination.wrapping_add(at), length);
                    }
                }
                (false, true) => {
                    self.post(source, half(0), HALF.min(bytes));
                    for (at, length) in pieces {
                        self.wait()?;
                        if at + HALF < bytes {
                            self.post(
                                source.wrapping_add(at + HALF),
                                half(at + HALF),
                                HALF.min(bytes - at - HALF),
                            );
                        }
                        ptr::copy_nonoverlapping(half(at), destination.add(at), length);
                    }
                }
            }
        }
        self.wait()
    }

    unsafe fn reduce(&self, reduction: &Reduction<'_>) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { reduce_on_host(self, reduction) }
    }

    unsafe fn convert(&self, conversion: &Conversion) -> Result<()> {
        // SAFETY: the contract is the caller's.
        unsafe { convert_on_host(self, conversion) }
    }

    fn mark(&self) -> Result<Option<Mark>> {
        Ok(None)
    }

    fn has_reached(&self, _: Mark) -> Result<bool> {
        Ok(true)
    }
}

// SAFETY: it is the device's memory.
unsafe impl DeviceMemory for Server {
    fn name(&self) -> &str {
        self.device.name()
    }

    fn identity(&self) -> Identity {
        self.device.identity()
    }

    fn allocate(&self, kind: MemoryKind, bytes: usize) -> Result<Region> {
        self.device.allocate(kind, bytes)
    }
}

// SAFETY: as above.
unsafe impl Device for Server {
    fn is_host_memory(&self, address: *const u8) -> bool {
        self.device.is_host_memory(address)
    }
}
