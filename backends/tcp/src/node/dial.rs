//! Making a connection, as far as the peer's reply, with as many attempts as lost packets need.

use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};
use std::{io, mem};

use bytemuck::bytes_of;
use oxccl_backend::transport::Key;
use oxccl_os::net;
use rustix::event::epoll::EventFlags;
use rustix::io::{Errno, Result};

use super::Options;
use crate::connection::Connection;
use crate::encryption::Initiator;
use crate::handshake::{Hello, Reply};
use crate::poller::Poller;

/// Between an attempt that the peer has ended and the next.
const PAUSE: Duration = Duration::from_millis(20);

/// No link has a longer round trip.
const LONGEST_PATIENCE: Duration = Duration::from_secs(2);

/// Fewer failures than this show nothing: the process may have been stopped, or have met another's lost packets.
const TRIES: u32 = 3;

/// For how long a connection that the session can do without is tried, and its reply awaited.
const OPTIONAL: Duration = Duration::from_secs(1);
const OPTIONAL_REPLY: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Purpose {
    /// A session's control connection, or its first for data.
    Essential,
    Stripe,
    /// It takes over from the connection with this serial.
    Replaces(u32),
}

pub(super) struct Dial {
    /// That of this attempt.
    pub address: SocketAddr,
    /// If there is a fallback, attempts go to it and to the peer's own address in turn.
    other_address: Option<SocketAddr>,
    /// During an attempt at the fallback, why the one before it has failed.
    first_cause: Option<Errno>,
    pub purpose: Purpose,
    pub hello: Hello,
    /// What the session's secret is derived from: the key of the hello, or the secret of an encrypted reply.
    pub key: Key,
    encrypts: bool,
    initiator: Option<Initiator>,
    host_timeout: Duration,
    started: Instant,
    attempt: Option<Connection>,
    /// When the attempt began, or the last one ended.
    since: Instant,
    pub has_sent_hello: bool,
    patience: Duration,
    failures: u32,
    /// How often in a row a router or a firewall has answered that the host is unreachable.
    rejections: u32,
}

impl Dial {
    pub fn new(
        (address, fallback): (SocketAddr, Option<SocketAddr>),
        hello: Hello,
        key: Key,
        purpose: Purpose,
        &Options { encrypts, host_timeout, .. }: &Options,
    ) -> Self {
        let offered = encrypts.then(|| Initiator::new(&hello.pre_shared_key(&key))).flatten();
        let (initiator, offer) = offered.unzip();
        Self {
            address,
            other_address: fallback,
            first_cause: None,
            purpose,
            hello: Hello { offer: offer.unwrap_or(hello.offer), ..hello }.signed(&key),
            key,
            encrypts,
            initiator,
            host_timeout: if purpose == Purpose::Essential { host_timeout } else { OPTIONAL },
            started: Instant::now(),
            attempt: None,
            since: Instant::now(),
            has_sent_hello: false,
            patience: net::FIRST_DIAL_PATIENCE,
            failures: 0,
            rejections: 0,
        }
    }

    /// Whether the peer's host has the hello.
    pub fn is_acknowledged(&self) -> bool {
        self.has_sent_hello && self.attempt.iter().all(|attempt| attempt.wire.socket.unacknowledged() == 0)
    }

    /// Goes as far as it can now. The reply is an acceptance or a refusal, and an error is final.
    pub fn poll(&mut self, poller: &Poller, token: u64) -> Result<Option<(Connection, Reply)>> {
        let cause = match self.advance(poller, token) {
            Ok(reply) => return Ok(reply.and_then(|reply| Some((self.attempt.take()?, reply)))),
            Err(cause) => cause,
        };
        let is_rejection =
            cause == Errno::HOSTUNREACH && !net::may_be_packet_loss(&cause.into(), self.since.elapsed());
        (self.attempt, self.has_sent_hello, self.since) = (None, false, Instant::now());
        // The fallback may lead to another host or to none, so only an acceptance counts there.
        let cause = if let Some(first_cause) = self.first_cause.take() {
            self.other_address.iter_mut().for_each(|other| mem::swap(other, &mut self.address));
            first_cause
        } else {
            self.rejections = if is_rejection { self.rejections + 1 } else { 0 };
            self.failures += 1;
            // One lost packet must not put a connection on an interface that may be slower.
            let is_cut_off = matches!(cause, Errno::HOSTUNREACH | Errno::NETUNREACH)
                || cause == Errno::TIMEDOUT && self.failures > 1;
            if let Some(other) = self.other_address.as_mut().filter(|_| is_cut_off) {
                mem::swap(other, &mut self.address);
                self.first_cause = Some(cause);
                poller.tick_in(PAUSE);
                return Ok(None);
            }
            cause
        };
        let may_pass = matches!(
            cause,
            Errno::TIMEDOUT | Errno::HOSTUNREACH | Errno::PIPE | Errno::CONNRESET | Errno::PROTO
        );
        if !may_pass
            || self.rejections == TRIES
            || self.failures >= TRIES && self.started.elapsed() >= self.host_timeout
        {
            return Err(cause);
        }
        poller.tick_in(PAUSE);
        Ok(None)
    }

    fn advance(&mut self, poller: &Poller, token: u64) -> Result<Option<Reply>> {
        let attempt = match &mut self.attempt {
            Some(attempt) => attempt,
            None if self.failures > 0 && self.since.elapsed() < PAUSE => {
                poller.tick_in(PAUSE.saturating_sub(self.since.elapsed()));
                return Ok(None);
            }
            empty => {
                self.since = Instant::now();
                let socket = net::dial(self.address).map_err(errno)?;
                poller.watch(socket.as_fd(), token, EventFlags::OUT)?;
                empty.insert(Connection::new(socket))
            }
        };
        if !self.has_sent_hello {
            if !attempt.wire.socket.is_connected().map_err(errno)? {
                let Some(left) = self.patience.checked_sub(self.since.elapsed()) else {
                    self.patience = net::next_dial_patience(self.patience).min(LONGEST_PATIENCE);
                    return Err(Errno::TIMEDOUT);
                };
                poller.tick_in(left);
                return Ok(None);
            }
            // The peer uses these as soon as it has the hello, so their replies are awaited for as long as its host answers.
            if self.hello.serial == 0 || self.hello.replaces > 0 || self.first_cause.is_some() {
                net::keep_alive(&attempt.wire.socket, self.host_timeout).map_err(errno)?;
            }
            // A new socket has room for all of it.
            attempt.write(bytes_of(&self.hello), &[], false)?;
            poller.watch(attempt.as_fd(), token, EventFlags::IN)?;
            self.has_sent_hello = true;
        }
        let Ok(reply) = bytemuck::try_pod_read_unaligned::<Reply>(attempt.peek(size_of::<Reply>(), 0)?)
        else {
            if self.purpose == Purpose::Stripe || self.hello.serial == 0 && self.first_cause.is_some() {
                poller.tick_in(OPTIONAL_REPLY.checked_sub(self.since.elapsed()).ok_or(Errno::TIME)?);
            }
            return Ok(None);
        };
        attempt.consume(size_of::<Reply>());
        match reply.status {
            Reply::REFUSED if self.first_cause.is_none() => Ok(Some(reply)),
            Reply::EXHAUSTED => Err(Errno::MFILE),
            Reply::ACCEPTED if reply.is_signed(&self.key, &self.hello) => {
                if self.encrypts {
                    let finished =
                        self.initiator.take().and_then(|initiator| initiator.finish(&reply.answer));
                    let (cipher, secret) = finished.ok_or(Errno::ACCESS)?;
                    attempt.encrypt(Some(cipher));
                    self.key = secret;
                }
                Ok(Some(reply))
            }
            _ => Err(Errno::PROTO),
        }
    }
}

pub(super) fn errno(cause: io::Error) -> Errno {
    Errno::from_io_error(&cause).unwrap_or(Errno::IO)
}
