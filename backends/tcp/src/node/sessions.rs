//! How sessions begin and end.
//!
//! The node that first needs a session dials its control connection, and later its data connections. A session lasts
//! while any channel uses it.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytemuck::{Zeroable, bytes_of};
use oxccl_backend::transport::Key;
use oxccl_os::net;
use oxccl_os::process::lock;
use rustix::io::{Errno, Result};

use super::dial::{Dial, Purpose, errno};
use super::paths::Paths;
use super::{State, member_id};
use crate::connection::Connection;
use crate::control::{ControlConnection, Kind};
use crate::data::Multiplexer;
use crate::encryption;
use crate::handshake::{Address, Hello, MAGIC, NodeId, Reply};

/// A session on which no channel has been opened by then was started by a replayed hello, or is not needed any more.
const FIRST_USE: Duration = Duration::from_secs(10);

pub(super) struct Session {
    pub peer: NodeId,
    /// The [`Hello::session`] of its connections.
    pub name: u128,
    pub secret: Key,
    /// Where the peer listens for data connections, if it is for this node to dial them.
    pub paths: Option<Paths>,
    /// Those of its data connections so far.
    pub serials: Vec<u32>,
    pub control: Arc<ControlConnection>,
    pub data: Arc<Mutex<Multiplexer>>,
    /// How many channels use it.
    pub channels: usize,
    /// How many data connections it has beyond the first, with those that are being dialled or are unsettled.
    pub stripes: usize,
    /// The stripes that this node has accepted, and the peer has yet to adopt or discard, each with its serial.
    pub unsettled: Vec<(u32, Connection)>,
    /// Both hosts have several interfaces.
    pub can_fail_over: bool,
    started: Instant,
}

impl Session {
    /// Whether new channels may use it.
    pub fn is_usable(&self) -> bool {
        lock(&self.data).error().is_none()
    }

    /// Whether the connection with this serial can go on over another path.
    pub fn can_move(&self, serial: u32) -> bool {
        if serial == 0 {
            self.control.with_connection(|connection| connection.wire.can_move()) == Some(true)
        } else {
            lock(&self.data).can_move(serial)
        }
    }

    /// The stream keeps its cipher, so that of `new` is not used.
    pub fn move_to(&self, serial: u32, new: Connection) {
        let new = new.wire.socket;
        if serial == 0 { self.control.move_to(new) } else { lock(&self.data).move_to(serial, new) }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.control.close();
    }
}

impl State {
    /// The dial of a control connection to `peer`.
    pub(super) fn dial_to(&mut self, peer: NodeId) -> Option<(u64, &mut Dial)> {
        self.dials.iter().find(|(_, dial)| dial.hello.serial == 0 && dial.hello.to.node == peer)
    }

    /// Starts a session with the node of the member at `to`, which has `key`.
    pub(super) fn dial_control(&mut self, to: Address, key: Key) {
        let Ok(session) = oxccl_os::random() else { return self.fail_unsent(to.node, None, Errno::IO) };
        let hello = Hello { magic: MAGIC, from: self.id, to, session, ..Hello::zeroed() };
        self.start_dial(to.node.listener.seen_from(self.options.ip), hello, key, Purpose::Essential);
    }

    /// Gives the session a data connection, if it has none and this node is the one to dial.
    pub(super) fn connect_data(&mut self, id: u64) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        if let Some(address) =
            session.paths.as_ref().map(Paths::first).filter(|_| lock(&session.data).connections() == 0)
        {
            self.dial_data(id, address, Purpose::Essential);
        }
    }

    pub(super) fn dial_data(&mut self, id: u64, address: SocketAddr, purpose: Purpose) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        if purpose == Purpose::Essential {
            lock(&session.data).start_dial();
        }
        let serial = *session.serials.push_mut(session.serials.len() as u32 + 1);
        let replaces = if let Purpose::Replaces(old) = purpose { old + 1 } else { 0 };
        let (to, key) = (Address { node: session.peer, member: 0 }, session.secret);
        let hello = Hello {
            magic: MAGIC,
            from: self.id,
            to,
            session: session.name,
            serial,
            replaces,
            ..Hello::zeroed()
        };
        self.start_dial(address, hello, key, purpose);
    }

    fn start_dial(&mut self, address: SocketAddr, hello: Hello, key: Key, purpose: Purpose) {
        let (id, fallback) =
            (self.new_id(), self.fallback_of(hello.to.node).filter(|_| purpose == Purpose::Essential));
        self.dials.insert(id, Dial::new((address, fallback), hello, key, purpose, &self.options));
        // The thread dials, since it is in the node's network namespace.
        self.poller.tick_in(Duration::ZERO);
    }

    /// Another way to `peer`, if both hosts have several interfaces.
    fn fallback_of(&self, peer: NodeId) -> Option<SocketAddr> {
        Some(peer.fallback.into())
            .filter(|at: &SocketAddr| at.port() != 0 && !self.other_listeners.is_empty())
    }

    fn session_of(&mut self, hello: &Hello) -> Option<(u64, &mut Session)> {
        self.sessions.iter().find(|(_, session)| session.name == { hello.session })
    }

    pub(super) fn poll_dial(&mut self, id: u64) {
        let Some(dial) = self.dials.get_mut(id) else { return };
        let Some(outcome) = dial.poll(&self.poller, id).transpose() else { return };
        let Dial { hello, key, address, purpose, .. } = *dial;
        let peer = hello.to.node;
        self.dials.remove(id);
        let is_refused = matches!(outcome, Ok((_, Reply { status: Reply::REFUSED, .. })));
        let outcome = if is_refused { Err(Errno::CONNREFUSED) } else { outcome };
        if hello.serial > 0 {
            return self.finish_data_dial(
                &hello,
                address,
                purpose,
                outcome.map(|(connection, _)| connection),
            );
        }
        let started = outcome.and_then(|(connection, reply)| {
            let mut data_listener = peer.listener.seen_from(self.options.ip);
            data_listener.set_port(reply.data_port);
            self.start_session(
                connection,
                peer,
                hello.session,
                reply.secret(&key, &hello),
                Some(data_listener),
            )
        });
        if let Err(cause) = started {
            // A refusal is of one member. The node's others may still be there.
            self.fail_unsent(peer, is_refused.then_some(hello.to.member), cause);
        }
        self.send_opens(peer);
    }

    fn finish_data_dial(
        &mut self,
        hello: &Hello,
        address: SocketAddr,
        purpose: Purpose,
        outcome: Result<Connection>,
    ) {
        let Some((id, session)) = self.session_of(hello) else { return };
        match purpose {
            Purpose::Essential => {}
            Purpose::Stripe => return self.finish_stripe_dial(id, hello.serial, address, outcome),
            Purpose::Replaces(serial) => {
                session.paths.iter_mut().for_each(|paths| _ = paths.note_dial(address, outcome.is_ok()));
                return outcome.into_iter().for_each(|connection| self.finish_move(id, serial, connection));
            }
        }
        let mut data = lock(&session.data);
        let outcome =
            outcome.map(|connection| data.add_connection(connection, hello.serial, session.can_fail_over));
        data.finish_dial();
        drop(data);
        if let Err(cause) = outcome {
            session.control.send(Kind::Retire, 0, cause.raw_os_error() as u64, &[]);
            // The peer still answers the requests that went before that frame, so none is taken back.
            lock(&session.data).end(cause);
            self.release(id, 0);
        }
    }

    /// Answers the hello of a connection that has been accepted. One with a wrong proof gets no answer.
    pub(super) fn answer(&mut self, mut connection: Connection, hello: &Hello) {
        let key = match hello.serial {
            _ if hello.to.node != self.id => None,
            0 => self.members.get_mut(member_id(hello.to.member)).map(|member| member.key),
            _ => self.session_of(hello).map(|(_, session)| session.secret),
        };
        let Ok(nonce) = oxccl_os::random() else { return };
        let reply = Reply { status: Reply::ACCEPTED, data_port: self.data_port, nonce, ..Reply::zeroed() };
        // A new socket has room for all of it.
        let mut send = |reply: Reply| connection.write(bytes_of(&reply), &[], false).is_ok();
        let Some(key) = key else {
            send(Reply { status: Reply::REFUSED, ..Reply::zeroed() });
            return;
        };
        if !hello.is_signed(&key) {
            return;
        }
        let (cipher, secret, answer) = match self.options.encrypts {
            false => (None, key, Zeroable::zeroed()),
            true => match encryption::respond(&hello.pre_shared_key(&key), &hello.offer) {
                Some((cipher, secret, answer)) => (Some(cipher), secret, answer),
                None => return,
            },
        };
        let (reply, peer) = (Reply { answer, ..reply }.signed(&key, hello), hello.from);
        // Both directions share one session, so that data carries the acknowledgements.
        let is_crossed = { self.id.number } < { peer.number }
            && self.dial_to(peer).is_some_and(|(_, dial)| dial.has_sent_hello);
        match self.session_of(hello).map(|(id, _)| id) {
            Some(id) if !self.has_room_for(id, hello) => {
                send(Reply { status: Reply::REFUSED, ..Reply::zeroed() });
            }
            Some(id) if send(reply) => {
                connection.encrypt(cipher);
                self.accept_data(id, hello, connection);
            }
            None if is_crossed => {
                send(Reply { status: Reply::CROSSED, ..Reply::zeroed() });
            }
            None if send(reply) => {
                connection.encrypt(cipher);
                let secret = reply.secret(&secret, hello);
                let started = net::keep_alive(&connection.wire.socket, self.options.host_timeout)
                    .map_err(errno)
                    .and_then(|()| self.start_session(connection, peer, hello.session, secret, None));
                if started.is_ok() {
                    self.send_opens(peer);
                }
            }
            _ => {}
        }
    }

    /// Whether the session can take another connection.
    fn has_room_for(&mut self, id: u64, hello: &Hello) -> bool {
        let (has_spare, serial) = (self.has_room_for_stripe(id), hello.serial);
        let is_new = |session: &&mut Session| serial > 0 && !session.serials.contains(&serial);
        match (
            self.sessions.get_mut(id).filter(is_new).filter(|session| session.is_usable()),
            hello.replaces.checked_sub(1),
        ) {
            (None, _) => false,
            (Some(session), Some(old)) => session.can_move(old),
            (Some(session), None) => has_spare || !lock(&session.data).is_connected(),
        }
    }

    fn accept_data(&mut self, id: u64, hello: &Hello, connection: Connection) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        session.serials.push(hello.serial);
        if let Some(old) = hello.replaces.checked_sub(1) {
            return session.move_to(old, connection);
        }
        if lock(&session.data).is_connected() {
            return self.accept_stripe(id, hello.serial, connection);
        }
        lock(&session.data).add_connection(connection, hello.serial, session.can_fail_over);
    }

    fn start_session(
        &mut self,
        mut connection: Connection,
        peer: NodeId,
        name: u128,
        secret: Key,
        data_listener: Option<SocketAddr>,
    ) -> Result<()> {
        let can_fail_over = self.fallback_of(peer).is_some();
        if can_fail_over {
            connection.wire.allow_failover();
        }
        let (id, poller) = (self.new_id(), Arc::clone(&self.poller));
        let control = Arc::new(ControlConnection::new(connection, poller, id, self.options.host_timeout)?);
        let data = Arc::new(Mutex::new(Multiplexer::new(Arc::clone(&control), id + 1)));
        if data_listener.is_none() && can_fail_over {
            control.send(Kind::Paths, 0, 0, bytemuck::cast_slice(&self.other_listeners));
        }
        let (paths, serials, started) = (data_listener.map(Paths::new), Vec::new(), Instant::now());
        self.sessions.insert(
            id,
            Session {
                peer,
                name,
                secret,
                paths,
                serials,
                control,
                data,
                channels: 0,
                stripes: 0,
                unsettled: Vec::new(),
                can_fail_over,
                started,
            },
        );
        self.poller.tick_in(FIRST_USE);
        Ok(())
    }

    /// Handles all that has come on the control connections, which the thread may not have got to.
    pub fn read_all_control(&mut self) {
        self.sessions.select(&|_| true).into_iter().for_each(|id| self.read_control(id));
    }

    pub(super) fn read_control(&mut self, id: u64) {
        let Some(control) = self.sessions.get_mut(id).map(|session| Arc::clone(&session.control)) else {
            return;
        };
        control.flush();
        loop {
            match control.receive() {
                Ok(Some(frame)) => self.handle(id, frame),
                Ok(None) => return,
                Err(cause) => {
                    control.close();
                    self.settle_stripes(id, None, false);
                    self.close_control_channels(id, cause);
                    return self.retire(id, cause);
                }
            }
        }
    }

    /// Ends the session's sends, and moves the channels that it has not opened to another.
    pub(super) fn retire(&mut self, id: u64, cause: Errno) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        let peer = session.peer;
        lock(&session.data).end(cause);
        self.take_back_opens(id);
        self.release(id, 0);
        self.send_opens(peer);
    }

    /// Notes that `channels` have stopped using the session, and ends it with the last.
    pub(super) fn release(&mut self, id: u64, channels: usize) {
        let Some(session) = self.sessions.get_mut(id) else { return };
        session.channels -= channels;
        if session.channels == 0 {
            let name = session.name;
            self.sessions.remove(id);
            for dial in self.dials.select(&|dial| { dial.hello.session } == name) {
                self.dials.remove(dial);
            }
        }
    }

    pub(super) fn tick_sessions(&mut self) {
        for id in self.sessions.select(&|_| true) {
            let Some(session) = self.sessions.get_mut(id) else { continue };
            session.control.tick();
            let width = lock(&session.data).tick();
            match FIRST_USE.checked_sub(session.started.elapsed()) {
                _ if session.channels > 0 => {
                    width.into_iter().for_each(|width| self.widen(id, width));
                    self.check_paths(id);
                }
                Some(left) => self.poller.tick_in(left),
                None => self.release(id, 0),
            }
        }
    }
}
