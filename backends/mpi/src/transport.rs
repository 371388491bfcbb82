//! The [`Transport`] over MPI: a queue of transfers for each peer, stream and direction.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use mpi::Rank;
use oxccl_backend::Result;
use oxccl_backend::transport::{Completion, Posted, Rest, Stream, Transfer, Transport};

use crate::group::Group;
use crate::message::{BufferPool, Envelope};
use crate::queue::{FlowControl, Route, TransferQueue};

/// One tag for each stream.
pub(crate) const TAGS_PER_RANK: i64 = Stream::COUNT as i64;

/// Where a rank receives: an MPI process, and tags that it uses for nothing else.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub process: Rank,
    pub first_tag: c_int,
}

impl Address {
    fn envelope(self, stream: Stream) -> Envelope {
        Envelope { process: self.process, tag: self.first_tag + stream as c_int }
    }
}

pub(crate) struct MpiTransport {
    group: Group,
    first_tag: c_int,
    /// Each rank's address, with the processes numbered as in the group.
    peers: Vec<Address>,
    /// Only the queues that have transfers, so that a poll spends nothing on an idle peer.
    busy: Vec<(Route, TransferQueue)>,
    idle: Vec<TransferQueue>,
    pool: BufferPool,
    /// By peer.
    flows: Vec<[FlowControl; Stream::COUNT]>,
}

impl MpiTransport {
    pub fn new(group: Group, first_tag: c_int, peers: Vec<Address>) -> Self {
        let flows = peers.iter().map(|_| Default::default()).collect();
        Self {
            group,
            first_tag,
            peers,
            busy: Vec::new(),
            idle: Vec::new(),
            pool: BufferPool::default(),
            flows,
        }
    }

    fn queue(&mut self, route: Route) -> usize {
        self.busy.iter().position(|(other, _)| *other == route).unwrap_or_else(|| {
            self.busy.push((route, self.idle.pop().unwrap_or_default()));
            self.busy.len() - 1
        })
    }
}

// SAFETY: a transfer is reported once, when neither MPI nor its queue uses its memory any more.
unsafe impl Transport for MpiTransport {
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted> {
        let index = self.queue(Route::To(self.peers[transfer.peer].envelope(transfer.stream)));
        let (route, queue) = &mut self.busy[index];
        // SAFETY: the caller's contract is that of `push`, since `abandon` drops the queues.
        unsafe { queue.push(transfer) };
        queue.start(self.group, *route, &mut self.pool, &mut self.flows).map(|_| Posted::Pending)
    }

    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted> {
        let sender = Address { first_tag: self.first_tag, ..self.peers[transfer.peer] };
        let index = self.queue(Route::From(sender.envelope(transfer.stream)));
        // SAFETY: as in `send`.
        unsafe { self.busy[index].1.push(transfer) };
        Ok(Posted::Pending)
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        let mut moved = false;
        for (route, queue) in &mut self.busy {
            moved |= queue.start(self.group, *route, &mut self.pool, &mut self.flows)?;
            while let Some(completion) = queue.finish(*route, &mut self.pool)? {
                finished.push(completion);
                moved = true;
            }
        }
        self.idle.extend(self.busy.extract_if(.., |(_, queue)| queue.is_idle()).map(|(_, queue)| queue));
        Ok(moved)
    }

    fn rest(&mut self) -> Rest {
        Rest::Briefly
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    fn abandon(&mut self) {
        self.busy.clear();
    }
}
