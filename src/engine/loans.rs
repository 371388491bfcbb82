//! The windows of a communicator: whose input can be read where it lies.

use std::ops::Range;
use std::sync::Arc;

use oxccl_backend::{Result, error};
use oxccl_shm::Mapping;

use crate::buffer::Span;

/// Each rank's part of a window, as this rank sees it. `None` where that part is not shared memory.
pub(crate) type Views = Arc<[Option<Mapping>]>;

/// A loan is the window's number, plus one, above the offset in it. 0 is no loan.
const OFFSET_BITS: u32 = 48;

/// A smaller input is copied in less time than it takes to hear that the readers have finished.
const MIN_LOAN: usize = 4096;

#[derive(Default)]
struct Window {
    views: Option<Views>,
    /// This rank's addresses, for as long as it has the window open.
    own: Option<Range<usize>>,
}

/// A window has the same number on every rank.
#[derive(Default)]
pub(crate) struct Loans(Vec<Window>);

impl Loans {
    pub const MAX_WINDOWS: usize = (1 << (64 - OFFSET_BITS)) - 1;

    /// For each number, whether this rank has that window open.
    pub fn open_windows(&self) -> impl Iterator<Item = bool> {
        self.0.iter().map(|window| window.own.is_some())
    }

    /// Unmaps a window that no rank has open.
    pub fn forget(&mut self, number: usize) {
        self.0[number].views = None;
    }

    /// From now on, peers may lend from this window.
    pub fn install(&mut self, number: usize, views: Views) {
        self.0.resize_with(self.0.len().max(number + 1), Window::default);
        self.0[number].views = Some(views);
    }

    /// From now on, this rank may lend from these addresses.
    pub fn open(&mut self, number: usize, addresses: Range<usize>) {
        self.0[number].own = Some(addresses);
    }

    pub fn close(&mut self, number: usize) {
        self.0[number].own = None;
    }

    /// The loan that tells peers where `input` lies, or 0 if it is better copied.
    #[inline]
    pub(super) fn offer(&self, input: Span) -> u64 {
        if input.bytes < MIN_LOAN {
            return 0;
        }
        let start = input.address.addr();
        let loan = |(number, window): (usize, &Window)| {
            let own =
                window.own.as_ref().filter(|own| own.start <= start && start + input.bytes <= own.end)?;
            Some((number as u64 + 1) << OFFSET_BITS | (start - own.start) as u64)
        };
        self.0.iter().enumerate().find_map(loan).unwrap_or(0)
    }

    /// The address here of the input that `rank` lends.
    pub(super) fn resolve(&self, rank: usize, loan: u64) -> Result<*const u8> {
        let (number, offset) = ((loan >> OFFSET_BITS) as usize, (loan & ((1 << OFFSET_BITS) - 1)) as usize);
        let view =
            self.0.get(number.wrapping_sub(1)).and_then(|window| window.views.as_ref()?[rank].as_ref());
        match view.filter(|view| offset < view.bytes()) {
            Some(view) => Ok(view.address().wrapping_add(offset)),
            None => Err(error!(Internal, "rank {rank} lent memory that is in no window")),
        }
    }
}
