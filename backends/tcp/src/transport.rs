//! Decides which links get a turn, and what to sleep on.

use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use oxccl_backend::transport::{Completion, Delivery, Drain, Posted, Rest, Stream, Transfer, Transport};
use oxccl_backend::{Error, Result};
use rustix::event::epoll;

use crate::drain::Sockets;
use crate::hello::{Identity, Route};
use crate::link::Link;
use crate::lobby::Lobby;
use crate::watch::Survey;
use oxccl_os::net::WireAddress;

/// Up to this many busy links are simply tried. With more, it pays to ask first which are ready.
const FEW: usize = 2;

pub(crate) struct TcpTransport {
    me: Identity,
    links: Links,
    lobby: Lobby,
    /// The links that have transfers.
    busy: Vec<Route>,
    /// The links that were busy at the last rest, whose sockets may be in `epoll`.
    registered: Vec<Route>,
    epoll: OwnedFd,
    survey: Survey,
}

/// A link for each route, made on first use.
struct Links {
    addresses: Vec<WireAddress>,
    own_ip: IpAddr,
    sockets: Arc<Sockets>,
    by_route: Vec<Option<Box<Link>>>,
}

impl Links {
    fn get(&mut self, me: &Identity, route: Route) -> &mut Link {
        self.by_route[route.0].get_or_insert_with(|| {
            Link::new(
                me,
                route,
                self.addresses[route.peer()].seen_from(self.own_ip),
                Arc::clone(&self.sockets),
            )
            .into()
        })
    }
}

impl TcpTransport {
    pub fn new(me: Identity, own_ip: IpAddr, addresses: Vec<WireAddress>, lobby: Lobby) -> Result<Self> {
        let epoll = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|cause| Error::system("create an epoll set", cause))?;
        let sockets = Arc::new(Sockets::new(lobby.listener()));
        let links = Links {
            by_route: (0..Stream::COUNT * me.size).map(|_| None).collect(),
            addresses,
            own_ip,
            sockets,
        };
        Ok(Self {
            me,
            links,
            lobby,
            busy: Vec::new(),
            registered: Vec::new(),
            epoll,
            survey: Survey::default(),
        })
    }

    fn post(
        &mut self,
        transfer: &Transfer,
        post: impl FnOnce(&mut Link, &Identity) -> Result<Posted>,
    ) -> Result<Posted> {
        let route = Route::new(transfer.peer, transfer.stream);
        let link = self.links.get(&self.me, route);
        let was_busy = link.is_busy();
        let posted = post(link, &self.me)?;
        if !was_busy && link.is_busy() {
            self.busy.push(route);
        }
        Ok(posted)
    }

    fn any_busy(&mut self, test: impl Fn(&Link) -> bool) -> bool {
        self.busy.iter().any(|&route| test(self.links.get(&self.me, route)))
    }

    fn admit_callers(&mut self) -> Result<()> {
        let admit = &mut |route, watched| self.links.get(&self.me, route).admit(watched);
        self.lobby.attend(&self.me, &mut self.survey, admit)
    }

    fn stir_ready_links(&mut self) {
        for &route in &self.busy {
            let link = self.links.get(&self.me, route);
            link.is_stirred |= link.is_dial_overdue();
            link.sockets().for_each(|watched| self.survey.add(route.0, watched));
        }
        for route in self.survey.take() {
            self.links.get(&self.me, Route(route)).is_stirred = true;
        }
    }

    /// Leaves in `epoll` just the sockets that hold a transfer up.
    fn register_sockets(&mut self) -> rustix::io::Result<()> {
        let awaits_call = self.any_busy(Link::awaits_call);
        self.lobby.sockets().try_for_each(|watched| watched.register(&self.epoll, awaits_call))?;
        let stale = self.registered.len();
        self.registered.extend_from_slice(&self.busy);
        for &route in &self.registered {
            let link = self.links.get(&self.me, route);
            let is_busy = link.is_busy();
            link.sockets().try_for_each(|watched| watched.register(&self.epoll, is_busy))?;
        }
        self.registered.drain(..stale);
        Ok(())
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        let links = self.links.by_route.drain(..).flatten();
        links.flat_map(|link| link.into_connections()).for_each(|connection| connection.discard_input());
    }
}

// SAFETY: only its own methods touch a transfer, which it forgets as it reports or abandons it.
unsafe impl Transport for TcpTransport {
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted> {
        self.post(&transfer, |link, me| link.send(me, transfer))
    }

    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted> {
        self.post(&transfer, |link, _| {
            link.receive(transfer);
            Ok(Posted::Pending)
        })
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        if self.any_busy(Link::awaits_call) {
            self.admit_callers()?;
        }
        let try_all = self.busy.len() <= FEW;
        if !try_all {
            self.stir_ready_links();
        }
        let (mut moved, before) = (false, finished.len());
        for &route in &self.busy {
            let link = self.links.get(&self.me, route);
            if try_all || link.is_stirred {
                moved |= link.advance(&self.me, finished)?;
            }
        }
        if finished.len() > before {
            self.busy.retain(|&route| self.links.get(&self.me, route).is_busy());
        }
        Ok(moved)
    }

    fn rest(&mut self) -> Rest {
        if self.any_busy(|link| link.is_stirred) {
            return Rest::No;
        }
        if self.any_busy(Link::needs_polling) {
            return Rest::Briefly;
        }
        self.register_sockets().map_or(Rest::Briefly, |()| Rest::UntilWoken)
    }

    fn wakeup(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn delivery(&mut self, peer: usize, stream: Stream) -> Result<Delivery> {
        self.admit_callers()?;
        Ok(self.links.get(&self.me, Route::new(peer, stream)).delivery())
    }

    fn drain(&self) -> Option<Arc<dyn Drain>> {
        Some(Arc::clone(&self.links.sockets) as _)
    }

    fn abandon(&mut self) {
        // The kernel has copies of what it has taken, and only a poll touches the rest. The sockets stay
        // open, so that the peers learn the real cause before they see a connection end.
        self.busy.clear();
    }
}
