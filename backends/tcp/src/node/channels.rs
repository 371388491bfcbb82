//! How channels begin and end, and the frames that say so.

use std::sync::{Arc, Mutex};

use bytemuck::{Pod, Zeroable, bytes_of};
use oxccl_os::process::lock;
use rustix::io::Errno;

use super::{State, member_id};
use crate::control::{Frame, Kind};
use crate::data::{Direction, Multiplexer, Owner};
use crate::handshake::{self, Address, Label, NodeId};
use crate::mailbox::{ChannelId, Event};

/// What the opener of a channel asks for. Both ends prove their key over it, and over the session's secret.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Request {
    channel: ChannelId,
    /// The number of the member that is asked.
    member: u32,
    /// The opener's rank.
    rank: u32,
    purpose: u32,
    is_data: u32,
}

pub(super) struct Channel {
    member: u64,
    /// The rank at the other end.
    peer: usize,
    is_data: bool,
    /// `None` until there is one on which to send the request.
    session: Option<u64>,
    /// For a channel that this node opens, until the peer has accepted it.
    request: Option<(NodeId, Request)>,
    /// The position in the control connection after the last frame that was sent for it.
    mark: u64,
}

impl Channel {
    fn waits_for_session_with(&self, peer: NodeId) -> bool {
        self.session.is_none() && self.request.is_some_and(|(node, _)| node == peer)
    }
}

impl State {
    /// Starts to open a channel from `member`, which is `rank`, to `peer`, which is at `to`.
    pub fn open(
        &mut self,
        member: u64,
        rank: usize,
        (peer, to): (usize, Address),
        purpose: u32,
    ) -> ChannelId {
        self.last_channel = self.last_channel.wrapping_add(1);
        let channel = self.last_channel;
        match self
            .members
            .get_mut(member)
            .filter(|member| !member.is_shut_down)
            .map(|member| member.is_transport)
        {
            None => self.tell(member, Event::Closed(channel, Errno::SHUTDOWN)),
            Some(is_data) => {
                let request = Request {
                    channel,
                    member: to.member,
                    rank: rank as u32,
                    purpose,
                    is_data: is_data.into(),
                };
                let request = Some((to.node, request));
                self.channels
                    .insert(channel, Channel { member, peer, is_data, session: None, request, mark: 0 });
                self.send_opens(to.node);
            }
        }
        channel
    }

    /// Sends the requests that wait for a session with `peer`. It keeps a dial going for as long as they need one.
    pub(super) fn send_opens(&mut self, peer: NodeId) {
        let mut needs_dial = false;
        for id in self.channels.select(&|channel| channel.waits_for_session_with(peer)) {
            let Some(channel) = self.channels.get_mut(id) else { continue };
            let (Some((_, request)), Some(member)) = (channel.request, self.members.get_mut(channel.member))
            else {
                continue;
            };
            let key = member.key;
            // The oldest, so that a replayed hello takes nothing over.
            let Some((session_id, session)) =
                self.sessions.iter().find(|(_, s)| s.peer == peer && s.is_usable())
            else {
                needs_dial = true;
                if self.dial_to(peer).is_none() {
                    self.dial_control(Address { node: peer, member: request.member }, key);
                }
                break;
            };
            let proof = handshake::prove(&key, Label::Open, &session.secret, bytes_of(&request));
            channel.mark = session.control.send(Kind::Open, id, 0, &[bytes_of(&request), &proof].concat());
            (channel.session, session.channels) = (Some(session_id), session.channels + 1);
            if channel.is_data {
                self.connect_data(session_id);
            }
        }
        if let Some((dial, _)) = self.dial_to(peer).filter(|_| !needs_dial) {
            self.dials.remove(dial);
        }
    }

    /// Fails the channels that wait for a session with `peer`: all, or those to one of its members.
    pub(super) fn fail_unsent(&mut self, peer: NodeId, member: Option<u32>, cause: Errno) {
        let is_affected = |channel: &Channel| {
            channel.waits_for_session_with(peer)
                && member
                    .is_none_or(|member| channel.request.is_some_and(|(_, request)| request.member == member))
        };
        self.channels.select(&is_affected).into_iter().for_each(|id| self.fail(id, cause));
    }

    /// Lets the requests that the session will not answer wait for another.
    pub(super) fn take_back_opens(&mut self, session: u64) {
        let mut count = 0;
        for (_, channel) in self.channels.iter().filter(|(_, channel)| channel.request.is_some()) {
            count += usize::from(channel.session.take_if(|id| *id == session).is_some());
        }
        self.release(session, count);
    }

    /// A data channel stays until its member closes it, since it may still have messages to receive.
    pub(super) fn close_control_channels(&mut self, session: u64, cause: Errno) {
        let is_open = |channel: &Channel| {
            channel.session == Some(session) && channel.request.is_none() && !channel.is_data
        };
        self.channels.select(&is_open).into_iter().for_each(|id| self.fail(id, cause));
    }

    fn fail(&mut self, id: ChannelId, cause: Errno) {
        if let Some(channel) = self.channels.remove(id) {
            self.tell(channel.member, Event::Closed(id, cause));
            channel.session.into_iter().for_each(|session| self.release(session, 1));
        }
    }

    pub fn close(&mut self, id: ChannelId) {
        let Some(channel) = self.channels.remove(id) else { return };
        match (channel.session.and_then(|session| self.sessions.get_mut(session)), channel.request) {
            (Some(session), _) if channel.is_data => lock(&session.data).remove_channel(id),
            (Some(session), _) => _ = session.control.send(Kind::Close, id, 0, &[]),
            (None, request) => request.into_iter().for_each(|(peer, _)| self.send_opens(peer)),
        }
        channel.session.into_iter().for_each(|session| self.release(session, 1));
    }

    pub fn remove_member(&mut self, member: u64) {
        // Those that are still being opened go first, so that none is sent on behalf of a member that has gone.
        for is_opening in [true, false] {
            let channels = self
                .channels
                .select(&|channel| channel.member == member && channel.request.is_some() == is_opening);
            channels.into_iter().for_each(|id| self.close(id));
        }
        self.members.remove(member);
    }

    pub fn send(&mut self, id: ChannelId, message: &[u8]) {
        if let Some(channel) = self.channels.get_mut(id).filter(|channel| channel.request.is_none())
            && let Some(session) = channel.session.and_then(|session| self.sessions.get_mut(session))
        {
            channel.mark = session.control.send(Kind::Message, id, 0, message);
        }
    }

    /// Whether the peer's host has acknowledged all that this node has sent it for the channel.
    pub fn is_acknowledged(&mut self, id: ChannelId) -> bool {
        match self.channels.get_mut(id).map(|channel| (channel.session, channel.request, channel.mark)) {
            Some((Some(id), _, mark)) => {
                self.sessions.get_mut(id).is_some_and(|session| session.control.is_acknowledged(mark))
            }
            Some((None, Some((peer, _)), _)) => {
                self.dial_to(peer).is_some_and(|(_, dial)| dial.is_acknowledged())
            }
            _ => true,
        }
    }

    /// The data side of the session that has accepted the channel.
    pub fn multiplexer(&mut self, id: ChannelId) -> Option<&Arc<Mutex<Multiplexer>>> {
        let session = self.channels.get_mut(id).filter(|channel| channel.request.is_none())?.session?;
        Some(&self.sessions.get_mut(session)?.data)
    }

    /// The first data channel of the member that has `key`.
    #[cfg(any(test, fuzzing))]
    pub fn data_channel(
        &mut self,
        key: oxccl_backend::transport::Key,
    ) -> (ChannelId, Arc<Mutex<Multiplexer>>) {
        let members = self.members.select(&|member| member.key == key);
        let id = self.channels.select(&|channel| members.contains(&channel.member))[0];
        (id, Arc::clone(self.multiplexer(id).expect("it is open")))
    }

    /// Gives a warning to one of the communicators that use the session. `text` gets the peer's rank there.
    pub(super) fn warn(&mut self, session: u64, text: &dyn Fn(usize) -> String) {
        let Some((_, channel)) = self.channels.iter().find(|(_, channel)| channel.session == Some(session))
        else {
            return;
        };
        let (Some(member), peer) = (self.members.get_mut(channel.member), channel.peer) else { return };
        // A transport shares its key with the member that has a log.
        let key = member.key;
        if let Some(&member) =
            self.members.select(&|member| member.key == key && !member.is_transport).first()
        {
            self.tell(member, Event::Warning(text(peer)));
        }
    }

    /// Ends a transport's channels behind the sends that have finished.
    pub fn shut_down(&mut self, member: u64) {
        self.members.get_mut(member).into_iter().for_each(|member| member.is_shut_down = true);
        for id in self.channels.select(&|channel| channel.member == member) {
            match self.multiplexer(id) {
                Some(data) => lock(data).close(id),
                None => {
                    self.close(id);
                    self.tell(member, Event::Closed(id, Errno::SHUTDOWN));
                }
            }
        }
    }

    /// Each peer whose host lacks bytes of a transport's finished sends, and how many.
    pub fn unacknowledged(&mut self, member: u64) -> Vec<(usize, usize)> {
        let channels = self.channels.select(&|channel| channel.member == member).into_iter();
        let count =
            |id| Some((self.channels.get_mut(id)?.peer, lock(self.multiplexer(id)?).unacknowledged(id)));
        channels.filter_map(count).filter(|&(_, bytes)| bytes > 0).collect()
    }

    /// Handles a frame from the session's control connection.
    pub(super) fn handle(&mut self, session_id: u64, Frame { kind, channel: id, value, body }: Frame) {
        let Some(session) = self.sessions.get_mut(session_id) else { return };
        // A peer has no say over the channels of other sessions.
        let channel = self.channels.get_mut(id).filter(|channel| channel.session == Some(session_id));
        match (kind, channel.map(|channel| (channel.member, channel.is_data, channel.request))) {
            (Kind::Open, _) => self.accept_channel(session_id, &body),
            (Kind::Widen, _) if session.paths.is_some() => self.widen(session_id, value as usize),
            (Kind::Adopt | Kind::Discard, _) => {
                self.settle_stripes(session_id, Some(value as u32), kind == Kind::Adopt)
            }
            (Kind::Paths, _) => self.learn_paths(session_id, &body),
            (Kind::Retire, _) if value == Errno::TIMEDOUT.raw_os_error() as u64 => self.time_out(session_id),
            (Kind::Retire, _) => {
                self.retire(session_id, Errno::from_raw_os_error(value.clamp(1, 4095) as i32))
            }
            (Kind::Drain, _) | (Kind::Credit | Kind::Close, Some((_, true, None))) => {
                lock(&session.data).handle(kind, id, value);
            }
            (Kind::Accept, Some((member, _, Some((_, request))))) => {
                let is_genuine =
                    |key| handshake::verify(key, Label::Accept, &session.secret, bytes_of(&request), &body);
                if self.members.get_mut(member).is_some_and(|member| is_genuine(&member.key)) {
                    self.establish(id, Direction::Outbound, Event::Accepted(id));
                } else {
                    self.fail(id, Errno::ACCESS);
                }
            }
            (Kind::Refuse, Some((_, _, Some(_)))) => self.fail(id, Errno::CONNREFUSED),
            (Kind::Close, Some((_, false, None))) => self.fail(id, Errno::PIPE),
            (Kind::Message, Some((member, false, None))) => self.tell(member, Event::Message(id, body)),
            // This end has closed the channel meanwhile.
            _ => {}
        }
    }

    fn accept_channel(&mut self, session_id: u64, body: &[u8]) {
        let Some((claim, proof)) = body.split_at_checked(size_of::<Request>()) else { return };
        let Request { channel: id, member, rank, purpose, is_data } = bytemuck::pod_read_unaligned(claim);
        let (member, peer, is_data) = (member_id(member), rank as usize, is_data != 0);
        let Some(session) = self.sessions.get_mut(session_id) else { return };
        if let Some(cause) = lock(&session.data).error() {
            session.control.send(Kind::Retire, 0, cause.raw_os_error() as u64, &[]);
            return;
        }
        // The id is known if the peer has lost an earlier session, and this node's answer with it.
        let is_taken = self.channels.get_mut(id).is_some_and(|known| known.member != member || is_data);
        let key = self
            .members
            .get_mut(member)
            .filter(|member| member.is_transport == is_data && !member.is_shut_down);
        let is_genuine =
            |key: &_| !is_taken && handshake::verify(key, Label::Open, &session.secret, claim, proof);
        let Some(key) = key.map(|member| member.key).filter(is_genuine) else {
            session.control.send(Kind::Refuse, id, 0, &[]);
            return;
        };
        let (control, proof) =
            (Arc::clone(&session.control), handshake::prove(&key, Label::Accept, &session.secret, claim));
        session.channels += 1;
        self.fail(id, Errno::CONNRESET);
        self.channels
            .insert(id, Channel { member, peer, is_data, session: Some(session_id), request: None, mark: 0 });
        self.establish(id, Direction::Inbound, Event::Incoming { channel: id, peer, purpose });
        control.send(Kind::Accept, id, 0, &proof);
        if is_data {
            self.connect_data(session_id);
        }
    }

    fn establish(&mut self, id: ChannelId, direction: Direction, event: Event) {
        let Some(channel) = self.channels.get_mut(id) else { return };
        channel.request = None;
        let session =
            channel.session.filter(|_| channel.is_data).and_then(|session| self.sessions.get_mut(session));
        if let (Some(session), Some(member)) = (session, self.members.get_mut(channel.member)) {
            let address = session.peer.listener.into();
            let owner = Owner { member: Arc::clone(&member.mailbox), peer: channel.peer, address };
            lock(&session.data).add_channel(id, direction, owner);
        }
        let member = channel.member;
        self.tell(member, event);
    }
}
