//! A node's channels, and the dispatch of the provider's events to their peers.

use std::mem;
use std::task::Waker;

use oxccl_backend::{DmaBuf, Error, Result};

use crate::fabric::{Event, Fabric, MemoryId};
use crate::peer::{Context, Header, Local, NO_RANK, Owner, Peer, Remote, Signals};
use crate::sorted_map::SortedMap;

/// One rank of one communicator.
#[derive(Default)]
pub struct ChannelState {
    pub local: Local,
    /// By rank. It is empty until the channel has been connected.
    pub remotes: Vec<Option<Remote>>,
    /// By rank: those that have been used.
    pub peers: SortedMap<Box<Peer>>,
    pub waker: Option<Waker>,
    pub is_resting: bool,
}

pub struct State {
    pub fabric: Fabric<Owner>,
    pub channels: SortedMap<Box<ChannelState>>,
    signals: Signals,
    /// The channel and the rank of each peer that waits for the provider.
    backlog: Vec<(u64, u32)>,
    pub released: Vec<MemoryId>,
    must_stop_writes: bool,
    /// Once the completion queue cannot be read, nothing can be trusted.
    failure: Option<Error>,
    pub service: super::service::Status,
}

impl State {
    pub fn new(fabric: Fabric<Owner>) -> Self {
        let (channels, signals, backlog, released, service) = Default::default();
        Self { fabric, channels, signals, backlog, released, must_stop_writes: false, failure: None, service }
    }

    /// Lets `act` change a peer, which then posts what it can. Call [`conclude`](Self::conclude) before unlocking.
    #[inline]
    pub fn with_peer(&mut self, channel: u64, rank: u32, act: impl FnOnce(&mut Peer, &mut Context<'_>)) {
        self.visit(channel, rank, |peer, context| {
            act(peer, context);
            peer.advance(context);
        });
    }

    #[inline]
    fn visit(&mut self, id: u64, rank: u32, act: impl FnOnce(&mut Peer, &mut Context<'_>)) {
        let mut act = Some(act);
        self.visit_dyn(id, rank, &mut |peer, context| {
            act.take().into_iter().for_each(|act| act(peer, context))
        });
    }

    fn visit_dyn(&mut self, id: u64, rank: u32, act: &mut dyn FnMut(&mut Peer, &mut Context<'_>)) {
        let Some(channel) = self.channels.get(id) else { return };
        let peer = channel.peers.get_or_insert_with(rank.into(), || Box::new(Peer::new(rank)));
        if peer.remote().is_none() {
            let index = if rank == NO_RANK { 0 } else { rank as usize };
            *peer.remote() = channel.remotes.get(index).copied().flatten();
        }
        let mut context = Context {
            fabric: &mut self.fabric,
            signals: &mut self.signals,
            local: &mut channel.local,
            released: &mut self.released,
            must_stop_writes: false,
            is_backlogged: false,
        };
        act(peer, &mut context);
        self.must_stop_writes |= context.must_stop_writes;
        if context.is_backlogged && !mem::replace(&mut peer.is_listed, true) {
            self.backlog.push((id, rank));
        }
        if channel.is_resting && !channel.local.finished.is_empty() {
            channel.is_resting = false;
            channel.waker.iter().for_each(Waker::wake_by_ref);
        }
    }

    /// The channel and the rank of every peer, or of those of one channel.
    pub fn peers(&mut self, only: Option<u64>) -> Vec<(u64, u32)> {
        let mut all = Vec::new();
        for channel in self.channels.values().filter(|channel| only.is_none_or(|id| id == channel.local.id)) {
            all.extend(channel.peers.values().map(|peer| (channel.local.id, peer.rank())));
        }
        all
    }

    /// Makes progress for every channel. Returns whether the provider had anything to report.
    pub fn progress(&mut self) -> Result<bool> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        }
        self.fabric.poll().inspect_err(|error| self.failure = Some(error.clone()))?;
        let has_events = !self.fabric.events.is_empty();
        while let Some(event) = self.fabric.events.pop_front() {
            self.dispatch(event, true);
        }
        if !self.backlog.is_empty() {
            if !has_events {
                self.fabric.poll_connections();
            }
            // A peer that is still refused goes to the end.
            let waiting = self.backlog.len();
            for index in 0..waiting {
                let (channel, rank) = self.backlog[index];
                self.with_peer(channel, rank, |peer, _| peer.is_listed = false);
            }
            self.backlog.drain(..waiting);
        }
        self.conclude();
        Ok(has_events)
    }

    pub fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    fn dispatch(&mut self, event: Event<Owner>, advances: bool) {
        let on = |state: &mut Self, (channel, rank), act: &mut dyn FnMut(&mut Peer, &mut Context<'_>)| {
            if advances { state.with_peer(channel, rank, act) } else { state.visit_dyn(channel, rank, act) }
        };
        match event {
            Event::Received { buffer, bytes } => {
                // SAFETY: the message is not used after the buffer has been posted again.
                if let Some((header, data)) = Header::parse(unsafe { self.fabric.message(buffer, bytes) }) {
                    on(self, (header.channel, header.rank), &mut |peer, context| {
                        peer.hear(header, data, context)
                    });
                }
                self.fabric.repost(buffer);
            }
            Event::Finished(Owner { channel, rank, operation }, outcome) => {
                on(self, (channel, rank), &mut |peer, context| peer.settle(operation, outcome, context));
            }
            Event::Written(signal) => {
                if let Some(&mut sender) = self.signals.expected.get(signal.into()) {
                    on(self, sender, &mut |peer, context| peer.hear_signal(signal, context));
                }
            }
            Event::Lost(port, code) => {
                for each in self.peers(None) {
                    on(self, each, &mut |peer, context| peer.lose(port, code, context));
                }
            }
        }
    }

    /// See [`Fabric::register_device`].
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn register_device(&mut self, memory: &DmaBuf, proof: &[u8]) -> Result<MemoryId> {
        // SAFETY: guaranteed by the caller.
        let outcome = unsafe { self.fabric.register_device(memory, proof) };
        self.conclude();
        outcome
    }

    /// Makes sure that the NIC has finished with the memory of every transfer that has ended.
    #[inline]
    pub fn conclude(&mut self) {
        // The peers have to learn of a stop that the fabric has made by itself.
        while self.must_stop_writes | mem::take(&mut self.fabric.has_stopped_writes) {
            self.stop_writes();
        }
        while let Some(memory) = self.released.pop() {
            self.fabric.memory.release(memory);
        }
    }

    /// The other transfers that were being written, on any channel, go on in segments.
    #[cold]
    fn stop_writes(&mut self) {
        if let Err(error) = self.fabric.stop_writes() {
            self.failure = Some(error);
        }
        // No peer starts a write until all have given up the old ones.
        while let Some(event) = self.fabric.events.pop_front() {
            self.dispatch(event, false);
        }
        let peers = self.peers(None);
        peers.iter().for_each(|&(channel, rank)| self.visit(channel, rank, Peer::forget_writes));
        self.must_stop_writes = false;
        peers.iter().for_each(|&(channel, rank)| self.with_peer(channel, rank, |_, _| ()));
    }
}
