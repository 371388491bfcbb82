//! Whose input can be read where it lies: in a window, or anywhere if the kernel will copy it.

use std::ops::Range;
use std::sync::Arc;

use oxccl_backend::{Result, error};
use oxccl_shm::{Mapping, Process, Segment};

use crate::call::Call;

/// Each rank's part of a window, as this rank sees it. `None` where that part is not shared memory.
pub(crate) type Views = Arc<[Option<Mapping>]>;

/// A loan is the window's number, plus one, above the offset in it. 0 is no loan.
const OFFSET_BITS: u32 = 48;

/// Or it is an address in the lender, with this bit set.
const REMOTE: u64 = 1 << 63;

/// Or it is one of these, which have no window. The input is on a device, and is not lent.
pub(super) const ON_DEVICE: u64 = 1;
/// The input is where the call's prelude has mapped it.
pub(super) const AS_LISTED: u64 = 2;
/// The message is a lane's listing, and the call's own come after it.
pub(super) const LISTING: u64 = 3;

/// A smaller input is copied in less time than it takes to hear that the readers have finished.
const MIN_LOAN: usize = 4096;

/// The kernel writes through the cache, so a larger buffer is better staged and streamed.
const MAX_REMOTE_LOAN: usize = 8 << 20;

#[derive(Default)]
struct Window {
    views: Option<Views>,
    /// This rank's addresses, for as long as it has the window open.
    own: Option<Range<usize>>,
}

/// Where a peer's input is.
#[derive(Clone, Copy)]
pub(super) enum Lent {
    No,
    Mapped(*mut u8),
    /// At this address of the peer's process.
    Remote(usize),
}

pub(crate) struct Loans {
    /// A window has the same number on every rank.
    windows: Vec<Window>,
    /// By rank, if every rank can read every other's memory. Else empty.
    processes: Vec<Process>,
}

impl Loans {
    pub const MAX_WINDOWS: usize = (1 << (63 - OFFSET_BITS)) - 1;

    pub fn new(processes: Vec<Process>) -> Self {
        Self { windows: Vec::new(), processes }
    }

    /// For each number, whether this rank has that window open.
    pub fn open_windows(&self) -> impl Iterator<Item = bool> {
        self.windows.iter().map(|window| window.own.is_some())
    }

    /// Unmaps a window that no rank has open.
    pub fn forget(&mut self, number: usize) {
        self.windows[number].views = None;
    }

    /// From now on, peers may lend from this window.
    pub fn install(&mut self, number: usize, views: Views) {
        self.windows.resize_with(self.windows.len().max(number + 1), Window::default);
        self.windows[number].views = Some(views);
    }

    /// From now on, this rank may lend from these addresses.
    pub fn open(&mut self, number: usize, addresses: Range<usize>) {
        self.windows[number].own = Some(addresses);
    }

    pub fn close(&mut self, number: usize) {
        self.windows[number].own = None;
    }

    /// The loan that tells peers in which window the input lies, or 0 if it is to be copied.
    #[inline(always)]
    pub(super) fn offer(&self, call: &Call) -> u64 {
        if call.input.bytes < MIN_LOAN || call.device.is_some() { 0 } else { self.find_window(call) }
    }

    fn find_window(&self, call: &Call) -> u64 {
        let (start, bytes) = (call.input.address.addr(), call.input.bytes);
        let loan = |(number, window): (usize, &Window)| {
            let own = window.own.as_ref().filter(|own| own.start <= start && start + bytes <= own.end)?;
            Some((number as u64 + 1) << OFFSET_BITS | (start - own.start) as u64)
        };
        self.windows.iter().enumerate().find_map(loan).unwrap_or(0)
    }

    /// Whether any host memory can be lent. All ranks agree on it.
    #[inline(always)]
    pub(super) fn reach_anywhere(&self) -> bool {
        !self.processes.is_empty()
    }

    /// Like [`offer`](Self::offer), also outside windows. Such a loan can be copied, but not folded.
    pub(super) fn offer_anywhere(&self, call: &Call) -> u64 {
        match self.offer(call) {
            0 if self.reach_anywhere()
                && call.device.is_none()
                && call.input.bytes.max(call.output.bytes) <= MAX_REMOTE_LOAN =>
            {
                REMOTE | call.input.address.expose_provenance() as u64
            }
            loan => loan,
        }
    }

    pub(super) fn resolve(&self, rank: usize, loan: u64) -> Result<Lent> {
        if loan & REMOTE != 0 {
            return Ok(Lent::Remote((loan & !REMOTE) as usize));
        }
        let (number, offset) = ((loan >> OFFSET_BITS) as usize, (loan & ((1 << OFFSET_BITS) - 1)) as usize);
        let view =
            self.windows.get(number.wrapping_sub(1)).and_then(|window| window.views.as_ref()?[rank].as_ref());
        match view.filter(|view| offset < view.bytes()) {
            Some(view) => Ok(Lent::Mapped(view.address().wrapping_add(offset))),
            None => Err(error!(Internal, "rank {rank} lent memory that is in no window")),
        }
    }

    /// Copies from a [`Lent::Remote`] input.
    ///
    /// # Safety
    /// `destination` is host memory that may be written for `bytes`.
    #[inline(never)]
    pub(super) unsafe fn read(
        &self,
        segment: &Segment,
        rank: usize,
        source: usize,
        destination: *mut u8,
        bytes: usize,
    ) -> Result<()> {
        // SAFETY: by this function's own condition.
        let outcome = unsafe { self.processes[rank].read(source, destination, bytes) };
        let own = segment.rank();
        match (outcome, segment.absence(rank)) {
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
