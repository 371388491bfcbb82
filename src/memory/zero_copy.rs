//! Which buffers a peer can read in place: those in windows, or any if the kernel will copy them.

use oxccl_backend::{Result, error};

use super::windows::{Number, Windows};
use crate::config::backends::shm::{Process, Segment};
use crate::plan::call::{Call, Span};
use crate::plan::{Kind, MIN_ZERO_COPY, Task};

/// A *locator* tells peers where a buffer is: its window's number, plus one, above its offset there. 0 means nowhere.
const OFFSET_BITS: u32 = 48;

/// Or it is an address in its owner's process, with this bit set.
const REMOTE: u64 = 1 << 63;

/// The kernel writes through the cache, so a larger buffer is better staged and streamed.
const MAX_REMOTE_BYTES: usize = 8 << 20;

/// Where a peer's input is.
#[derive(Clone, Copy)]
pub(crate) enum PeerInput {
    /// It is copied into the peer's messages.
    Staged,
    Mapped(*mut u8),
    /// At this address of the peer's process.
    Remote(usize),
}

pub(crate) struct ZeroCopy {
    pub windows: Windows,
    /// By rank, if every rank can read the memory of all on its host. Else empty.
    processes: Vec<Process>,
}

impl ZeroCopy {
    pub fn new(processes: Vec<Process>) -> Self {
        Self { windows: Windows::default(), processes }
    }

    /// The window that a locator names, if any.
    pub fn window_of(locator: u64) -> Option<Number> {
        ((locator >> OFFSET_BITS) as Number).checked_sub(1).filter(|_| locator & REMOTE == 0)
    }

    /// The locator that tells peers in which window the input lies, or 0 if it is to be copied.
    #[inline(always)]
    pub fn offer(&self, call: &Call) -> u64 {
        self.locate(call, call.input)
    }

    /// The same for either buffer of `call`.
    #[inline(always)]
    pub fn locate(&self, call: &Call, buffer: Span) -> u64 {
        if buffer.bytes < MIN_ZERO_COPY || call.device.is_some() { 0 } else { self.find_window(buffer) }
    }

    fn find_window(&self, Span { address, bytes }: Span) -> u64 {
        let found = self.windows.find(address.addr()..address.addr() + bytes);
        found.map_or(0, |(number, offset)| (u64::from(number) + 1) << OFFSET_BITS | offset as u64)
    }

    /// Whether any host memory can be read in place. All ranks agree on it.
    #[inline(always)]
    pub fn reach_anywhere(&self) -> bool {
        !self.processes.is_empty()
    }

    /// Like [`offer`](Self::offer), also outside windows. Such an input can be copied, but not reduced.
    pub fn offer_anywhere(&self, call: &Call) -> u64 {
        match self.offer(call) {
            0 if self.reach_anywhere()
                && call.device.is_none()
                && call.input.bytes.max(call.output.bytes) <= MAX_REMOTE_BYTES =>
            {
                REMOTE | call.input.address.expose_provenance() as u64
            }
            locator => locator,
        }
    }

    /// On one host, ranks use the kernel's copy only if all can. Across hosts that would take a round trip to find out.
    pub fn offer_across_hosts(&self, call: &Call, ranks: usize) -> u64 {
        let is_copied = call.kind == Kind::AllToAll && !call.in_place;
        if is_copied && Task::may_gain(call.kind, ranks, call.input.bytes / ranks) {
            self.offer_anywhere(call)
        } else {
            self.offer(call)
        }
    }

    pub fn resolve(&self, rank: usize, locator: u64) -> Result<PeerInput> {
        if locator & REMOTE != 0 {
            return Ok(PeerInput::Remote((locator & !REMOTE) as usize));
        }
        let offset = (locator & ((1 << OFFSET_BITS) - 1)) as usize;
        let view = Self::window_of(locator).and_then(|number| self.windows.view(number, rank));
        match view.filter(|view| offset < view.bytes()) {
            Some(view) => Ok(PeerInput::Mapped(view.address().wrapping_add(offset))),
            None => Err(error!(Internal, "rank {rank} shared memory that is in no window")),
        }
    }

    /// Copies to rank `own` from a [`PeerInput::Remote`] input of `rank`, which has `index` in the segment.
    ///
    /// # Safety
    /// `destination` is host memory that may be written for `bytes`.
    #[inline(never)]
    pub unsafe fn read(
        &self,
        segment: &Segment,
        [own, rank]: [usize; 2],
        index: usize,
        source: usize,
        destination: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: by this function's own condition.
        let outcome = unsafe { self.processes[rank].read(source, destination, bytes) };
        match (outcome, segment.absence(index)) {
            (Ok(()), None) => Ok(()),
            // Even if the read worked, its id may have been another process's by then.
            (_, Some(absence)) => {
                Err(error!(RankLost, "rank {rank} {absence} while rank {own} was reading its input"))
            }
            (Err(cause), None) if cause.raw_os_error() == Some(rustix::io::Errno::SRCH.raw_os_error()) => {
                Err(error!(RankLost, "rank {rank} died while rank {own} was reading its input"))
            }
            (Err(cause), None) => Err(error!(
                System,
                "rank {own} cannot read the input of rank {rank}: {cause}; OXCCL_KERNEL_COPY=off avoids that"
            )),
        }
    }
}
