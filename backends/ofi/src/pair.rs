//! Ordered messages between two ends, for callers that have connections and no ranks, such as NCCL's net plugin.
//!
//! A process's pairs on one NIC share its endpoints. One pair can be dropped while the others carry on.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use oxccl_backend::transport::{Delivery, Endpoint, Fault, Stream, Transfer};
use oxccl_backend::{DmaBuf, Result, error};

use crate::channel::Channel;
use crate::fabric::ProcessGuard;
use crate::peer::{Finished, NO_RANK};
use crate::selection::{Card, candidates, uses_sockets};
use crate::{OfiEndpoint, Options};

/// What the best provider runs on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Nic {
    /// The kernel's sockets, at any [`Options::address`].
    Sockets,
    /// A device.
    Named {
        /// As [`Options::nics`] takes it.
        name: String,
        /// Its folder in sysfs.
        folder: PathBuf,
        /// Its speed, if the driver says.
        gigabits: Option<u32>,
    },
}

impl Nic {
    /// The NICs that `options` allow. There is at least one.
    pub fn all(options: &Options) -> Result<Vec<Self>> {
        let _guard = ProcessGuard::new();
        let best = candidates(options)?;
        if uses_sockets(&best[0]) {
            return Ok(vec![Self::Sockets]);
        }
        let named = |Card { name, folder, gigabits, .. }| Self::Named { name, folder, gigabits };
        Ok(best.iter().map(|info| named(Card::read(&info.nic))).collect())
    }
}

/// An end of a pair that does not know the other yet.
pub struct PairEndpoint(OfiEndpoint);

impl PairEndpoint {
    /// It takes the first NIC that `options` give.
    pub fn open(options: &Options) -> Result<Self> {
        let mut endpoint = OfiEndpoint::open(options)?;
        endpoint.rails.truncate(1);
        Ok(Self(endpoint))
    }

    /// One line for the log, with the provider and the NIC.
    pub fn describe(&self) -> String {
        self.0.describe()
    }

    /// Whether its provider has `FI_HMEM`.
    pub fn takes_device_memory(&self) -> bool {
        self.0.rails[0].takes_device_memory()
    }

    /// Fails unless the NIC can register this memory, and reads `proof` at its start.
    pub fn prove_device(&self, memory: &DmaBuf, proof: &[u8]) -> Result<()> {
        let channel = &self.0.rails[0];
        // SAFETY: only the NIC reads the memory, which its descriptor keeps.
        unsafe { channel.register_device(memory, proof) }
            .map(|()| channel.deregister(memory.address, memory.bytes))
    }

    /// What the other end needs: at most [`MAX_ADDRESS`](oxccl_backend::transport::MAX_ADDRESS) bytes. Whoever has it
    /// can send to this end.
    pub fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    /// Takes the other end's address.
    pub fn connect(mut self, address: &[u8]) -> Result<Pair> {
        let Some(remotes) = self.0.decode(address) else {
            return Err(error!(
                Mismatch,
                "the peer uses another provider or address family than {}",
                self.describe()
            ));
        };
        let channel = self.0.rails.remove(0);
        channel.connect(NO_RANK, vec![Some(remotes[0])]);
        Ok(Pair(channel))
    }
}

/// One end of a connection. Its nth receive takes the other end's nth send.
///
/// No method waits. After an error it is only dropped. Once it has been dropped, nothing touches the memory of any
/// transfer.
pub struct Pair(Channel);

impl Pair {
    /// The most bytes in one message.
    pub const LONGEST_MESSAGE: usize = 1 << 30;

    /// How long a NIC may take to carry its first message.
    pub const PROOF_TIME: Duration = crate::endpoint::PROOF_TIME;

    /// Starts a send.
    ///
    /// # Safety
    /// The memory stays valid and unchanged until the send has finished, or the pair is dropped.
    pub unsafe fn send(&mut self, address: *mut u8, bytes: usize, token: u64) -> Result<()> {
        if bytes > Self::LONGEST_MESSAGE {
            return Err(error!(
                InvalidUsage,
                "a message has {bytes} bytes, and may have {}",
                Self::LONGEST_MESSAGE
            ));
        }
        // SAFETY: guaranteed by the caller.
        unsafe { self.0.post(transfer(address, bytes, token), true) };
        Ok(())
    }

    /// Starts a receive, which also takes a shorter message.
    ///
    /// # Safety
    /// The memory stays valid and untouched until the receive has finished, or the pair is dropped.
    pub unsafe fn receive(&mut self, address: *mut u8, bytes: usize, token: u64) {
        // SAFETY: guaranteed by the caller.
        unsafe { self.0.post(transfer(address, bytes, token), false) }
    }

    /// Moves what it can, and reports the token of each transfer that has finished, in any order. With
    /// that of a receive comes the length of its message.
    pub fn poll(&mut self, mut finished: impl FnMut(u64, usize)) -> Result<()> {
        let mut fault = None;
        self.0.poll(|Finished { completion, bytes }| match completion.outcome {
            Ok(()) => finished(completion.token, bytes),
            Err(cause) => _ = fault.get_or_insert(cause),
        })?;
        match fault {
            None => Ok(()),
            Some(Fault::Lost(cause)) => Err(error!(
                RankLost,
                "the peer has died or closed, or the network has failed: {}",
                cause.message()
            )),
            Some(Fault::Unexpected) => Err(error!(Mismatch, "a message is longer than its receive")),
        }
    }

    /// The NIC's name.
    pub fn nic(&self) -> &str {
        &self.0.node.location
    }

    /// Whether a pending transfer may still finish, if the other end has closed.
    pub fn may_finish(&self) -> bool {
        self.0.delivery(NO_RANK) != Delivery::Ended
    }

    /// Waits, for up to `patience`, until the other end's process has all the finished sends. A socket that closes
    /// sooner can lose them.
    pub fn flush(&self, patience: Duration) {
        if self.0.node.lock().fabric.quirks().is_tcp {
            self.0.say_goodbye(true);
            let _ = self.0.await_goodbyes(Instant::now() + patience);
        }
    }

    /// Lets long messages be written from and to this memory with no copy.
    ///
    /// # Safety
    /// The memory stays valid until it is deregistered and its transfers have finished, or the pair is dropped.
    pub unsafe fn register(&mut self, address: *mut u8, bytes: usize) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.0.register(address, bytes) }
    }

    /// Lets messages use device memory. What a receive has written is visible to the device once it has finished.
    ///
    /// # Safety
    /// The memory stays valid until the pair is dropped, or until it is deregistered, when no transfer is using it.
    pub unsafe fn register_device(&mut self, memory: &DmaBuf) -> Result<()> {
        // SAFETY: guaranteed by the caller.
        unsafe { self.0.register_device(memory, &[]) }
    }

    /// Whether the range lies in registered device memory.
    pub fn is_on_device(&self, address: *mut u8, bytes: usize) -> bool {
        self.0.is_on_device(address, bytes)
    }

    /// Undoes one registration of this memory.
    pub fn deregister(&mut self, address: *mut u8, bytes: usize) {
        self.0.deregister(address, bytes);
    }
}

fn transfer(address: *mut u8, bytes: usize, token: u64) -> Transfer {
    Transfer { peer: NO_RANK as usize, stream: Stream::Collective, tag: 0, address, bytes, token }
}
