//! One rank's use of a node.

use std::sync::Arc;
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use oxccl_backend::transport::{Delivery, Rest, Transfer};
use oxccl_backend::{DmaBuf, Result};

use crate::node::{ChannelState, Node, State};
use crate::peer::{Finished, Local, NO_RANK, Peer, Remote};

pub struct Channel {
    pub node: Arc<Node>,
    id: u64,
}

impl Channel {
    /// Messages for `id`, a random number, are kept from now on.
    pub fn new(node: Arc<Node>, id: u64) -> Self {
        let new =
            || Box::new(ChannelState { local: Local { id, ..Local::default() }, ..ChannelState::default() });
        node.lock().channels.get_or_insert_with(id, new);
        Self { node, id }
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    fn own<'a>(&self, state: &'a mut State) -> &'a mut ChannelState {
        state.channels.get(self.id).expect("a channel stays until it is dropped")
    }

    /// With [`NO_RANK`] there is one remote, which has that rank too.
    pub fn connect(&self, rank: u32, remotes: Vec<Option<Remote>>) {
        let mut state = self.node.lock();
        let channel = self.own(&mut state);
        (channel.local.rank, channel.remotes) = (rank, remotes);
    }

    /// # Safety
    /// The memory stays valid and is left alone until the transfer has finished, or [`stop`](Self::stop) has returned.
    pub unsafe fn post(&self, transfer: Transfer, sends: bool) {
        let mut state = self.node.lock();
        // SAFETY: guaranteed by the caller.
        state.with_peer(self.id, transfer.peer as u32, |peer, context| unsafe {
            if sends { peer.send(transfer) } else { peer.receive(transfer, context) }
        });
        state.conclude();
    }

    /// Makes progress, and reports what has finished. Returns whether anything moved.
    #[inline]
    pub fn poll(&self, report: impl FnMut(Finished)) -> Result<bool> {
        let mut state = self.node.lock();
        state.service.is_polled = true;
        let channel = self.own(&mut state);
        channel.is_resting = false;
        state.progress()?;
        let local = &mut self.own(&mut state).local;
        let has_moved = std::mem::take(&mut local.has_moved) || !local.finished.is_empty();
        local.finished.drain(..).for_each(report);
        Ok(has_moved)
    }

    pub fn set_waker(&self, waker: Waker) {
        self.own(&mut self.node.lock()).waker = Some(waker);
    }

    pub fn rest(&self) -> Rest {
        self.node.shared.rest(&mut self.node.lock(), self.id)
    }

    /// # Safety
    /// The memory stays valid until it has been deregistered and its transfers have finished, or the channel has stopped.
    pub unsafe fn register(&self, address: *mut u8, bytes: usize) -> Result<()> {
        let mut state = self.node.lock();
        // A transfer that fits a message is copied anyway.
        if bytes <= state.fabric.quirks().segment_bytes() {
            return Ok(());
        }
        // SAFETY: guaranteed by the caller.
        let Some(memory) = unsafe { state.fabric.register(address..address.wrapping_add(bytes)) }? else {
            return Ok(());
        };
        let registrations = &mut self.own(&mut state).local.registrations;
        let index = registrations.partition_point(|(range, _)| range.start <= address.addr());
        registrations.insert(index, (address.addr()..address.addr() + bytes, memory));
        Ok(())
    }

    pub fn takes_device_memory(&self) -> bool {
        self.node.lock().fabric.takes_device_memory()
    }

    /// # Safety
    /// The memory stays valid until it is deregistered, when no transfer is using it, or until the channel has stopped.
    pub unsafe fn register_device(&self, memory: &DmaBuf, proof: &[u8]) -> Result<()> {
        let (mut state, start) = (self.node.lock(), memory.address.addr());
        // SAFETY: guaranteed by the caller.
        let id = unsafe { state.register_device(memory, proof) }?;
        self.own(&mut state).local.on_devices.push((start..start + memory.bytes, id));
        Ok(())
    }

    pub fn is_on_device(&self, address: *mut u8, bytes: usize) -> bool {
        self.own(&mut self.node.lock()).local.on_device(address, bytes).is_some()
    }

    /// Undoes one registration of this memory.
    pub fn deregister(&self, address: *mut u8, bytes: usize) {
        let mut state = self.node.lock();
        let on_devices = &mut self.own(&mut state).local.on_devices;
        if let Some(index) =
            on_devices.iter().position(|(range, _)| *range == (address.addr()..address.addr() + bytes))
        {
            let (_, memory) = on_devices.remove(index);
            return state.fabric.memory.release(memory);
        }
        let (registrations, start) = (&mut self.own(&mut state).local.registrations, address.addr());
        let first = registrations.partition_point(|(range, _)| range.start < start);
        let mut same_start = registrations[first..].iter().take_while(|(range, _)| range.start == start);
        if let Some(index) = same_start.position(|(range, _)| range.len() == bytes) {
            let (_, memory) = registrations.remove(first + index);
            state.fabric.memory.release(memory);
        }
    }

    /// See [`Peer::delivery`].
    pub fn delivery(&self, rank: u32) -> Delivery {
        let (mut state, mut delivery) = (self.node.lock(), Delivery::Ended);
        state.with_peer(self.id, rank, |peer, context| delivery = peer.delivery(context));
        state.conclude();
        let has_news = !self.own(&mut state).local.finished.is_empty();
        if has_news { Delivery::InFlight } else { delivery }
    }

    /// Says goodbye to every rank, or only to those whose node this one has a link to.
    pub fn say_goodbye(&self, only_linked: bool) {
        let mut state = self.node.lock();
        let channel = self.own(&mut state);
        let (has_ranks, remotes) = (channel.local.rank != NO_RANK, channel.remotes.clone());
        for (rank, remote) in remotes.iter().enumerate() {
            if remote.is_some_and(|remote| !only_linked || state.fabric.has_link(&remote.port)) {
                state.with_peer(self.id, if has_ranks { rank as u32 } else { NO_RANK }, |peer, _| {
                    peer.say_goodbye()
                });
            }
        }
        state.conclude();
    }

    /// Returns a rank whose goodbye has not arrived by `deadline`, if there is one. It fails if one never will.
    pub fn await_goodbyes(&self, deadline: Instant) -> Result<Option<u32>> {
        let start = Instant::now();
        loop {
            let (mut lost, mut awaited) = (None, None);
            self.inspect(|peer| {
                lost = lost.take().or_else(|| peer.lost.clone());
                awaited = awaited.or(peer.awaits_goodbye.then_some(peer.rank()));
            })?;
            match lost {
                Some(cause) => return Err(cause),
                None if awaited.is_none() || Instant::now() > deadline => return Ok(awaited),
                None => thread::sleep((start.elapsed() / 8).min(Duration::from_millis(5))),
            }
        }
    }

    /// Makes progress, and lets `look` see each peer that has been used.
    pub fn inspect(&self, look: impl FnMut(&Peer)) -> Result<()> {
        let mut state = self.node.lock();
        state.progress()?;
        self.own(&mut state).peers.values().map(|peer| &**peer).for_each(look);
        Ok(())
    }

    /// Gives up every transfer and registration. Afterwards nothing touches their memory.
    pub fn stop(&self) {
        if !self.node.generation.is_current() {
            return;
        }
        let mut state = self.node.lock();
        for (_, rank) in state.peers(Some(self.id)) {
            state.with_peer(self.id, rank, Peer::stop);
        }
        let channel = self.own(&mut state);
        channel.waker = None;
        let registrations =
            [&mut channel.local.registrations, &mut channel.local.on_devices].map(std::mem::take);
        state.released.extend(registrations.into_iter().flatten().map(|(_, memory)| memory));
        state.conclude();
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        self.stop();
        if self.node.generation.is_current() {
            self.node.lock().channels.remove(self.id);
        }
    }
}
