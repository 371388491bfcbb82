//! The side of rank 0, which lets the others in.

use std::net::IpAddr;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Error, Result, error};
use oxccl_os::net::{self, Socket};

use super::address_server::Registration;
use super::handshake::{Hello, RELEASE, release_name};
use super::link::{PollSet, Tag};
use super::listener::{Listener, Request};
use super::resolver::Resolver;
use super::tree::{self, GRACE, Peer, Side, Start, Tree};
use super::{Participant, network, root_address};
use crate::bootstrap::id::{Addresses, RootLocation};
use crate::config::deadline::{Deadline, names};

/// With this many clients on their way to other parents, the root lets no more in.
const MAX_MOVING: usize = 64;

/// The root's answer to a client. If the parent is another client, its [`Addresses`] follows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Placement {
    pub place: u32,
    pub parent: u32,
}

struct Root<'a> {
    participant: Participant<'a>,
    listener: Listener,
    registration: Option<Registration>,
    /// Until it has found where to listen.
    resolver: Option<Resolver>,
    tree: Tree,
    /// By rank.
    has_joined: Vec<bool>,
    /// How many ranks have come, which is the next one's place.
    arrivals: usize,
    /// By place: the ranks that will have children, and where they listen.
    parents: Vec<(u32, Vec<u8>)>,
    /// Guests that stay on the line until their parents have taken them, so that no death goes unseen.
    moving: Vec<Peer>,
    external_ip: Option<IpAddr>,
}

/// Waits for every other rank, and stops listening, so that the id can be used again.
pub(super) fn gather(participant: Participant<'_>, listener: Socket) -> Result<(Tree, Start)> {
    let mut root = Root::open(participant, listener)?;
    let outcome = root.admit_all().and_then(|()| oxccl_os::random());
    let Root { mut listener, registration, tree, moving, external_ip, .. } = root;
    listener.close();
    if let Some(registration) = registration {
        registration.end(participant.id);
    }
    let outcome = outcome.and_then(|nonce| {
        let start = Start::new(nonce, external_ip.unwrap_or_else(net::loopback));
        tree.send(Side::Children, bytemuck::bytes_of(&start)).map(|()| start)
    });
    if let Err(error) = &outcome {
        tree.report(error);
        moving.iter().for_each(|client| client.link.report(error));
        listener.report_to_pending(participant.secret, error, Deadline::after(GRACE));
    }
    outcome.map(|start| (tree, start))
}

impl<'a> Root<'a> {
    fn open(participant: Participant<'a>, listener: Socket) -> Result<Self> {
        let Participant { id, size, settings, .. } = participant;
        let (mut listeners, registration) = match &id.root_location {
            RootLocation::AskMaker(maker) => {
                let (listeners, own) =
                    if size > 1 { network::try_listen(settings) } else { Default::default() };
                (listeners, Some(Registration::new(participant, maker, &own)))
            }
            _ => (Vec::new(), None),
        };
        listeners.push(listener);
        let resolver = match &id.root_location {
            RootLocation::At { host, port } if size > 1 => Some(Resolver::new(host, *port)),
            _ => None,
        };
        Ok(Self {
            participant,
            listener: Listener::of_rank(participant, listeners),
            registration,
            resolver,
            tree: Tree::new(participant),
            has_joined: (0..size).map(|rank| rank == 0).collect(),
            arrivals: 1,
            parents: vec![(0, Vec::new())],
            moving: Vec::new(),
            external_ip: None,
        })
    }

    fn admit_all(&mut self) -> Result<()> {
        let participant @ Participant { size, deadline, .. } = self.participant;
        loop {
            self.listen_once_resolved()?;
            self.registration.iter_mut().try_for_each(Registration::poll)?;
            if self.moving.len() < MAX_MOVING {
                let mut requests = self.listener.answer(&|name| participant.secret_for(name))?.into_iter();
                while let Some(incoming) = requests.next() {
                    self.admit(incoming)
                        .inspect_err(|error| requests.by_ref().for_each(|other| other.link.report(error)))?;
                }
            }
            let given_up = self.listen()?;
            if self.arrivals == size && self.moving.is_empty() {
                return Ok(());
            }
            if let Some(timeout) = given_up.or(deadline.left().is_zero().then(|| deadline.timeout())) {
                let missed = Deadline::after(timeout).missed(&self.missing());
                return Err(Error::new(missed.kind(), format!("{missed}{}", self.diagnosis())));
            }
            if self.tree.long_wait.is_due(deadline) {
                let awaited = names(&self.missing()) + &self.diagnosis();
                self.tree.long_wait.warn(&awaited);
            }
            self.sleep();
        }
    }

    fn listen_once_resolved(&mut self) -> Result<()> {
        let Some(resolver) = &mut self.resolver else { return Ok(()) };
        let addresses = resolver.poll()?;
        if !addresses.is_empty() {
            self.listener.add_listeners(root_address::listen_at(
                self.participant,
                &resolver.host,
                &addresses,
                resolver.port,
            )?);
            self.resolver = None;
        }
        Ok(())
    }

    /// A holder of the secret that does not fit ends the start-up.
    fn admit(&mut self, Request { link, hello, request }: Request) -> Result<()> {
        let rank = self.check(hello, &request).inspect_err(|misfit| link.report(misfit))?;
        let (place, size) = (self.arrivals, self.participant.size);
        self.has_joined[rank] = true;
        self.arrivals += 1;
        self.external_ip = self.external_ip.or_else(|| link.external_ip());
        if tree::has_children(place, size) {
            self.parents.push((rank as u32, request));
        }
        let (parent, advertised) = &self.parents[tree::parent_place(place, size)];
        let placement = Placement { place: place as u32, parent: *parent };
        link.tell(Tag::Handshake, &[bytemuck::bytes_of(&placement), advertised].concat());
        if *parent == 0 { &mut self.tree.children } else { &mut self.moving }.push(Peer::new(rank, link));
        Ok(())
    }

    fn check(&self, Hello { release, rank, size, .. }: Hello, advertised: &[u8]) -> Result<usize> {
        let own_size = self.participant.size;
        Err(if release != RELEASE {
            error!(
                Mismatch,
                "rank {rank} runs oxccl {}, but rank 0 runs {}",
                release_name(release),
                crate::VERSION
            )
        } else if size != own_size as u64 {
            error!(Mismatch, "rank {rank} says that there are {size} ranks, but rank 0 says {own_size}")
        } else if rank >= size || Addresses::from_bytes(advertised).is_none() {
            tree::out_of_step(rank as usize)
        } else if self.has_joined[rank as usize] {
            duplicate(rank)
        } else {
            return Ok(rank as usize);
        })
    }

    /// Takes in what the clients have sent. If one has given up, returns its timeout.
    fn listen(&mut self) -> Result<Option<Duration>> {
        let mut given_up = self.tree.listen(0)?;
        for index in (0..self.moving.len()).rev() {
            given_up = self.moving[index].listen(0)?.or(given_up);
            if self.moving[index].take(Tag::Ready)?.is_some() {
                self.moving.swap_remove(index);
            }
        }
        Ok(given_up)
    }

    fn sleep(&self) {
        let mut watch = PollSet::until(self.participant.deadline);
        self.tree.watch(&mut watch);
        self.moving.iter().for_each(|client| watch.add(&client.link.socket));
        self.registration.iter().for_each(|registration| registration.watch(&mut watch));
        self.resolver.iter().for_each(|resolver| resolver.watch(&mut watch));
        if self.moving.len() < MAX_MOVING {
            self.listener.watch(&mut watch);
        }
        watch.sleep();
    }

    /// Those who never came, or else those who are still moving.
    fn missing(&self) -> Vec<usize> {
        let absent: Vec<_> = (0..self.has_joined.len()).filter(|&rank| !self.has_joined[rank]).collect();
        if absent.is_empty() { self.moving.iter().map(|client| client.rank).collect() } else { absent }
    }

    fn diagnosis(&self) -> String {
        let Participant { id, settings, is_one_user, .. } = self.participant;
        let diagnosis = match (&self.registration, &self.resolver) {
            (Some(registration), _) => registration.diagnosis(&settings.network_advice()),
            (_, Some(resolver)) => resolver.diagnosis(),
            _ => (is_one_user && id.root_location != RootLocation::Local)
                .then(|| crate::bootstrap::id::needs_secret().to_string()),
        };
        diagnosis.map(|diagnosis| format!("; {diagnosis}")).unwrap_or_default()
    }
}

pub(super) fn duplicate(rank: u64) -> Error {
    error!(Mismatch, "two processes or threads claim to be rank {rank}")
}
