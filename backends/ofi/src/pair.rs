//! Ordered messages between two endpoints, for callers that have connections and no ranks, such as NCCL's net
//! plugin.
//!
//! Each end has an endpoint to itself, since closing an endpoint is the only way to stop its transfers. So
//! one pair can be abandoned while others carry on, and none can block another.

use oxccl_backend::transport::{Endpoint, Fault, Key, MAX_TRANSFER, Posted, Stream, TAG_MASK, Transfer};
use oxccl_backend::{Result, error};

use crate::endpoint::refusal;
use crate::library::Library;
use crate::peers::{Peers, Tags};
use crate::process_guard::ProcessGuard;
use crate::quirks::Quirks;
use crate::resources::Resources;
use crate::selection::{best_nics, uses_sockets};
use crate::slots::Direction;
use crate::transport::OfiTransport;
use crate::{OfiEndpoint, Options};

/// What the best provider runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Nic {
    /// The kernel's sockets, at any [`Options::address`].
    Sockets,
    /// A device of that name.
    Named(String),
}

impl Nic {
    /// The NICs that `options` allow, in the order of [`Options::local_rank`]. There is at least one.
    pub fn all(options: &Options) -> Result<Vec<Self>> {
        let _guard = ProcessGuard::new();
        let library = Library::get()?;
        let infos = library.infos(None)?.list();
        let best = best_nics(&infos, options).map_err(|reason| refusal(library, &reason))?;
        if uses_sockets(best[0]) {
            return Ok(vec![Self::Sockets]);
        }
        Ok(best.iter().map(|info| Self::Named(info.nic.clone())).collect())
    }
}

/// An end of a pair that does not know the other yet.
pub struct PairEndpoint(OfiEndpoint);

impl PairEndpoint {
    /// Has room for `depth` pending sends and as many receives, if the provider does.
    pub fn open(options: &Options, depth: usize) -> Result<Self> {
        // There is one stream, and nobody sleeps.
        let quirks =
            |provider: &str| Quirks { wakes: false, endpoint_per_stream: false, ..Quirks::of(provider) };
        OfiEndpoint::open_with(options, quirks, depth).map(Self)
    }

    /// One line for the log, with the provider and the NIC.
    pub fn describe(&self) -> String {
        self.0.describe()
    }

    /// What the other end needs: at most [`MAX_ADDRESS`](oxccl_backend::transport::MAX_ADDRESS) bytes.
    pub fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    /// The most bytes in one message.
    pub fn longest_message(&self) -> usize {
        longest_message(&self.0.owner)
    }

    /// Both ends call this with the same key.
    pub fn connect(self, address: &[u8], key: Key) -> Result<Pair> {
        let (own, mut owner) = (self.describe(), self.0.owner);
        let mut peers = Peers::decode(owner.domain.wire_format, 1, &[address])
            .map_err(|_| error!(Mismatch, "the peer uses another provider or address family than {own}"))?;
        owner.retain_local_peers(&[address]).map_err(|_| error!(RankLost, "the peer has left"))?;
        peers.resolve(0, &owner.ports, 0).map_err(|_| error!(System, "{own}, refuses the peer's address"))?;
        Ok(Pair { transport: OfiTransport::new(owner, peers, Tags::new(key), None), posted: [0; 2] })
    }
}

fn longest_message(resources: &Resources) -> usize {
    if resources.quirks.copies_everything { MAX_TRANSFER } else { resources.domain.longest_message }
}

/// One end of a connection. Its nth receive takes the other end's nth send.
///
/// No method waits, and only a call makes progress. After an error it is only dropped. Once it has been
/// dropped, nothing touches the memory of any transfer.
pub struct Pair {
    transport: OfiTransport,
    /// The number of sends, and of receives, so far.
    posted: [u64; 2],
}

impl Pair {
    /// Starts a send. Returns false if there is no room now: poll, and try again.
    ///
    /// # Safety
    /// The memory stays valid and unchanged until the send has finished, or the pair is dropped.
    pub unsafe fn send(&mut self, address: *mut u8, bytes: usize, token: u64) -> Result<bool> {
        let longest = longest_message(&self.transport.owner);
        if bytes > longest {
            return Err(error!(
                InvalidUsage,
                "a message has {bytes} bytes, and the provider carries {longest}"
            ));
        }
        // SAFETY: guaranteed by the caller.
        unsafe { self.post(Direction::Send, address, bytes, token) }
    }

    /// Starts a receive, which also takes a shorter message. Returns false as [`Pair::send`] does.
    ///
    /// # Safety
    /// The memory stays valid and untouched until the receive has finished, or the pair is dropped.
    pub unsafe fn receive(&mut self, address: *mut u8, bytes: usize, token: u64) -> Result<bool> {
        let bytes = bytes.min(longest_message(&self.transport.owner));
        // SAFETY: guaranteed by the caller.
        unsafe { self.post(Direction::Receive, address, bytes, token) }
    }

    /// # Safety
    /// As for [`Pair::send`] or [`Pair::receive`].
    unsafe fn post(
        &mut self,
        direction: Direction,
        address: *mut u8,
        bytes: usize,
        token: u64,
    ) -> Result<bool> {
        let count = &mut self.posted[direction as usize];
        let transfer =
            Transfer { peer: 0, stream: Stream::Collective, tag: *count & TAG_MASK, address, bytes, token };
        // SAFETY: guaranteed by the caller.
        let is_pending = unsafe { self.transport.post(transfer, direction) }? == Posted::Pending;
        *count += u64::from(is_pending);
        Ok(is_pending)
    }

    /// Moves what it can, and reports the token of each transfer that has finished, in any order. With
    /// that of a receive comes the length of its message.
    pub fn poll(&mut self, mut finished: impl FnMut(u64, usize)) -> Result<()> {
        let mut fault = None;
        self.transport.collect(|completion, bytes| match completion.outcome {
            Ok(()) => finished(completion.token, bytes),
            Err(cause) => _ = fault.get_or_insert(cause),
        })?;
        match fault {
            None => Ok(()),
            Some(Fault::Lost(cause)) => Err(cause),
            Some(Fault::Unexpected) => Err(error!(Mismatch, "a message is longer than its receive")),
        }
    }

    /// Whether a send is pending that the other end may have received already.
    pub fn awaits_acknowledgement(&self) -> bool {
        self.transport.awaits_acknowledgement(0, Stream::Collective)
    }

    /// Says that many transfers will use this memory, so that it can be registered once.
    ///
    /// # Safety
    /// The memory stays valid until it is deregistered, or the pair is dropped.
    pub unsafe fn register(&mut self, address: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.transport.owner.register(address, bytes) }
    }

    /// Undoes one [`Pair::register`] with these arguments.
    ///
    /// # Safety
    /// No pending transfer uses the memory.
    pub unsafe fn deregister(&mut self, address: *mut u8, bytes: usize) {
        self.transport.owner.registry.forget(address.addr()..address.addr() + bytes);
    }
}
