//! Shared memory through which the ranks of one host synchronise without the library that they are timing.

use std::sync::atomic::AtomicU64;
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use oxccl::{Communicator, SharedBuffer, Window};

use super::memory::PAGE;

/// Processors fetch cache lines in pairs, so each word has a pair to itself.
const WORD_STRIDE: usize = 128;

/// How many times a wait spins before it yields. It does not pause in between, which would add to what is
/// measured.
const SPINS: u32 = 100_000;

/// Each rank has a page of words, and then an area of bytes.
pub struct SideChannel<'a> {
    comm: &'a Communicator,
    starts: Vec<*mut u8>,
    _window: Window,
    _buffer: SharedBuffer<u8>,
    _local: Communicator,
}

impl<'a> SideChannel<'a> {
    pub const WORDS: usize = PAGE / WORD_STRIDE;

    /// A collective. It gives `None` if the ranks cannot share memory, although they share a kernel.
    pub fn new(comm: &'a Communicator, area_bytes: usize) -> Result<Option<Self>> {
        // A window on the communicator that is timed would change how it treats ordinary buffers.
        let mut settings = comm.settings().clone();
        settings.set("OXCCL_TRANSPORT", "auto")?;
        settings.set("OXCCL_TRACE", "off")?;
        let local = comm.split_with(Some(0), 0, &settings)?.context("a split has left this rank out")?;
        if local.transport().is_some() {
            return Ok(None);
        }
        let buffer = SharedBuffer::new(PAGE + area_bytes)?;
        let window = local.register_raw(buffer.as_raw(), PAGE + area_bytes)?;
        let start = |rank| window.peer_pointer(rank, 0)?.context("a rank of this host cannot be mapped");
        let starts = (0..comm.size()).map(start).collect::<Result<_>>()?;
        Ok(Some(Self { comm, starts, _window: window, _buffer: buffer, _local: local }))
    }

    pub fn word(&self, rank: usize, index: usize) -> &AtomicU64 {
        assert!(index < Self::WORDS);
        // SAFETY: it is aligned, in a page that the window keeps mapped, and only ever used as an atomic.
        unsafe { AtomicU64::from_ptr(self.starts[rank].add(index * WORD_STRIDE).cast()) }
    }

    pub fn area(&self, rank: usize) -> *mut u8 {
        self.starts[rank].wrapping_add(PAGE)
    }

    /// Spins until `is_ready`. Like the library's own waits, it fails if a rank dies or the timeout passes.
    #[inline]
    pub fn wait_until(&self, is_ready: impl Fn() -> bool) -> Result<()> {
        if (0..SPINS).any(|_| is_ready()) {
            return Ok(());
        }
        let (start, timeout) = (Instant::now(), self.comm.settings().timeout());
        while !is_ready() {
            self.comm.status()?;
            ensure!(
                start.elapsed() < timeout,
                "a rank has not come to the benchmark's barrier in {timeout:?}"
            );
            thread::yield_now();
        }
        Ok(())
    }
}
