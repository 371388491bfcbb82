//! The two ways out of a rank whose communicator spans hosts: shared memory, and the network.

use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::config::backends::shm::ShmTransport;
use oxccl_backend::transport::{Completion, Delivery, Posted, Rest, Stream, Transfer, Transport};
use oxccl_backend::{DmaBuf, PciAddress, Result};

use super::Progress;
use super::slow_links::SlowLinks;
use crate::config::log::{Level, log};
use crate::control::Control;
use crate::plan::Topology;

pub(crate) struct Router {
    pub topology: Arc<Topology>,
    pub control: Arc<Control>,
    host: usize,
    /// Before `local`, which keeps the segment that its transfers may use.
    remote: Box<dyn Transport>,
    local: ShmTransport,
    /// When it was first noticed that the network has moved nothing since.
    quiet_since: Option<Instant>,
    slow_links: Option<Box<SlowLinks>>,
    /// Of the last poll.
    pub finished: Vec<Completion>,
}

impl Router {
    pub fn new(
        rank: usize,
        topology: Arc<Topology>,
        control: Arc<Control>,
        local: ShmTransport,
        mut remote: Box<dyn Transport>,
        slow_link: Option<Duration>,
    ) -> Self {
        remote.set_waker(control.waker());
        Self {
            host: topology.hosts.place(rank).0,
            slow_links: slow_link.map(|limit| Box::new(SlowLinks::new(rank, topology.flat.count(), limit))),
            topology,
            control,
            local,
            remote,
            quiet_since: None,
            finished: Vec::new(),
        }
    }

    /// The ranks of this host, in the order of the segment.
    pub fn neighbours(&self) -> &[usize] {
        self.topology.hosts.members(self.host)
    }

    /// # Safety
    /// As for [`Transport::send`] or [`Transport::receive`].
    pub unsafe fn post(&mut self, transfer: Transfer, sends: bool) -> Result<Posted> {
        let (transport, peer, slow_links): (&mut dyn Transport, _, _) =
            match self.topology.hosts.place(transfer.peer) {
                (host, index) if host == self.host => (&mut self.local, index, None),
                _ => (&mut *self.remote, transfer.peer, self.slow_links.as_mut()),
            };
        let transfer = Transfer { peer, ..transfer };
        // SAFETY: by this function's own condition.
        let posted = unsafe { if sends { transport.send(transfer)? } else { transport.receive(transfer)? } };
        if let Some(slow_links) = slow_links {
            slow_links.post(transfer, sends, &posted);
        }
        Ok(posted)
    }

    /// Like [`post`](Self::post), for a send to another host that another follows at once.
    ///
    /// # Safety
    /// As for [`Transport::send`].
    pub unsafe fn send_more(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: the caller guarantees it.
        unsafe { self.remote.send_more(transfer) }
    }

    /// See [`Transport::probe`].
    pub fn probe(&mut self, peers: &mut Vec<usize>) -> Result<bool> {
        self.remote.probe(peers)
    }

    /// Lets the network use this memory with no copy, if it can.
    ///
    /// # Safety
    /// The memory stays valid until it has been deregistered, or the router is dropped.
    pub unsafe fn register(&mut self, address: *mut u8, bytes: usize) {
        // SAFETY: by this function's own condition.
        if let Err(cause) = unsafe { self.remote.register(address, bytes) } {
            log!(Level::Info, "{bytes} bytes are copied on their way to the network: {cause}");
        }
    }

    /// See [`Transport::reaches_device`].
    pub fn reaches_device(&self, place: Option<PciAddress>) -> bool {
        self.remote.reaches_device(place)
    }

    /// # Safety
    /// As for [`Transport::register_device`], and only transfers with other hosts use the memory.
    pub unsafe fn register_device(&mut self, memory: &DmaBuf, proof: &[u8]) -> Result<()> {
        // SAFETY: by this function's own condition.
        unsafe { self.remote.register_device(memory, proof) }
    }

    pub fn deregister(&mut self, address: *mut u8, bytes: usize) {
        self.remote.deregister(address, bytes);
    }

    pub fn poll(&mut self) -> Result<Progress> {
        let mut moved = self.local.poll(&mut self.finished)?;
        if let Some(slow_links) = &mut self.slow_links {
            slow_links.before_poll();
        }
        if self.remote.poll(&mut self.finished)? {
            (moved, self.quiet_since) = (true, None);
        }
        if let Some(slow_links) = &mut self.slow_links {
            slow_links.after_poll(&self.finished);
        }
        Ok(if moved || !self.finished.is_empty() { Progress::Moved } else { Progress::Blocked })
    }

    /// For how long, at least, no byte has crossed the network.
    pub fn quiet_for(&mut self) -> Duration {
        self.quiet_since.get_or_insert_with(Instant::now).elapsed()
    }

    /// What may become of the pending transfers with `peer`, which is known to have gone.
    pub fn delivery(&mut self, peer: usize, stream: Stream) -> Result<Delivery> {
        // This rank may have been suspended since its last poll.
        self.poll()?;
        match self.topology.hosts.place(peer) {
            _ if !self.finished.is_empty() => Ok(Delivery::InFlight),
            (host, _) if host == self.host => Ok(Delivery::Ended),
            _ => self.remote.delivery(peer, stream),
        }
    }

    /// Arranges for the notifier to ring when either transport has work.
    pub fn rest(&mut self) -> Result<Progress> {
        Ok(match (self.local.rest(), self.remote.rest()) {
            (Rest::No, _) | (_, Rest::No) => Progress::Moved,
            // A long sleep would look like a starved thread.
            _ if self.slow_links.as_ref().is_some_and(|slow_links| slow_links.is_timing()) => {
                Progress::NeedsPolling
            }
            (_, Rest::UntilWoken) => {
                self.remote.wakeup().map_or(Ok(()), |wakeup| self.control.set_alarm(wakeup))?;
                Progress::Blocked
            }
            _ => Progress::NeedsPolling,
        })
    }

    pub fn abandon(&mut self) {
        self.local.abandon();
        self.remote.abandon();
    }
}
