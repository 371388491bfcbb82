//! The transport interface: tagged messages between ranks.
//!
//! Only the transports that are compiled into oxccl can be used, so this module may change in any release.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::task::Waker;

use crate::{DmaBuf, Error, PciAddress, Result, error};

/// The bits of a [`Transfer::tag`] that may be set.
pub const TAG_MASK: u64 = (1 << 48) - 1;

/// The most bytes in one [`Transfer`]. The core cuts longer buffers up.
pub const MAX_TRANSFER: usize = 2 << 20;

/// A secret that the ranks of one communicator share, and nobody else has.
pub type Key = [u8; 16];

/// One of the independent message streams from one rank to another. None may block another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Stream {
    /// The messages of collectives.
    Collective,
    /// Those of plain sends and receives.
    PointToPoint,
    /// Those of tagged sends and receives. A receive on it may stay posted for ever, and the loss of one peer
    /// must leave the others usable.
    Tagged,
}

impl Stream {
    /// How many streams there are.
    pub const COUNT: usize = 3;
}

/// A send or a receive of host memory, or of [registered device memory](Transport::register_device).
///
/// Receives from a peer on a stream are posted in the order of that peer's sends. Tags look random and
/// are never used twice, and a message goes only to the receive with its tag. So a transport may rely on
/// the order or on the tag, but where ranks disagree it must not deliver into a receive with another tag.
#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// The other rank.
    pub peer: usize,
    /// The stream that carries it.
    pub stream: Stream,
    /// Within [`TAG_MASK`].
    pub tag: u64,
    /// Of any alignment. It may be null if there are no bytes.
    pub address: *mut u8,
    /// From 0 to [`MAX_TRANSFER`]. A receive also takes a shorter message.
    pub bytes: usize,
    /// Comes back in the [`Completion`].
    pub token: u64,
}

// SAFETY: whoever posts a transfer guarantees that its memory is valid on any thread.
unsafe impl Send for Transfer {}

/// The result of posting a transfer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Posted {
    /// It has finished already, and no completion follows.
    Done,
    /// A completion follows.
    Pending,
    /// There is no room now. Poll, and post it again.
    Busy,
}

/// The end of a pending transfer.
#[derive(Clone, Debug)]
pub struct Completion {
    /// From the transfer.
    pub token: u64,
    /// After a failure, the core posts nothing more for that peer and stream.
    pub outcome: Result<(), Fault>,
}

/// Why a transfer failed.
#[derive(Clone, Debug)]
pub enum Fault {
    /// The peer has gone, or cannot be reached. All that it sent before has been delivered.
    Lost(Error),
    /// The peer's next message has another tag, or is too long.
    Unexpected,
}

/// How to wait for a transport that has nothing to do now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rest {
    /// Until [`Transport::wakeup`] is readable or, if there is none, until the transport calls its waker.
    UntilWoken,
    /// It has no way to signal progress: poll it again soon.
    Briefly,
    /// Something has just happened: poll it now.
    No,
}

/// Whether the transfers that are pending with a peer that has gone may still finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delivery {
    /// No: all that the peer sent has been delivered.
    Ended,
    /// They may: the connection is still open, and the transport will notice when it closes.
    InFlight,
    /// The transport cannot tell.
    Unknown,
}

/// Lets a rank that leaves wait until its finished sends have reached their hosts. Any thread may use it,
/// even while another uses the transport.
pub trait Drain: Send + Sync {
    /// Tells the peers that nothing follows the sends that have finished. Later sends fail.
    fn shut_down(&self);

    /// Each peer whose host has not acknowledged everything, and how many bytes are missing.
    fn unacknowledged(&self) -> Vec<(usize, usize)>;
}

/// Moves one rank's messages. No method waits for a peer, and progress is certain only during a call.
///
/// A finished send needs nothing more from its sender, which may then compute for long. After its
/// [`drain`](Self::drain) it may drop the transport, or exit. Small sends should finish without waiting for
/// their receives.
///
/// # Safety
/// A send only reads its transfer's memory, and a receive writes no other. Neither touches it once the
/// transfer has been reported as done, busy or completed, or after [`abandon`](Self::abandon). A completion
/// has the token of a pending transfer, and comes once.
pub unsafe trait Transport: Send {
    /// # Safety
    /// The memory stays valid and unchanged until the transfer has finished or been abandoned.
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted>;

    /// Like [`send`](Self::send), when another send to that peer on that stream follows at once. The two may
    /// leave together.
    ///
    /// # Safety
    /// As for [`send`](Self::send).
    unsafe fn send_more(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: the caller guarantees it.
        unsafe { self.send(transfer) }
    }

    /// # Safety
    /// The memory stays valid and untouched until the transfer has finished or been abandoned.
    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted>;

    /// Moves what it can, and appends the transfers that have finished, in any order. Returns whether
    /// any byte moved.
    ///
    /// The loss of one peer is the [`Fault`] of a completion. An error, here or from a post, ends the communicator.
    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool>;

    /// Appends the peers whose next message on [`Stream::Tagged`] has begun to arrive, and has no receive. If this
    /// has been called since the last [`rest`](Self::rest), such a message also ends the next one.
    ///
    /// It returns false if the transport cannot tell. The core then keeps a receive posted for every peer.
    fn probe(&mut self, _peers: &mut Vec<usize>) -> Result<bool> {
        Ok(false)
    }

    /// Prepares for a sleep, after a poll that moved nothing.
    fn rest(&mut self) -> Rest;

    /// Always the same descriptor, if there is one. See [`Rest::UntilWoken`].
    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Called once, before the first transfer. A transport that has no descriptor may call `waker` from any thread.
    fn set_waker(&mut self, _waker: Waker) {}

    /// Says that many transfers will use this memory, so that it can be registered once. After an error, they still
    /// work.
    ///
    /// # Safety
    /// The memory stays valid until it has been deregistered, or the transport has been abandoned or dropped.
    unsafe fn register(&mut self, _address: *mut u8, _bytes: usize) -> Result<()> {
        Ok(())
    }

    /// Undoes one registration of this memory, even one that failed. Pending transfers go on.
    fn deregister(&mut self, _address: *mut u8, _bytes: usize) {}

    /// Whether it is worth trying to [register memory](Self::register_device) of a device at that place.
    fn reaches_device(&self, _place: Option<PciAddress>) -> bool {
        false
    }

    /// Lets transfers use device memory. It fails unless the NIC reads `proof`, which the device has put at its start.
    /// What a receive has written is visible to the device once the receive has finished.
    ///
    /// # Safety
    /// As for [`register`](Self::register), and no transfer is using the memory when it is deregistered.
    unsafe fn register_device(&mut self, _memory: &DmaBuf, _proof: &[u8]) -> Result<()> {
        Err(error!(System, "this transport takes only host memory"))
    }

    /// What may become of the pending transfers with `peer`, which is known to have gone. It follows a poll.
    fn delivery(&mut self, _peer: usize, _stream: Stream) -> Result<Delivery> {
        Ok(Delivery::Unknown)
    }

    /// `None` if a finished send has left this host for good.
    fn drain(&self) -> Option<Arc<dyn Drain>> {
        None
    }

    /// Gives up every transfer, whatever the peers are doing. Afterwards nothing touches their memory,
    /// and the transport is only dropped.
    fn abandon(&mut self);
}

/// Where a rank runs within its host, by which it gets a NIC.
#[derive(Clone, Debug, Default)]
pub struct Locality {
    /// Those that it may run on, a bit each.
    pub cpus: Vec<u64>,
    /// Its GPU, if that is known.
    pub device: Option<PciAddress>,
}

/// A transport that does not know its peers yet.
pub trait Endpoint: Send {
    /// One line for the log, such as the interface that was chosen.
    fn describe(&self) -> String;

    /// What peers need to reach this rank: at most [`MAX_ADDRESS`] bytes.
    fn address(&self) -> Vec<u8>;

    /// Fails within seconds unless this endpoint reaches these ranks, at these addresses. If it succeeds by giving up a
    /// path, it returns why, and has a new address.
    fn prove(&mut self, _peers: &[(usize, &[u8])]) -> Result<Option<Error>> {
        Ok(None)
    }

    /// Every rank calls this at about the same time, with all ranks' addresses in rank order. It may wait
    /// for them. A transport that strangers can reach must refuse those who lack `key`.
    fn connect(self: Box<Self>, rank: usize, addresses: &[&[u8]], key: Key) -> Result<Box<dyn Transport>>;
}

/// The longest [`Endpoint::address`].
pub const MAX_ADDRESS: usize = 191;
