//! The data side of a session: the connections, and the channels that share them.
//!
//! Whoever holds it moves the bytes of all channels, and wakes the members whose transfers have finished. That is
//! mostly a caller that polls. The node's thread does it only for several sleepers, or where no caller would.

mod flow;
mod frame;
mod receiver;
mod sender;
mod sleepers;
mod striping;

use std::net::{IpAddr, SocketAddr};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use oxccl_backend::error;
use oxccl_backend::transport::{Completion, Fault, Posted, Rest, Transfer};
use oxccl_os::net::Socket;
use rustix::event::epoll::EventFlags;
use rustix::io::Errno;

use crate::connection::Connection;
use crate::control::{ControlConnection, Kind};
use crate::encryption::FORGED;
use crate::mailbox::{ChannelId, Mailbox};
use crate::poller::PollSet;
use flow::Flow;
use receiver::{Reasons, Receiver};
use sender::Sender;
use sleepers::Sleepers;

/// The most data connections of a session.
pub(crate) const MAX_FLOWS: usize = 16;

/// How long a send waits behind another channel's data before the peer is asked to read that.
const STALL: Duration = Duration::from_millis(10);

/// The member at this end of a channel, and the peer at the other.
pub(crate) struct Owner {
    pub member: Arc<Mailbox>,
    pub peer: usize,
    pub address: SocketAddr,
}

impl Owner {
    #[cold]
    fn loss(&self, cause: Errno, flows: &[Flow]) -> Fault {
        loss(!flows.is_empty(), self.peer, self.address, cause)
    }
}

#[cold]
pub(crate) fn loss(was_connected: bool, peer: usize, address: SocketAddr, cause: Errno) -> Fault {
    let what = if was_connected { "lost the connection to" } else { "cannot connect to" };
    let cause: &dyn std::fmt::Display = if cause == Errno::PIPE { &"it has closed" } else { &cause };
    Fault::Lost(error!(RankLost, "{what} rank {peer} at {address}: {cause}"))
}

/// What a poll has found for one channel.
#[derive(Default)]
pub(crate) struct Status {
    pub has_moved: bool,
    /// It has transfers that have not been reported.
    pub is_busy: bool,
}

/// Which end of a channel this is.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Direction {
    Outbound,
    Inbound,
}

pub(crate) struct Multiplexer {
    control: Arc<ControlConnection>,
    /// The poller's token for the first connection. The others count up from it.
    token: u64,
    flows: Vec<Flow>,
    /// How many more connections are being dialled. The peer may have sent on them already.
    dials: usize,
    sender: Sender,
    receiver: Receiver,
    sleepers: Sleepers,
    /// Why nothing more can be sent.
    error: Option<Errno>,
    /// Bytes have come that the peer has not sent.
    pub is_forged: bool,
    /// Since when the sender's position has been this, while a channel may be blocked by another.
    stall: Option<(Instant, u64)>,
    /// The position up to which the peer has been asked to read.
    drained: u64,
    /// A connection other than the first has woken a sleeper, and has not been read since.
    has_news_on_stripes: bool,
    poll_set: PollSet,
}

impl Multiplexer {
    pub fn new(control: Arc<ControlConnection>, token: u64) -> Self {
        let (flows, sender, receiver, sleepers) = Default::default();
        Self {
            control,
            token,
            flows,
            dials: 0,
            sender,
            receiver,
            sleepers,
            error: None,
            is_forged: false,
            stall: None,
            drained: 0,
            has_news_on_stripes: false,
            poll_set: PollSet::default(),
        }
    }

    pub fn error(&self) -> Option<Errno> {
        self.error
    }

    /// How many connections it has, with those that are being dialled.
    pub fn connections(&self) -> usize {
        self.flows.len() + self.dials
    }

    pub fn is_connected(&self) -> bool {
        !self.flows.is_empty()
    }

    pub fn start_dial(&mut self) {
        self.dials += 1;
    }

    /// Follows [`add_connection`](Self::add_connection) if the dial has succeeded.
    pub fn finish_dial(&mut self) {
        self.dials -= 1;
        self.fail_receives_if_ended();
    }

    /// With `can_fail_over`, both hosts have several interfaces.
    pub fn add_connection(&mut self, connection: Connection, serial: u32, can_fail_over: bool) {
        self.control.poller.unwatch(connection.as_fd());
        let flow = self.flows.push_mut(Flow::new(connection, serial, can_fail_over));
        if self.error.is_some() {
            flow.stop_writing();
        }
        self.number_paths();
        self.sleepers.wake_all();
        self.control.poller.tick_in(Duration::ZERO);
        // A drain may be waiting for what the peer has sent on it.
        let _ = self.arm();
    }

    /// Each connection's serial, the peer's address, and whether it has stopped answering there.
    pub fn paths(&self) -> impl Iterator<Item = (u32, (IpAddr, bool))> {
        self.flows.iter().filter_map(|flow| Some((flow.serial, flow.connection.wire.path()?)))
    }

    pub fn can_move(&mut self, serial: u32) -> bool {
        self.flows.iter_mut().any(|flow| flow.serial == serial && flow.connection.wire.can_move())
    }

    /// Lets a connection go on over a new socket.
    pub fn move_to(&mut self, serial: u32, new: Socket) {
        let Some(flow) = self.flows.iter_mut().find(|flow| flow.serial == serial) else { return };
        [flow.connection.as_fd(), new.as_fd()]
            .into_iter()
            .for_each(|socket| self.control.poller.unwatch(socket));
        flow.move_to(new);
        self.number_paths();
        self.serve();
    }

    fn number_paths(&mut self) {
        let ips: Vec<_> =
            self.flows.iter().map(|flow| flow.connection.wire.path().map(|(ip, _)| ip)).collect();
        for (flow, ip) in self.flows.iter_mut().zip(&ips) {
            flow.path = ips.iter().position(|other| other == ip).unwrap_or(0);
        }
    }

    pub fn add_channel(&mut self, channel: ChannelId, direction: Direction, owner: Owner) {
        match direction {
            Direction::Outbound => self.sender.add(channel, owner),
            Direction::Inbound => self.receiver.add(channel, owner),
        }
        self.error.into_iter().for_each(|cause| self.stop_sending(channel, cause));
    }

    /// Gives up the channel's transfers. Afterwards nothing touches their memory.
    pub fn abandon(&mut self, channel: ChannelId) {
        self.receiver.abandon(channel);
        self.stop_sending(channel, Errno::PIPE);
    }

    /// Tells the peer that the channel has ended, after the sends that have finished.
    pub fn close(&mut self, channel: ChannelId) {
        self.stop_sending(channel, Errno::PIPE);
        let count = self.sender.channels.get_mut(channel).map_or(0, |outbound| outbound.finished());
        self.control.send(Kind::Close, channel, count.into(), &[]);
    }

    pub fn remove_channel(&mut self, channel: ChannelId) {
        self.close(channel);
        self.receiver.abandon(channel);
        let outbound = self.sender.channels.remove(channel).map(|outbound| outbound.owner);
        let inbound = self.receiver.channels.remove(channel).map(|inbound| inbound.owner);
        outbound.or(inbound).inspect(|owner| _ = self.sleepers.remove(&owner.member));
    }

    fn stop_sending(&mut self, channel: ChannelId, cause: Errno) {
        self.sender.stop(channel, cause, &mut self.flows, &mut self.sleepers);
        // The node's thread writes the rest of a piece that was under way.
        let _ = self.arm();
    }

    /// Handles a frame of the control connection.
    pub fn handle(&mut self, kind: Kind, channel: ChannelId, value: u64) {
        match kind {
            Kind::Credit => return self.sender.grant(channel, value, &mut self.sleepers),
            Kind::Close => {
                self.receiver.end(channel, value as u32, &mut self.sleepers);
                self.stop_sending(channel, Errno::PIPE);
            }
            _ => {
                self.receiver.drain_until = value;
                self.serve();
            }
        }
        // A rank that is leaving waits for this.
        self.flows.iter().for_each(|flow| flow.connection.wire.acknowledge());
    }

    /// Fails all sends. Receives go on until the connections have ended.
    #[cold]
    pub fn end(&mut self, cause: Errno) {
        self.is_forged |= cause == FORGED;
        if self.error.is_none() {
            self.error = Some(cause);
            self.flows.iter_mut().for_each(Flow::stop_writing);
            for channel in self.sender.channels.select(&|_| true) {
                self.sender.stop(channel, cause, &mut self.flows, &mut self.sleepers);
            }
        }
        self.fail_receives_if_ended();
        self.sleepers.wake_all();
    }

    /// Fails the receives too, since a connection has been cut off for good.
    pub fn time_out(&mut self) {
        self.flows.iter_mut().for_each(|flow| flow.read_error = Some(Errno::TIMEDOUT));
        self.end(Errno::TIMEDOUT);
    }

    fn fail_receives_if_ended(&mut self) {
        if let Some(cause) = self.error
            && self.dials == 0
            && self.flows.iter().all(|flow| flow.read_error.is_some())
        {
            self.receiver.fail_all(cause, &self.flows);
            self.sleepers.wake_all();
        }
    }

    /// # Safety
    /// As for [`Transport::send`](oxccl_backend::transport::Transport::send).
    #[inline]
    pub unsafe fn send(&mut self, channel: ChannelId, transfer: Transfer, has_more: bool) -> Posted {
        self.queue_send(channel, transfer, has_more);
        self.flush();
        let is_done = self.sender.channels.get_mut(channel).is_some_and(|outbound| outbound.take_only_send());
        if is_done { Posted::Done } else { Posted::Pending }
    }

    /// Leaves the reading to the next poll: the message has seldom come yet, and sends may be waiting.
    ///
    /// # Safety
    /// As for [`Transport::receive`](oxccl_backend::transport::Transport::receive).
    #[inline]
    pub unsafe fn receive(&mut self, channel: ChannelId, transfer: Transfer) {
        self.receiver.post(channel, transfer, &self.control);
    }

    /// Queues a transfer, whose completion follows in any case.
    ///
    /// # Safety
    /// As for [`send`](Self::send) or [`receive`](Self::receive).
    pub unsafe fn post(&mut self, channel: ChannelId, direction: Direction, transfer: Transfer) {
        match direction {
            Direction::Outbound => self.queue_send(channel, transfer, false),
            Direction::Inbound => self.receiver.post(channel, transfer, &self.control),
        }
    }

    /// Writes or reads what it can, for all channels.
    #[inline]
    pub fn advance(&mut self, direction: Direction, member: &Arc<Mailbox>) {
        self.sleepers.remove(member);
        match direction {
            Direction::Outbound => self.flush(),
            Direction::Inbound => self.read(None),
        }
    }

    /// Appends the channel's transfers that have finished.
    #[inline]
    pub fn collect(
        &mut self,
        channel: ChannelId,
        direction: Direction,
        finished: &mut Vec<Completion>,
    ) -> Status {
        match direction {
            Direction::Outbound => self
                .sender
                .channels
                .get_mut(channel)
                .map(|outbound| outbound.collect(finished))
                .unwrap_or_default(),
            Direction::Inbound => self.receiver.collect(channel, &self.flows, finished),
        }
    }

    /// Whether the channel's next message has begun to arrive, and has no receive.
    pub fn probe(&mut self, channel: ChannelId, member: &Arc<Mailbox>, may_have_data: bool) -> bool {
        self.sleepers.remove(member);
        if may_have_data {
            self.read(Some(channel));
        }
        self.receiver.channels.get_mut(channel).is_some_and(|inbound| inbound.probe())
    }

    /// Whether a receive on the channel may still finish.
    pub fn is_receiving(&mut self, channel: ChannelId) -> bool {
        self.receiver.channels.get_mut(channel).is_some_and(|inbound| inbound.is_waiting())
    }

    #[inline(always)]
    fn queue_send(&mut self, channel: ChannelId, transfer: Transfer, has_more: bool) {
        if transfer.bytes > frame::SHORT && self.sender.striping.start(Instant::now()) {
            self.control.poller.tick_in(Duration::ZERO);
        }
        // The next send may take another connection.
        self.sender.post(channel, transfer, has_more && self.sender.striping.width() == 1);
    }

    #[inline]
    fn flush(&mut self) {
        match self.sender.flush(&mut self.flows, &mut self.sleepers) {
            Ok(true) => {}
            Ok(false) => self.watch_for_stall(),
            Err(cause) => self.end(cause),
        }
    }

    #[inline]
    fn reasons(&self, probed: Option<ChannelId>) -> Reasons {
        let is_ending = self.error.is_some();
        let is_thorough = is_ending || self.sleepers.count() > 0 || self.has_news_on_stripes;
        Reasons { probed, has_prober: self.sleepers.any_probes(), is_ending, is_thorough }
    }

    #[inline]
    fn read(&mut self, probed: Option<ChannelId>) {
        let ready = if self.flows.len() > 1 { self.find_readable(probed) } else { 1 };
        for index in (0..self.flows.len()).filter(|index| ready >> index & 1 == 1) {
            let (reasons, flow) = (self.reasons(probed), &mut self.flows[index]);
            if let Err(cause) = self.receiver.read((index, flow), reasons, &self.control, &mut self.sleepers)
            {
                flow.read_error = Some(cause);
                self.end(cause);
            }
        }
        self.has_news_on_stripes = false;
    }

    /// A bit for each connection that is worth reading. The first is always tried, so short messages pay for no other.
    #[inline(never)]
    fn find_readable(&mut self, probed: Option<ChannelId>) -> u32 {
        let (reasons, mut ready, mut is_any_wanted) = (self.reasons(probed), 1, false);
        for (index, flow) in self.flows.iter().enumerate().skip(1) {
            if self.receiver.wants(index, flow, reasons) {
                self.poll_set.add(index, flow.connection.as_fd(), EventFlags::IN);
                (ready, is_any_wanted) = (ready | u32::from(flow.has_buffered()) << index, true);
            }
        }
        if is_any_wanted {
            self.poll_set.take_ready().fold(ready, |ready, index| ready | 1 << index)
        } else {
            ready
        }
    }

    /// The events on a connection that would let something move.
    fn interest(&mut self, index: usize, probed: Option<ChannelId>) -> EventFlags {
        let (reasons, flow, mut events) = (self.reasons(probed), &self.flows[index], EventFlags::empty());
        events.set(EventFlags::IN, self.receiver.wants(index, flow, reasons));
        events.set(EventFlags::OUT, self.error.is_none() && self.sender.wants(index, flow));
        events
    }

    /// Adds the sockets that hold up transfers in `direction`, or the probe of a channel.
    pub fn add_sockets(
        &mut self,
        set: &mut PollSet,
        name: usize,
        direction: Direction,
        probed: Option<ChannelId>,
    ) {
        let mask = if direction == Direction::Inbound { EventFlags::IN } else { EventFlags::OUT };
        for index in 0..self.flows.len() {
            let events = self.interest(index, probed) & mask;
            set.add(name, self.flows[index].connection.as_fd(), events);
        }
    }

    /// Whether somebody waits for bytes that have been read ahead, which no event will announce.
    pub fn can_read_buffered(&mut self, probed: Option<ChannelId>) -> bool {
        let reasons = self.reasons(probed);
        self.flows
            .iter()
            .enumerate()
            .any(|(index, flow)| flow.has_buffered() && self.receiver.wants(index, flow, reasons))
    }

    /// Has the member woken when the channel has news.
    pub fn rest(&mut self, channel: ChannelId, member: &Arc<Mailbox>, is_probing: bool) -> Rest {
        self.sleepers.add(member, is_probing);
        while self.can_read_buffered(None) {
            self.read(None);
        }
        if self.sender.channels.get_mut(channel).is_some_and(|outbound| outbound.has_completion())
            || self.receiver.channels.get_mut(channel).is_some_and(|inbound| inbound.has_news(is_probing))
        {
            return Rest::No;
        }
        self.arm().map_or(Rest::Briefly, |()| Rest::UntilWoken)
    }

    /// Whether bytes must move although no member may poll or sleep.
    fn has_background_work(&self) -> bool {
        // A piece that is under way has a member that waits for it.
        let has_orphans = |flow: &Flow| flow.connection.has_backlog() && flow.piece.is_none();
        self.receiver.is_draining() || self.flows.iter().any(has_orphans)
    }

    fn arm(&mut self) -> rustix::io::Result<()> {
        if self.sleepers.count() == 0 && !self.has_background_work() {
            return Ok(());
        }
        for index in 0..self.flows.len() {
            let (events, flow) = (self.interest(index, None), &mut self.flows[index]);
            if !flow.armed.contains(events) {
                let token = self.token + index as u64;
                self.control.poller.watch(flow.connection.as_fd(), token, events | EventFlags::ONESHOT)?;
                flow.armed = events;
            }
        }
        Ok(())
    }

    /// Connection `index` has had the event for which it was armed.
    pub fn on_ready(&mut self, index: usize) {
        self.flows[index].armed = EventFlags::empty();
        self.has_news_on_stripes |= index > 0;
        // A single sleeper moves its own bytes, into its own core's cache. Many would all wake for one's message.
        if self.sleepers.count() > 1 || self.has_background_work() {
            self.serve();
        } else {
            self.sleepers.wake_all();
        }
    }

    fn serve(&mut self) {
        self.flush();
        self.read(None);
        while self.can_read_buffered(None) {
            self.read(None);
        }
        if self.arm().is_err() {
            self.sleepers.wake_all();
        }
    }

    fn watch_for_stall(&mut self) {
        let position = self.sender.position;
        if self.stall.is_none()
            && self.drained < position
            && self.sender.may_be_blocked_by_another(&self.flows)
        {
            self.stall = Some((Instant::now(), position));
            self.control.poller.tick_in(STALL);
        }
    }

    /// Returns how many connections it wants, if that has grown.
    pub fn tick(&mut self) -> Option<usize> {
        self.check_stall();
        let (striping, now, mut has_grown) = (&mut self.sender.striping, Instant::now(), false);
        if let Some(first) = self.flows.first().filter(|_| striping.due.is_some_and(|due| due <= now)) {
            let round_trip = first.connection.wire.socket.statistics().round_trip();
            has_grown = striping.sample(now, self.flows.iter().map(Flow::sample).collect(), round_trip);
            self.flows[0].connection.wire.spare_copies(striping.is_cpu_bound);
        }
        if let Some(due) = striping.due.filter(|_| !self.flows.is_empty()) {
            self.control.poller.tick_in(due.saturating_duration_since(now));
        }
        has_grown.then_some(striping.width())
    }

    fn check_stall(&mut self) {
        let Some((since, position)) = self.stall else { return };
        if since.elapsed() < STALL {
            return self.control.poller.tick_in(STALL.saturating_sub(since.elapsed()));
        }
        self.stall = None;
        if position == self.sender.position && self.sender.may_be_blocked_by_another(&self.flows) {
            self.ask_to_drain();
        }
        self.watch_for_stall();
    }

    fn ask_to_drain(&mut self) {
        if std::mem::replace(&mut self.drained, self.sender.position) < self.drained {
            self.control.send(Kind::Drain, 0, self.drained, &[]);
        }
    }

    /// How many bytes the peer's host has yet to acknowledge, up to the channel's last. The peer is asked to read them,
    /// since they may lie behind data that it never receives.
    pub fn unacknowledged(&mut self, channel: ChannelId) -> usize {
        let Some(outbound) = self.sender.channels.get_mut(channel) else { return 0 };
        let missing =
            |(flow, mark): (&Flow, u64)| mark.saturating_sub(flow.connection.wire.acknowledged()) as usize;
        let bytes = self.flows.iter().zip(outbound.marks).map(missing).sum();
        if bytes > 0 {
            self.ask_to_drain();
        }
        bytes
    }
}

#[cfg(any(test, fuzzing))]
impl Multiplexer {
    /// Writes bytes that need not be frames, and then ends that connection.
    pub fn write_raw(&mut self, is_control: bool, bytes: &[u8]) {
        let write = &mut |connection: &mut Connection| {
            let _ = connection.write(bytes, &[], false);
            let _ = rustix::net::shutdown(connection, rustix::net::Shutdown::Write);
        };
        if is_control {
            self.control.with_connection(write);
        } else {
            write(&mut self.flows[0].connection)
        }
        self.end(Errno::PIPE);
    }
}
