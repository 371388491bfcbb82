//! A call that has been checked. Everything below the communicator trusts it.

mod channel;
mod signature;

use std::ptr::NonNull;

use oxccl_backend::{Compression, DataType, Device, ReduceOp};

use crate::plan::{Blocks, Kind, Route, Task};

pub(crate) use channel::Channel;
pub(crate) use signature::{Purpose, Signature};

/// The peer of a tagged receive from any rank.
pub(crate) const ANY_RANK: usize = usize::MAX;

/// A range of memory, on the host or on a device.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: *mut u8,
    pub bytes: usize,
}

impl Span {
    pub(crate) const EMPTY: Self = Self { address: std::ptr::null_mut(), bytes: 0 };

    #[inline]
    pub(crate) fn of<T>(slice: *const [T]) -> Self {
        Self { address: slice.cast::<u8>().cast_mut(), bytes: slice.len() * size_of::<T>() }
    }
}

/// Borrows the caller's buffers, counts and device without a lifetime: whoever hands it to the engine
/// keeps them until it has finished.
#[derive(Clone, Copy)]
pub(crate) struct Call {
    pub kind: Kind,
    pub purpose: Purpose,
    pub data_type: DataType,
    pub op: ReduceOp,
    /// `None` leaves it to the communicator's setting.
    pub compression: Option<Compression>,
    /// This rank's scalar for a pre-multiplied sum.
    pub scale: u64,
    /// The scalar has yet to be read, and `scale` says where.
    pub scale_is_address: bool,
    /// If it is in a graph whose replays may run out of order: its number among the channel's recorded calls, from 1
    /// to [`Signature::MAX_RECORDED`]. It then pairs only with the same recorded call. Otherwise 0.
    pub recorded: u16,
    /// The root, or the other end.
    pub peer: usize,
    /// Of a call whose purpose is [`Purpose::Tagged`].
    pub tag: u64,
    /// The elements in a block. If they are uneven, in this rank's own.
    pub count: usize,
    pub uneven: bool,
    /// Empty where this rank's input has no uneven blocks.
    pub sent_counts: *const [usize],
    /// Empty where this rank's output has no uneven blocks.
    pub received_counts: *const [usize],
    pub input: Span,
    pub output: Span,
    pub in_place: bool,
    /// See [`Task::is_network_only`].
    pub is_network_only: bool,
    /// `None` if the CPU can reach all that the call uses.
    pub device: Option<NonNull<dyn Device>>,
}

// SAFETY: what it borrows is plain memory and a `Sync` device, which its maker leaves alone meanwhile.
unsafe impl Send for Call {}

impl Call {
    #[inline(always)]
    pub fn is_send(&self) -> bool {
        self.kind == Kind::Send
    }

    #[inline(always)]
    pub fn is_tagged(&self) -> bool {
        self.purpose == Purpose::Tagged
    }

    #[inline]
    pub fn counts(&self) -> (&[usize], &[usize]) {
        // SAFETY: the maker of the call keeps them.
        unsafe { (&*self.sent_counts, &*self.received_counts) }
    }

    #[inline(always)]
    pub fn device(&self) -> Option<&dyn Device> {
        // SAFETY: the maker of the call keeps it.
        self.device.map(|device| unsafe { device.as_ref() })
    }

    /// The memory that the call uses: its buffers, once if they start together, and its scalar.
    pub fn spans(&self) -> impl Iterator<Item = Span> + use<> {
        let address = std::ptr::with_exposed_provenance_mut(self.scale as usize);
        let is_repeated = self.input.address == self.output.address && self.output.bytes > 0;
        let spans = [self.input, self.output, Span { address, bytes: self.scale_is_address.into() }];
        spans.into_iter().skip(is_repeated.into()).filter(|span| span.bytes > 0)
    }

    /// An exchange of blocks of `count` bytes on the host, which the library makes before this call.
    pub fn preliminary(&self, kind: Kind, count: usize, input: Span, output: Span) -> Self {
        Self {
            kind,
            data_type: DataType::U8,
            op: ReduceOp::Sum,
            compression: None,
            count,
            uneven: false,
            sent_counts: &[],
            received_counts: &[],
            input,
            output,
            in_place: false,
            device: None,
            ..*self
        }
    }

    /// Whether ranks know only their own counts, and must tell each other before they can plan.
    #[inline]
    pub fn has_private_counts(&self) -> bool {
        self.uneven && self.kind.has_private_counts()
    }

    /// Fills in what `task` knows of this call.
    #[inline]
    pub fn describe(&self, task: &mut Task) {
        let width = self.data_type.size();
        let lay_out = |blocks: &mut Blocks, counts: &[usize], spread| match counts {
            [] => blocks.set_equal(self.count * width, spread),
            _ => blocks.set_uneven(counts.iter().map(|count| count * width)),
        };
        let (sent, received) = self.counts();
        lay_out(&mut task.sent, sent, self.kind.deals());
        lay_out(&mut task.received, received, self.kind.collects());
        task.origins.clear();
        (task.route, task.is_network_only) = (Route::Staged, self.is_network_only);
        task.longest = task.sent.longest().max(task.received.longest());
        (task.kind, task.peer, task.in_place) = (self.kind, self.peer, self.in_place);
        (task.uneven, task.data_type, task.op) = (self.uneven, self.data_type, self.op);
        (task.compression, task.is_on_device) = (self.compression, self.device.is_some());
    }
}
