//! The segment's pair rings as a [`Transport`], for communicators that span hosts. Peers are numbered as in
//! the segment, and wake a sleeping rank through its [`Notifier`](crate::Notifier).

use std::collections::VecDeque;
use std::os::fd::BorrowedFd;
use std::sync::Arc;

use oxccl_backend::Result;
use oxccl_backend::transport::{Completion, Fault, Posted, Rest, Stream, Transfer, Transport};

use crate::{Ring, Segment, Stamp};

/// One rank's ends of the pair rings of a [`Layout::multi_host`](crate::Layout::multi_host) segment.
pub struct ShmTransport {
    segment: Arc<Segment>,
    /// Four for each peer: two streams, in two directions.
    ends: Vec<RingEnd>,
    busy: Vec<usize>,
}

/// One end of one ring. A transfer is one or more messages, each stamped with its tag and length.
#[derive(Default)]
struct RingEnd {
    sends: bool,
    waiting: VecDeque<Transfer>,
    /// The number of the next message.
    message: u64,
    /// The bytes of the first transfer that have been moved.
    moved: usize,
    credit: u64,
}

impl RingEnd {
    fn ring<'a>(&self, segment: &'a Segment, transfer: &Transfer) -> Ring<'a> {
        let (own, peer) = (segment.rank(), transfer.peer);
        if self.sends { segment.transport_ring(own, peer) } else { segment.transport_ring(peer, own) }
    }

    /// The length of the whole transfer, if its next message can be written or read now.
    fn ready(&mut self, segment: &Segment, transfer: &Transfer) -> Option<Result<usize, Fault>> {
        let (ring, capacity) = (self.ring(segment, transfer), segment.layout().transport_ring());
        if self.sends {
            let needed =
                capacity.tier((transfer.bytes - self.moved).min(capacity.slot)).credit_for(self.message);
            if self.credit < needed {
                self.credit = ring.released().get();
            }
            return (self.credit >= needed).then_some(Ok(transfer.bytes));
        }
        let header = ring.header(self.message);
        header.holds(self.message).then(|| match header.stamp() {
            Stamp { digest, note, .. } if digest == transfer.tag && note <= transfer.bytes as u64 => {
                Ok(note as usize)
            }
            _ => Err(Fault::Unexpected),
        })
    }

    /// Moves what it can of `transfer`. Returns its outcome if it has ended.
    fn advance(&mut self, segment: &Segment, transfer: &Transfer) -> Option<Result<(), Fault>> {
        let (ring, capacity) = (self.ring(segment, transfer), segment.layout().transport_ring());
        loop {
            let total = match self.ready(segment, transfer)? {
                Ok(total) => total,
                Err(fault) => return Some(Err(fault)),
            };
            let bytes = total.saturating_sub(self.moved).min(capacity.slot);
            let (shared, own) =
                (ring.payload(self.message, capacity.tier(bytes)), transfer.address.wrapping_add(self.moved));
            let (from, to) = if self.sends { (own, shared) } else { (shared, own) };
            if bytes > 0 {
                // SAFETY: the transfer's memory is valid while it is posted, and `ready` says that the
                // message is ours.
                unsafe { from.copy_to_nonoverlapping(to, bytes) };
            }
            if self.sends {
                ring.header(self.message)
                    .publish(self.message, Stamp { digest: transfer.tag, zero_copy: 0, note: total as u64 });
            } else {
                ring.released().set(self.message + 1);
            }
            segment.wake_watchers();
            (self.message, self.moved) = (self.message + 1, self.moved + bytes);
            if self.moved >= total {
                self.moved = 0;
                return Some(Ok(()));
            }
        }
    }
}

impl ShmTransport {
    /// The transport of the segment's rank. Create only one, since it counts the rings' messages.
    pub fn new(segment: Arc<Segment>) -> Self {
        let ends = (0..4 * segment.ranks())
            .map(|index| RingEnd { sends: index % 2 == 1, ..RingEnd::default() })
            .collect();
        Self { segment, ends, busy: Vec::new() }
    }

    fn post(&mut self, transfer: Transfer, sends: bool) -> Posted {
        let index =
            4 * transfer.peer + 2 * usize::from(transfer.stream == Stream::Collective) + usize::from(sends);
        let end = &mut self.ends[index];
        if end.waiting.is_empty() {
            // A faulty message stays at the head of the ring, for the next poll to report.
            if let Some(Ok(())) = end.advance(&self.segment, &transfer) {
                return Posted::Done;
            }
            self.busy.push(index);
        }
        end.waiting.push_back(transfer);
        Posted::Pending
    }
}

// SAFETY: only its own methods touch a transfer, which it forgets as it reports or abandons it.
unsafe impl Transport for ShmTransport {
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted> {
        Ok(self.post(transfer, true))
    }

    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted> {
        Ok(self.post(transfer, false))
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        let mut moved = false;
        self.busy.retain(|&index| {
            let end = &mut self.ends[index];
            let before = end.message;
            while let Some(&transfer) = end.waiting.front()
                && let Some(outcome) = end.advance(&self.segment, &transfer)
            {
                finished.push(Completion { token: transfer.token, outcome });
                end.waiting.pop_front();
            }
            moved |= end.message != before;
            !end.waiting.is_empty()
        });
        Ok(moved)
    }

    fn rest(&mut self) -> Rest {
        let can_move = self.busy.iter().any(|&index| {
            let end = &mut self.ends[index];
            let transfer = end.waiting[0];
            self.segment.watch(transfer.peer);
            end.ready(&self.segment, &transfer).is_some()
        });
        if can_move { Rest::No } else { Rest::UntilWoken }
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn abandon(&mut self) {
        self.busy.clear();
    }
}
