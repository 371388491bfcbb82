//! The listening side of the handshake.

use std::collections::VecDeque;
use std::time::Duration;

use oxccl_backend::{Error, Result, error};
use oxccl_os::net::{self, Socket};

use super::Participant;
use super::handshake::{ADDRESS_SERVER, Hello, Nonce, encryption_mismatch};
use super::link::{Link, PollSet, Tag};
use super::proof::{PROOF, Purpose};
use super::user::{self, User};
use crate::bootstrap::id::needs_secret;
use crate::config::backends::tcp::encryption::respond;
use crate::config::deadline::Deadline;
use crate::config::log::{Level, log};

/// Connections in mid-handshake. More wait in the kernel's queue.
const MAX_CALLERS: usize = 256;

/// How long a full listener waits for any caller to prove itself before it makes room. A rank that loses
/// its place calls again.
const PATIENCE: Duration = Duration::from_millis(100);

/// Finds the secret of the id that has this name.
pub(super) type Secrets<'a> = &'a dyn Fn(u64) -> Option<u128>;

/// A caller that holds the secret, and has made its request.
pub(super) struct Request {
    pub link: Link,
    pub hello: Hello,
    pub request: Vec<u8>,
}

struct Caller {
    link: Link,
    challenge: Nonce,
    proven: Option<Hello>,
}

pub(super) struct Listener {
    /// A rank, or [`ADDRESS_SERVER`].
    owner: u64,
    listeners: Vec<Socket>,
    /// Oldest first.
    callers: VecDeque<Caller>,
    patience: Deadline,
    host_timeout: Duration,
    /// See [`Participant::is_one_user`].
    is_one_user: bool,
    encrypts: bool,
}

impl Listener {
    pub fn new(owner: u64, listeners: Vec<Socket>, host_timeout: Duration) -> Self {
        let (callers, patience) = (VecDeque::new(), Deadline::after(PATIENCE));
        Self { owner, listeners, callers, patience, host_timeout, is_one_user: false, encrypts: false }
    }

    pub fn of_rank(participant: Participant<'_>, listeners: Vec<Socket>) -> Self {
        let listener = Self::new(participant.rank as u64, listeners, participant.settings.host_timeout);
        Self { is_one_user: participant.is_one_user, encrypts: participant.settings.encrypts, ..listener }
    }

    pub fn add_listeners(&mut self, listeners: Vec<Socket>) {
        self.listeners.extend(listeners);
    }

    /// Does all that needs no waiting. Strangers are turned away. It fails if a rank of this job calls
    /// from another host and there is no secret to know it by, or if it disagrees about encryption.
    pub fn answer(&mut self, secrets: Secrets<'_>) -> Result<Vec<Request>> {
        let (mut requests, was_stuck) = (Vec::new(), self.is_stuck());
        for _ in 0..self.callers.len() {
            let mut caller = self.callers.pop_front().expect("it was counted");
            match (caller.link.try_receive(0), caller.proven) {
                (Ok(None), _) => self.callers.push_back(caller),
                (Ok(Some(frame)), Some(hello)) => {
                    requests.push(Request { link: caller.link, hello, request: frame.body });
                }
                (Ok(Some(frame)), None) => {
                    caller.proven = self.check(&mut caller, &frame.body, secrets).inspect_err(|error| {
                        requests.iter().for_each(|incoming: &Request| incoming.link.report(error));
                    })?;
                    if caller.proven.is_some() {
                        self.callers.push_back(caller);
                        self.patience = Deadline::after(PATIENCE);
                    }
                }
                (Err(_), _) => {}
            }
        }
        if was_stuck && self.is_stuck() {
            self.evict_pending();
        }
        // Its failure would lose the requests, and it fails again on the next call.
        self.accept().or_else(|error| if requests.is_empty() { Err(error) } else { Ok(()) })?;
        Ok(requests)
    }

    pub fn watch<'a>(&'a self, watch: &mut PollSet<'a>) {
        self.callers.iter().for_each(|caller| watch.add(&caller.link.socket));
        if self.callers.len() < MAX_CALLERS {
            self.listeners.iter().for_each(|listener| watch.add(listener));
        } else {
            watch.wake_in(self.patience.left());
        }
    }

    /// Stops listening, but keeps those who have called by now.
    pub fn close(&mut self) {
        let _ = self.accept();
        self.listeners.clear();
    }

    /// Tells the remaining callers that hold the secret of `error`, if they are prompt.
    pub fn report_to_pending(mut self, secret: u128, error: &Error, deadline: Deadline) {
        while !self.callers.is_empty() && !deadline.left().is_zero() {
            let mut watch = PollSet::until(deadline);
            self.watch(&mut watch);
            watch.sleep();
            self.answer(&|_| Some(secret)).iter().flatten().for_each(|incoming| incoming.link.report(error));
        }
    }

    fn accept(&mut self) -> Result<()> {
        for listener in &self.listeners {
            while self.callers.len() < MAX_CALLERS
                && let Some(socket) =
                    net::accept(listener).map_err(|cause| Error::system("accept a rank", cause))?
            {
                let (link, challenge) = (Link::new(socket, self.host_timeout), oxccl_os::random::<Nonce>()?);
                link.tell(Tag::Handshake, &challenge);
                self.callers.push_back(Caller { link, challenge, proven: None });
                self.patience = Deadline::after(PATIENCE);
            }
        }
        // So that a flood at one listener cannot shut out the others.
        let first = self.listeners.len().min(1);
        self.listeners.rotate_left(first);
        Ok(())
    }

    fn is_stuck(&self) -> bool {
        self.callers.len() == MAX_CALLERS && self.patience.left().is_zero()
    }

    /// Hangs up on the older half of the callers, except those that hold the secret.
    fn evict_pending(&mut self) {
        let mut positions = 0..;
        self.callers.retain(|caller| positions.next() >= Some(MAX_CALLERS / 2) || caller.proven.is_some());
        self.patience = Deadline::after(PATIENCE);
    }

    /// Answers a caller's proof with this side's, or with a refusal.
    fn check(&self, caller: &mut Caller, shown: &[u8], secrets: Secrets<'_>) -> Result<Option<Hello>> {
        let Some((hello, rest)) = shown.split_at_checked(size_of::<Hello>()) else { return Ok(None) };
        let Some((proof, offer)) = rest.split_at_checked(PROOF) else { return Ok(None) };
        let (hello, owner): (Hello, _) = (bytemuck::pod_read_unaligned(hello), self.owner);
        let prove = |secret, purpose| hello.proof(secret, purpose, &caller.challenge);
        let user = || if self.is_one_user { user::at_other_end(&caller.link.socket) } else { User::Same };
        // The caller takes `InvalidArgument` to mean that it has found its job, and that no route will do.
        let refusal = match secrets(hello.name).filter(|_| hello.callee == owner) {
            Some(secret) if prove(secret, Purpose::Caller).matches(proof) => match user() {
                User::Same => return self.admit(caller, hello, secret, offer),
                User::Unknown => return Ok(None),
                User::Remote => {
                    caller.link.report(&needs_secret());
                    return Err(needs_secret());
                }
                User::Other => {
                    log!(Level::Warn, "turned away a process of another user");
                    user::refusal(owner)
                }
            },
            _ if owner == ADDRESS_SERVER && hello.callee == owner => {
                error!(Mismatch, "the id has been used, has expired, or is wrong")
            }
            Some(_) => {
                log!(Level::Warn, "turned away a process that does not hold the id's secret");
                error!(
                    InvalidArgument,
                    "rank {owner} turned this rank away: its id has the wrong secret, or their OXCCL_SECRET differs"
                )
            }
            None => error!(Mismatch, "another oxccl process listens there"),
        };
        caller.link.report(&refusal);
        Ok(None)
    }

    /// Sends this side's proof to a caller that holds the secret, and starts encryption if both want it.
    fn admit(&self, caller: &mut Caller, hello: Hello, secret: u128, offer: &[u8]) -> Result<Option<Hello>> {
        let Caller { link, challenge, .. } = caller;
        let prove = |purpose| hello.proof(secret, purpose, challenge).bytes();
        if self.encrypts && !offer.is_empty() {
            let Some((cipher, _, answer)) = respond(&prove(Purpose::Encryption), offer) else {
                return Ok(None);
            };
            link.tell(Tag::Handshake, &[&prove(Purpose::Listener)[..], &answer].concat());
            link.encrypt(cipher);
            return Ok(Some(hello));
        }
        link.tell(Tag::Handshake, &prove(Purpose::Listener));
        if self.encrypts || !offer.is_empty() {
            return Err(encryption_mismatch(hello, self.encrypts)).inspect_err(|error| link.report(error));
        }
        Ok(Some(hello))
    }
}
