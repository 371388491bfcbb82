//! The side of rank 0, which lets the others in.

use std::net::IpAddr;
use std::time::Duration;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Error, Result, error};
use oxccl_os::net::{self, Socket};

use super::door::{Door, Visitor};
use super::handshake::{Hello, RELEASE, release_name};
use super::link::{Tag, Watch};
use super::porter::Registration;
use super::resolver::Resolver;
use super::tree::{self, GRACE, Peer, Side, Tree, Welcome};
use super::{Meeting, listening, network};
use crate::bootstrap::id::{Reach, Venue};
use crate::config::deadline::{Deadline, names};

/// With this many guests on their way to other parents, the hub lets no more in.
const MAX_MOVING: usize = 64;

/// The hub's answer to a guest. If the parent is another guest, its [`Reach`] follows.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Placement {
    pub place: u32,
    pub parent: u32,
}

struct Hub<'a> {
    meeting: Meeting<'a>,
    door: Door,
    registration: Option<Registration>,
    /// Until it has found where to listen.
    resolver: Option<Resolver>,
    tree: Tree,
    /// By rank.
    has_come: Vec<bool>,
    /// How many ranks have come, which is the next one's place.
    arrivals: usize,
    /// By place: the ranks that will have children, and where they listen.
    parents: Vec<(u32, Vec<u8>)>,
    /// Guests that stay on the line until their parents have taken them, so that no death goes unseen.
    moving: Vec<Peer>,
    outward_ip: Option<IpAddr>,
}

/// Waits for every other rank, and stops listening, so that the id can be used again.
pub(super) fn gather(meeting: Meeting<'_>, listener: Socket) -> Result<(Tree, Welcome)> {
    let mut hub = Hub::open(meeting, listener)?;
    let outcome = hub.admit_all().and_then(|()| oxccl_os::random());
    let Hub { mut door, registration, tree, moving, outward_ip, .. } = hub;
    door.close();
    if let Some(registration) = registration {
        registration.end(meeting.id);
    }
    let outcome = outcome.and_then(|nonce| {
        let welcome = Welcome::new(nonce, outward_ip.unwrap_or_else(net::loopback));
        tree.send(Side::Children, bytemuck::bytes_of(&welcome)).map(|()| welcome)
    });
    if let Err(error) = &outcome {
        tree.report(error);
        moving.iter().for_each(|guest| guest.link.report(error));
        door.dismiss(meeting.secret, error, Deadline::after(GRACE));
    }
    outcome.map(|welcome| (tree, welcome))
}

impl<'a> Hub<'a> {
    fn open(meeting: Meeting<'a>, listener: Socket) -> Result<Self> {
        let Meeting { id, size, settings, .. } = meeting;
        let (mut listeners, registration) = match &id.venue {
            Venue::AskMaker(maker) => {
                let (listeners, own) =
                    if size > 1 { network::try_listen(settings) } else { Default::default() };
                (listeners, Some(Registration::new(meeting, maker, &own)))
            }
            _ => (Vec::new(), None),
        };
        listeners.push(listener);
        let resolver = match &id.venue {
            Venue::At { host, port } if size > 1 => Some(Resolver::new(host, *port)),
            _ => None,
        };
        Ok(Self {
            meeting,
            door: Door::of_rank(meeting, listeners),
            registration,
            resolver,
            tree: Tree::new(meeting),
            has_come: (0..size).map(|rank| rank == 0).collect(),
            arrivals: 1,
            parents: vec![(0, Vec::new())],
            moving: Vec::new(),
            outward_ip: None,
        })
    }

    fn admit_all(&mut self) -> Result<()> {
        let meeting @ Meeting { size, deadline, .. } = self.meeting;
        loop {
            self.listen_once_resolved()?;
            self.registration.iter_mut().try_for_each(Registration::poll)?;
            if self.moving.len() < MAX_MOVING {
                let mut visitors = self.door.answer(&|name| meeting.secret_for(name))?.into_iter();
                while let Some(visitor) = visitors.next() {
                    self.admit(visitor)
                        .inspect_err(|error| visitors.by_ref().for_each(|other| other.link.report(error)))?;
                }
            }
            let given_up = self.listen()?;
            if self.arrivals == size && self.moving.is_empty() {
                return Ok(());
            }
            if let Some(timeout) = given_up.or(deadline.left().is_zero().then(|| deadline.timeout())) {
                let missed = Deadline::after(timeout).missed(&self.missing());
                return Err(Error::new(missed.kind(), format!("{missed}{}", self.trouble())));
            }
            if self.tree.long_wait.is_due(deadline) {
                let awaited = names(&self.missing()) + &self.trouble();
                self.tree.long_wait.warn(&awaited);
            }
            self.sleep();
        }
    }

    fn listen_once_resolved(&mut self) -> Result<()> {
        let Some(resolver) = &mut self.resolver else { return Ok(()) };
        let addresses = resolver.poll()?;
        if !addresses.is_empty() {
            self.door.add_listeners(listening::listen_at(
                self.meeting,
                &resolver.host,
                &addresses,
                resolver.port,
            )?);
            self.resolver = None;
        }
        Ok(())
    }

    /// A holder of the secret that does not fit ends the start-up.
    fn admit(&mut self, Visitor { link, hello, request }: Visitor) -> Result<()> {
        let rank = self.check(hello, &request).inspect_err(|misfit| link.report(misfit))?;
        let (place, size) = (self.arrivals, self.meeting.size);
        self.has_come[rank] = true;
        self.arrivals += 1;
        self.outward_ip = self.outward_ip.or_else(|| link.outward_ip());
        if tree::has_children(place, size) {
            self.parents.push((rank as u32, request));
        }
        let (parent, reach) = &self.parents[tree::parent_place(place, size)];
        let placement = Placement { place: place as u32, parent: *parent };
        link.tell(Tag::Handshake, &[bytemuck::bytes_of(&placement), reach].concat());
        if *parent == 0 { &mut self.tree.children } else { &mut self.moving }.push(Peer::new(rank, link));
        Ok(())
    }

    fn check(&self, Hello { release, rank, size, .. }: Hello, reach: &[u8]) -> Result<usize> {
        let own_size = self.meeting.size;
        Err(if release != RELEASE {
            error!(
                Mismatch,
                "rank {rank} runs oxccl {}, but rank 0 runs {}",
                release_name(release),
                crate::VERSION
            )
        } else if size != own_size as u64 {
            error!(Mismatch, "rank {rank} says that there are {size} ranks, but rank 0 says {own_size}")
        } else if rank >= size || Reach::from_bytes(reach).is_none() {
            tree::out_of_step(rank as usize)
        } else if self.has_come[rank as usize] {
            duplicate(rank)
        } else {
            return Ok(rank as usize);
        })
    }

    /// Takes in what the guests have sent. If one has given up, returns its timeout.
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
        let mut watch = Watch::until(self.meeting.deadline);
        self.tree.watch(&mut watch);
        self.moving.iter().for_each(|guest| watch.add(&guest.link.socket));
        self.registration.iter().for_each(|registration| registration.watch(&mut watch));
        self.resolver.iter().for_each(|resolver| resolver.watch(&mut watch));
        if self.moving.len() < MAX_MOVING {
            self.door.watch(&mut watch);
        }
        watch.sleep();
    }

    /// Those who never came, or else those who are still moving.
    fn missing(&self) -> Vec<usize> {
        let absent: Vec<_> = (0..self.has_come.len()).filter(|&rank| !self.has_come[rank]).collect();
        if absent.is_empty() { self.moving.iter().map(|guest| guest.rank).collect() } else { absent }
    }

    fn trouble(&self) -> String {
        let Meeting { id, settings, is_one_user, .. } = self.meeting;
        let trouble = match (&self.registration, &self.resolver) {
            (Some(registration), _) => registration.trouble(&settings.network_advice()),
            (_, Some(resolver)) => resolver.trouble(),
            _ => (is_one_user && id.venue != Venue::Local)
                .then(|| crate::bootstrap::id::needs_secret().to_string()),
        };
        trouble.map(|trouble| format!("; {trouble}")).unwrap_or_default()
    }
}

pub(super) fn duplicate(rank: u64) -> Error {
    error!(Mismatch, "two processes or threads claim to be rank {rank}")
}
