//! One rank's lanes, behind the transport interface.

use std::ffi::c_int;
use std::os::fd::BorrowedFd;

use mpi::Rank;
use oxccl_backend::Result;
use oxccl_backend::transport::{Completion, Posted, Rest, Stream, Transfer, Transport};

use crate::group::Group;
use crate::lane::{Lane, Route};
use crate::parcel::{Envelope, Spares};

/// One for each stream.
pub(crate) const TAGS_PER_MAILBOX: i64 = 2;

/// Where a rank receives: an MPI process, and tags that it uses for nothing else.
#[derive(Clone, Copy)]
pub(crate) struct Mailbox {
    pub process: Rank,
    pub first_tag: c_int,
}

impl Mailbox {
    fn envelope(self, stream: Stream) -> Envelope {
        Envelope { process: self.process, tag: self.first_tag + stream as c_int }
    }
}

pub(crate) struct MpiTransport {
    group: Group,
    first_tag: c_int,
    /// By rank, with the processes as the group numbers them.
    peers: Vec<Mailbox>,
    /// Only lanes with transfers, so that a silent peer costs a poll nothing.
    busy: Vec<(Route, Lane)>,
    idle: Vec<Lane>,
    spares: Spares,
}

impl MpiTransport {
    pub fn new(group: Group, first_tag: c_int, peers: Vec<Mailbox>) -> Self {
        Self { group, first_tag, peers, busy: Vec::new(), idle: Vec::new(), spares: Spares::default() }
    }

    fn lane(&mut self, route: Route) -> usize {
        self.busy.iter().position(|(other, _)| *other == route).unwrap_or_else(|| {
            self.busy.push((route, self.idle.pop().unwrap_or_default()));
            self.busy.len() - 1
        })
    }
}

// SAFETY: a transfer is reported once, when neither MPI nor its lane has its memory any more.
unsafe impl Transport for MpiTransport {
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted> {
        let index = self.lane(Route::To(self.peers[transfer.peer].envelope(transfer.stream)));
        let (route, lane) = &mut self.busy[index];
        // SAFETY: the conditions are the same, since `abandon` drops the lanes.
        unsafe { lane.push(transfer) };
        lane.start(self.group, *route, &mut self.spares).map(|_| Posted::Pending)
    }

    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted> {
        let sender = Mailbox { first_tag: self.first_tag, ..self.peers[transfer.peer] };
        let index = self.lane(Route::From(sender.envelope(transfer.stream)));
        // SAFETY: as in `send`.
        unsafe { self.busy[index].1.push(transfer) };
        Ok(Posted::Pending)
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        let mut moved = false;
        for (route, lane) in &mut self.busy {
            moved |= lane.start(self.group, *route, &mut self.spares)?;
            while let Some(completion) = lane.finish(*route, &mut self.spares)? {
                finished.push(completion);
                moved = true;
            }
        }
        self.idle.extend(self.busy.extract_if(.., |(_, lane)| lane.is_idle()).map(|(_, lane)| lane));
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
