//! The calling side of the handshake, over whichever of several routes leads to the callee.

use std::io::ErrorKind::{
    ConnectionRefused, ConnectionReset, HostUnreachable, TimedOut, UnexpectedEof, WouldBlock,
};
use std::net::SocketAddr;
use std::time::Duration;
use std::{io, mem};

use oxccl_backend::{Error, ErrorKind, Result, error};
use oxccl_os::net;
use rustix::io::Errno;

use super::frame::gibberish;
use super::handshake::{ADDRESS_SERVER, Hello, RELEASE, encryption_mismatch};
use super::link::{Frame, Link, PollSet, Tag};
use super::proof::{PROOF, Proof, Purpose};
use super::user::{self, User};
use super::{Participant, network};
use crate::bootstrap::id::{Addresses, needs_secret};
use crate::config::backends::tcp::encryption::{Initiator, forgery};
use crate::config::deadline::Deadline;

/// How long a route has to itself before the next one is tried too.
const HEAD_START: Duration = Duration::from_millis(100);

/// How often every route must fail before a callee that was listening counts as lost.
const TRIES: u32 = 5;

/// No link has a longer round trip.
const LONGEST_DIAL: Duration = Duration::from_secs(3);

const MAX_ROUTES: usize = 16;

#[derive(PartialEq)]
enum Target {
    Unix(String),
    Tcp(SocketAddr),
}

enum Awaited {
    Connection,
    Challenge,
    Proof(Box<Proof>, Option<Initiator>),
    Answer,
}

struct Call {
    link: Link,
    awaited: Awaited,
    /// From its start, for as long as it may go unanswered by the callee's host.
    patience: Deadline,
}

struct Route {
    target: Target,
    /// Nobody else should listen there, so to be turned away is final.
    is_certain: bool,
    call: Option<Call>,
    pause: Deadline,
    /// Some oxccl process has listened there.
    was_open: bool,
    failures: u32,
    last_failure: Option<io::Error>,
    dial_patience: Duration,
    /// Since the first of the dials in a row that have had no answer at all.
    silence: Option<Deadline>,
}

/// Why a call ended with no answer.
enum Failure {
    Retry(io::Error),
    Rejected(Error),
    Failed(Error),
}

impl From<io::Error> for Failure {
    fn from(cause: io::Error) -> Self {
        match Errno::from_io_error(&cause) {
            // No other route would fare better.
            Some(Errno::MFILE | Errno::NFILE) => Self::Failed(Error::system("open a socket", cause)),
            _ => Self::Retry(cause),
        }
    }
}

/// Makes a request of a callee, and keeps trying until it is answered.
pub(super) struct Connector {
    secret: u128,
    hello: Hello,
    request: Vec<u8>,
    /// Best first.
    routes: Vec<Route>,
    /// Addresses that were offered, but lead to this host.
    skipped: Vec<SocketAddr>,
    age: Deadline,
    host_timeout: Duration,
    is_one_user: bool,
    encrypts: bool,
    /// No address that the user has named is this host's.
    is_remote: bool,
}

impl Connector {
    /// Starts with the callee's Unix socket as the only route.
    pub fn new(participant: Participant<'_>, callee: u64, socket_name: String, request: Vec<u8>) -> Self {
        let Participant { id, rank, size, settings, is_one_user, .. } = participant;
        let (rank, size) = (rank as u64, size as u64);
        let hello = Hello { release: RELEASE, rank, size, name: id.name, callee, nonce: [0; 16] };
        let (routes, skipped, age) = (Vec::new(), Vec::new(), Deadline::after(Duration::MAX));
        // An id's maker need not be a rank, nor have the ranks' environment.
        let (secret, host_timeout) =
            (if callee == ADDRESS_SERVER { id.secret } else { participant.secret }, settings.host_timeout);
        let encrypts = settings.encrypts && callee != ADDRESS_SERVER;
        let mut connector = Self {
            secret,
            hello,
            request,
            routes,
            skipped,
            age,
            host_timeout,
            is_one_user,
            encrypts,
            is_remote: true,
        };
        connector.add(Target::Unix(socket_name), callee != ADDRESS_SERVER);
        connector
    }

    /// Adds the routes that the callee has offered. It was listening by then.
    pub fn add_addresses(&mut self, advertised: &Addresses) {
        self.routes.iter_mut().for_each(|route| route.failures = 0);
        self.age = Deadline::after(Duration::MAX);
        for address in advertised.addresses() {
            if network::is_own(address) {
                self.skipped.push(address);
            } else {
                net::on_every_link(address)
                    .into_iter()
                    .for_each(|address| self.add(Target::Tcp(address), false));
            }
        }
    }

    /// Adds a route that the user has named.
    pub fn add_address(&mut self, mut address: SocketAddr) {
        if address.ip().is_unspecified() {
            address.set_ip(net::loopback());
        }
        self.is_remote &= !network::is_own(address);
        net::on_every_link(address).into_iter().for_each(|address| self.add(Target::Tcp(address), true));
    }

    /// Whether the callee is known to be on another host, and there is no secret to know it by.
    pub fn lacks_secret(&self) -> bool {
        self.is_one_user && self.is_remote && self.routes.len() > 1
    }

    fn add(&mut self, target: Target, is_certain: bool) {
        if self.routes.len() < MAX_ROUTES && self.routes.iter().all(|route| route.target != target) {
            let (call, pause, last_failure) = (None, Deadline::after(Duration::ZERO), None);
            self.routes.push(Route {
                target,
                is_certain,
                call,
                pause,
                was_open: false,
                failures: 0,
                last_failure,
                dial_patience: net::FIRST_DIAL_PATIENCE,
                silence: None,
            });
        }
    }

    /// Does all that needs no waiting. After an answer, it goes on to ask again.
    pub fn poll(&mut self) -> Result<Option<(Link, Vec<u8>)>> {
        for index in 0..self.routes.len() {
            if self.routes[index].call.is_none() && !self.time_to_call(index).is_zero() {
                continue;
            }
            let outcome = self.advance(index);
            let pause = self.pause(index);
            let route = &mut self.routes[index];
            if outcome.is_err() {
                // Or a later poll could take the next frame of one that has proved nothing for the answer.
                route.call = None;
            }
            let cause = match outcome {
                Ok(None) => continue,
                Ok(Some(answer)) => {
                    let link = route.call.take().expect("it brought the answer").link;
                    (route.failures, route.last_failure) = (0, None);
                    self.routes.iter_mut().for_each(|route| route.pause = pause);
                    self.routes[..=index].rotate_right(1);
                    return Ok(Some((link, answer)));
                }
                Err(Failure::Failed(error)) => return Err(error),
                Err(Failure::Rejected(error))
                    if route.is_certain || error.kind() == ErrorKind::InvalidArgument =>
                {
                    return Err(error);
                }
                Err(Failure::Rejected(error)) => io::Error::other(error),
                Err(Failure::Retry(cause)) => cause,
            };
            // A crowded callee hangs up on slow callers, or has no room in its queue.
            let is_overloaded = matches!(cause.kind(), UnexpectedEof | ConnectionReset) && route.was_open
                || cause.kind() == WouldBlock;
            let may_be_loss = matches!(cause.kind(), TimedOut | HostUnreachable)
                && route.silence.is_some_and(|silence| !silence.left().is_zero());
            route.failures = route.failures.saturating_add(u32::from(!is_overloaded && !may_be_loss));
            (route.pause, route.last_failure) = (pause, Some(cause));
        }
        Ok(None)
    }

    pub fn watch<'a>(&'a self, watch: &mut PollSet<'a>) {
        for (index, route) in self.routes.iter().enumerate() {
            match &route.call {
                Some(Call { link, awaited: Awaited::Connection, .. }) => watch.add_dial(&link.socket),
                Some(call) => watch.add(&call.link.socket),
                None => watch.wake_in(self.time_to_call(index)),
            }
        }
    }

    /// The callee was seen to listen, and has stopped.
    pub fn has_gone(&self) -> bool {
        let is_refused = |cause: &io::Error| cause.kind() == ConnectionRefused;
        let is_shut =
            |route: &Route| route.call.is_none() && route.last_failure.as_ref().is_some_and(is_refused);
        self.routes.iter().any(|route| route.is_certain && route.was_open && is_shut(route))
    }

    pub fn has_failed_everywhere(&self) -> bool {
        self.routes.iter().all(|route| route.failures >= TRIES) && !self.has_asked()
    }

    pub fn is_calling_this_host(&self) -> bool {
        self.routes.iter().any(|route| route.call.is_some() && matches!(route.target, Target::Unix(_)))
    }

    /// What became of each address, if there are any.
    pub fn describe_routes(&self) -> Option<String> {
        let mut lines = Vec::new();
        for route in &self.routes {
            match (&route.target, &route.last_failure) {
                (Target::Tcp(address), Some(cause)) => lines.push(format!("{address}: {cause}")),
                (Target::Tcp(address), None) => lines.push(format!("{address}: no answer")),
                (Target::Unix(_), Some(cause)) if cause.get_ref().is_some() => {
                    lines.push(format!("this host: {cause}"))
                }
                (Target::Unix(_), _) => {}
            }
        }
        lines.extend(self.skipped.iter().map(|address| format!("{address}: this host's own address")));
        (!lines.is_empty()).then(|| lines.join("; "))
    }

    fn has_asked(&self) -> bool {
        self.routes.iter().flat_map(|route| &route.call).any(|call| matches!(call.awaited, Awaited::Answer))
    }

    fn time_to_call(&self, index: usize) -> Duration {
        if self.has_asked() {
            return Duration::MAX;
        }
        let earlier = self.routes[..index].iter().flat_map(|route| &route.call);
        earlier
            .map(|call| HEAD_START.saturating_sub(call.patience.elapsed()))
            .fold(self.routes[index].pause.left(), Duration::max)
    }

    /// Grows with the wait, and with the job, so that a listener is not swamped.
    fn pause(&self, index: usize) -> Deadline {
        let (shortest, longest) = match self.routes[index].target {
            Target::Unix(_) if self.hello.callee != ADDRESS_SERVER => {
                (Duration::from_micros(100), Duration::from_millis(20))
            }
            _ => {
                let longest = Duration::from_micros(200 * self.hello.size.max(500));
                (longest / 32, longest)
            }
        };
        Deadline::after((self.age.elapsed() / 8).clamp(shortest, longest))
    }

    fn advance(&mut self, index: usize) -> Result<Option<Vec<u8>>, Failure> {
        let route = &mut self.routes[index];
        let call = match &mut route.call {
            Some(call) => call,
            empty => {
                let socket = match &route.target {
                    Target::Unix(name) => {
                        let socket = network::dial_locally(name)?;
                        (route.was_open, route.last_failure) = (true, None);
                        socket
                    }
                    Target::Tcp(address) => {
                        route.silence.get_or_insert(Deadline::after(self.host_timeout));
                        net::dial(*address)?
                    }
                };
                let (link, patience) =
                    (Link::new(socket, self.host_timeout), Deadline::after(route.dial_patience));
                empty.insert(Call { link, awaited: Awaited::Connection, patience })
            }
        };
        if matches!(call.awaited, Awaited::Connection) {
            if matches!(route.target, Target::Tcp(_)) && !call.link.socket.is_connected()? {
                if call.patience.left().is_zero() {
                    route.dial_patience = net::next_dial_patience(route.dial_patience).min(LONGEST_DIAL);
                    return Err(io::Error::new(TimedOut, "no answer").into());
                }
                return Ok(None);
            }
            // The listener speaks first, but not before it has had a packet from here. Unlike the last one of
            // TCP's handshake, data is soon sent again if it is lost.
            call.link.begin(Tag::Handshake);
            call.awaited = Awaited::Challenge;
        }
        let Some(frame) = call.link.try_receive(0)? else { return Ok(None) };
        match (mem::replace(&mut call.awaited, Awaited::Answer), frame.failure(), frame) {
            (Awaited::Answer, Some(error), _) => return Err(Failure::Failed(error)),
            (Awaited::Proof(..), Some(error), _) => return Err(Failure::Rejected(error)),
            (Awaited::Challenge, _, Frame { tag: Tag::Handshake, body: challenge }) => {
                // A refusal from before it listened must not be taken for its end.
                (route.was_open, route.last_failure, route.silence) = (true, None, None);
                route.dial_patience = net::FIRST_DIAL_PATIENCE;
                let hello = Hello { nonce: oxccl_os::random().map_err(Failure::Failed)?, ..self.hello };
                let prove = |purpose| hello.proof(self.secret, purpose, &challenge);
                let mut body = [bytemuck::bytes_of(&hello), &prove(Purpose::Caller).bytes()].concat();
                let offered = self.encrypts.then(|| Initiator::new(&prove(Purpose::Encryption).bytes()));
                let (initiator, offer) = offered.flatten().unzip();
                body.extend(offer.iter().flatten());
                call.link.tell(Tag::Handshake, &body);
                call.awaited = Awaited::Proof(Box::new(prove(Purpose::Listener)), initiator);
            }
            (Awaited::Proof(expected, initiator), _, Frame { tag: Tag::Handshake, body }) => {
                let (shown, answer) = body.split_at(body.len().min(PROOF));
                if !expected.matches(shown) {
                    let callee = self.hello.callee;
                    let role = if callee == ADDRESS_SERVER {
                        "the id's maker".into()
                    } else {
                        format!("rank {callee}")
                    };
                    let error =
                        error!(Mismatch, "the process that answers as {role} does not hold the id's secret");
                    return Err(Failure::Rejected(error));
                }
                match if self.is_one_user { user::at_other_end(&call.link.socket) } else { User::Same } {
                    User::Same => {}
                    User::Other => return Err(Failure::Failed(user::refusal(self.hello.callee))),
                    User::Remote => return Err(Failure::Failed(needs_secret())),
                    User::Unknown => return Err(io::Error::other("its user is unknown").into()),
                }
                if self.encrypts {
                    let Some((cipher, _)) = initiator.and_then(|initiator| initiator.finish(answer)) else {
                        return Err(Failure::Failed(match answer {
                            [] => encryption_mismatch(self.hello, false),
                            _ => forgery(self.hello.callee as usize),
                        }));
                    };
                    call.link.encrypt(cipher);
                }
                call.link.tell(Tag::Handshake, &self.request);
                let others = self.routes.iter_mut().enumerate().filter(|&(other, _)| other != index);
                others.for_each(|(_, route)| route.call = None);
            }
            (Awaited::Answer, _, Frame { tag: Tag::Handshake, body }) => return Ok(Some(body)),
            _ => return Err(gibberish().into()),
        }
        Ok(None)
    }
}
