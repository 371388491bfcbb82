//! One rank's [`Transport`]: a data channel to and from each peer for each stream, opened on first use.

use std::mem;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::task::Waker;

use oxccl_backend::transport::{
    Completion, Delivery, Drain, Endpoint, Key, Posted, Rest, Stream, Transfer, Transport,
};
use oxccl_backend::{Error, Result, error};
use oxccl_os::process::lock;
use rustix::io::Errno;

use crate::data::{self, Direction, Multiplexer};
use crate::encryption::forgery;
use crate::handshake::Address;
use crate::mailbox::{ChannelId, Event};
use crate::member::Member;
use crate::poller::PollSet;

/// Up to this many busy channels are simply tried. With more, it pays to ask first which sockets are ready.
const FEW: usize = 3;

/// A peer's routes are numbered by stream and direction, in this many bits.
const ROUTE_BITS: u32 = 3;

/// Where a rank's transport can be reached.
pub struct TcpEndpoint(Arc<Member>);

impl TcpEndpoint {
    /// The transport shares the node and the key of `member`.
    pub fn new(member: &Member) -> Self {
        Self(Arc::new(member.for_transport()))
    }

    /// Where the process listens for data connections.
    pub fn local_address(&self) -> SocketAddr {
        self.0.node.data_listener
    }
}

impl Endpoint for TcpEndpoint {
    fn describe(&self) -> String {
        format!("TCP at {}", self.local_address())
    }

    fn address(&self) -> Vec<u8> {
        bytemuck::bytes_of(&self.0.address()).to_vec()
    }

    fn connect(self: Box<Self>, rank: usize, addresses: &[&[u8]], _: Key) -> Result<Box<dyn Transport>> {
        let mut peers = Vec::with_capacity(addresses.len());
        for (peer, bytes) in addresses.iter().enumerate() {
            let address = bytemuck::try_pod_read_unaligned(bytes);
            peers.push(address.map_err(|_| error!(Mismatch, "rank {peer} has no TCP address"))?);
        }
        let routes = Routes(peers.iter().map(|_| None).collect());
        let (busy, opening, tagged, poll_set) = Default::default();
        let member = self.0;
        Ok(Box::new(TcpTransport {
            member,
            rank,
            peers,
            routes,
            busy,
            opening,
            tagged,
            is_probing: false,
            poll_set,
        }))
    }
}

/// A peer, a stream and a direction.
#[derive(Clone, Copy, PartialEq)]
struct RouteId(usize);

impl RouteId {
    #[inline]
    fn new(peer: usize, stream: usize, direction: Direction) -> Self {
        Self(peer << ROUTE_BITS | stream << 1 | direction as usize)
    }

    #[inline]
    fn peer(self) -> usize {
        self.0 >> ROUTE_BITS
    }

    #[inline]
    fn direction(self) -> Direction {
        if self.0 & 1 == 0 { Direction::Outbound } else { Direction::Inbound }
    }
}

#[derive(Default)]
struct Route {
    channel: Option<(Arc<Mutex<Multiplexer>>, ChannelId)>,
    /// The transfers that were posted before there was a channel.
    waiting: Vec<Transfer>,
    /// Why there will be none.
    error: Option<Errno>,
    is_busy: bool,
    /// It may get further although its sockets are not ready.
    must_try: bool,
}

/// By peer, each made on first use.
struct Routes(Vec<Option<Box<[Route; 2 * Stream::COUNT]>>>);

impl Routes {
    #[inline]
    fn get(&mut self, id: RouteId) -> &mut Route {
        const { assert!(2 * Stream::COUNT <= 1 << ROUTE_BITS) };
        &mut self.0[id.peer()].get_or_insert_default()[id.0 % (1 << ROUTE_BITS)]
    }
}

struct TcpTransport {
    member: Arc<Member>,
    rank: usize,
    peers: Vec<Address>,
    routes: Routes,
    /// The routes that have transfers.
    busy: Vec<RouteId>,
    /// The channels that peers have yet to accept.
    opening: Vec<(ChannelId, RouteId)>,
    /// The inbound routes of [`Stream::Tagged`] that have a channel.
    tagged: Vec<RouteId>,
    /// There has been a probe since the last rest.
    is_probing: bool,
    poll_set: PollSet,
}

impl TcpTransport {
    /// # Safety
    /// As for [`Transport::send`] or [`Transport::receive`].
    #[inline]
    unsafe fn post(&mut self, transfer: Transfer, direction: Direction, has_more: bool) -> Posted {
        let id = RouteId::new(transfer.peer, transfer.stream as usize, direction);
        let route = self.routes.get(id);
        match (&route.channel, direction) {
            (Some((data, channel)), Direction::Outbound) => {
                // SAFETY: by this function's own condition.
                if unsafe { lock(data).send(*channel, transfer, has_more) } == Posted::Done {
                    return Posted::Done;
                }
            }
            // SAFETY: as above.
            (Some((data, channel)), Direction::Inbound) => unsafe { lock(data).receive(*channel, transfer) },
            (None, _) => {
                if direction == Direction::Outbound && route.waiting.is_empty() && route.error.is_none() {
                    let peer = (transfer.peer, self.peers[transfer.peer]);
                    self.opening.push((self.member.open(self.rank, peer, transfer.stream as u32), id));
                }
                route.waiting.push(transfer);
            }
        }
        route.must_try = true;
        if !mem::replace(&mut route.is_busy, true) {
            self.busy.push(id);
        }
        Posted::Pending
    }

    #[inline]
    fn handle_events(&mut self) -> Result<()> {
        while self.member.mailbox.has_events() {
            self.member.next_event().map_or(Ok(()), |event| self.handle(event))?;
        }
        Ok(())
    }

    #[cold]
    fn handle(&mut self, event: Event) -> Result<()> {
        match event {
            Event::Incoming { channel, peer, purpose }
                if peer < self.peers.len() && (purpose as usize) < Stream::COUNT =>
            {
                let id = RouteId::new(peer, purpose as usize, Direction::Inbound);
                if self.attach(id, channel) && purpose == Stream::Tagged as u32 {
                    self.tagged.push(id);
                }
            }
            Event::Incoming { channel, .. } => self.member.close(channel),
            Event::Accepted(channel) => _ = self.take_opening(channel).map(|id| self.attach(id, channel)),
            Event::Closed(channel, cause) => {
                let Some(id) = self.take_opening(channel) else { return Ok(()) };
                if matches!(cause, Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS) {
                    return Err(Error::system(&format!("connect to rank {}", id.peer()), cause));
                }
                let route = self.routes.get(id);
                (route.error, route.must_try) = (Some(cause), true);
            }
            Event::Message(..) | Event::Readable | Event::Warning(_) => {}
        }
        Ok(())
    }

    fn take_opening(&mut self, channel: ChannelId) -> Option<RouteId> {
        let index = self.opening.iter().position(|&(opening, _)| opening == channel)?;
        Some(self.opening.swap_remove(index).1)
    }

    /// Hands the route's waiting transfers to its new channel. Returns false if it has one already.
    fn attach(&mut self, id: RouteId, channel: ChannelId) -> bool {
        let (route, data) = (self.routes.get(id), self.member.node.state().multiplexer(channel).cloned());
        let Some(data) = data.filter(|_| route.channel.is_none()) else {
            self.member.close(channel);
            return false;
        };
        for transfer in mem::take(&mut route.waiting) {
            // SAFETY: whoever posted the transfer has promised as much.
            unsafe { lock(&data).post(channel, id.direction(), transfer) };
        }
        (route.channel, route.must_try) = (Some((data, channel)), true);
        true
    }

    /// Marks those of `routes` whose sockets are ready.
    fn find_ready(routes: &mut Routes, ids: &[RouteId], set: &mut PollSet, is_probe: bool) {
        for &id in ids {
            let route = routes.get(id);
            if let Some((data, channel)) = &route.channel {
                let mut data = lock(data);
                data.add_sockets(set, id.0, id.direction(), is_probe.then_some(*channel));
                route.must_try |= id.direction() == Direction::Inbound
                    && data.can_read_buffered(is_probe.then_some(*channel));
            }
        }
        set.take_ready().for_each(|id| routes.get(RouteId(id)).must_try = true);
    }
}

impl Drop for TcpTransport {
    fn drop(&mut self) {
        self.member.leave();
    }
}

// SAFETY: a transfer's memory is touched only under its multiplexer's lock, under which it is reported and abandoned too.
unsafe impl Transport for TcpTransport {
    unsafe fn send(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: by this function's own condition.
        Ok(unsafe { self.post(transfer, Direction::Outbound, false) })
    }

    unsafe fn send_more(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: by this function's own condition.
        Ok(unsafe { self.post(transfer, Direction::Outbound, true) })
    }

    unsafe fn receive(&mut self, transfer: Transfer) -> Result<Posted> {
        // SAFETY: by this function's own condition.
        Ok(unsafe { self.post(transfer, Direction::Inbound, false) })
    }

    fn poll(&mut self, finished: &mut Vec<Completion>) -> Result<bool> {
        self.handle_events()?;
        let try_all = self.busy.len() <= FEW;
        if !try_all {
            Self::find_ready(&mut self.routes, &self.busy, &mut self.poll_set, false);
        }
        let (mut has_moved, mut forged_peer) = (false, None);
        self.busy.retain(|&id| {
            let route = self.routes.get(id);
            let must_try = mem::take(&mut route.must_try) || try_all;
            if let Some((data, channel)) = &route.channel {
                let mut data = lock(data);
                if must_try {
                    data.advance(id.direction(), &self.member.mailbox);
                }
                let status = data.collect(*channel, id.direction(), finished);
                has_moved |= status.has_moved;
                forged_peer = forged_peer.or(data.is_forged.then_some(id.peer()));
                route.is_busy = status.is_busy;
            } else if let Some(cause) = route.error {
                let fault = data::loss(false, id.peer(), self.peers[id.peer()].listener(), cause);
                let fail =
                    |transfer: Transfer| Completion { token: transfer.token, outcome: Err(fault.clone()) };
                finished.extend(route.waiting.drain(..).map(fail));
                route.is_busy = false;
            }
            route.is_busy
        });
        forged_peer.map_or(Ok(has_moved), |peer| Err(forgery(peer)))
    }

    fn probe(&mut self, peers: &mut Vec<usize>) -> Result<bool> {
        self.handle_events()?;
        self.is_probing = true;
        let try_all = self.tagged.len() <= FEW;
        if !try_all {
            Self::find_ready(&mut self.routes, &self.tagged, &mut self.poll_set, true);
        }
        for &id in &self.tagged {
            let route = self.routes.get(id);
            let must_try = mem::take(&mut route.must_try) || try_all;
            let Some((data, channel)) = &route.channel else { continue };
            let mut data = lock(data);
            peers.extend(data.probe(*channel, &self.member.mailbox, must_try).then_some(id.peer()));
            if data.is_forged {
                return Err(forgery(id.peer()));
            }
        }
        Ok(true)
    }

    fn rest(&mut self) -> Rest {
        let probed = if mem::take(&mut self.is_probing) { &self.tagged[..] } else { &[] };
        let mut rest = if self.member.mailbox.has_events() { Rest::No } else { Rest::UntilWoken };
        for (index, &id) in self.busy.iter().chain(probed).enumerate() {
            let route = self.routes.get(id);
            let own = match &route.channel {
                _ if route.must_try || rest == Rest::No => return Rest::No,
                Some((data, channel)) => {
                    lock(data).rest(*channel, &self.member.mailbox, index >= self.busy.len())
                }
                None => Rest::UntilWoken,
            };
            if own != Rest::UntilWoken {
                rest = own;
            }
        }
        rest
    }

    fn set_waker(&mut self, waker: Waker) {
        self.member.set_waker(Some(waker));
    }

    fn delivery(&mut self, peer: usize, stream: Stream) -> Result<Delivery> {
        // No send finishes before its channel has been accepted, so a peer that has opened none has sent nothing.
        self.handle_events()?;
        let route = self.routes.get(RouteId::new(peer, stream as usize, Direction::Inbound));
        let is_receiving = route.channel.iter().any(|(data, channel)| lock(data).is_receiving(*channel));
        Ok(if is_receiving { Delivery::InFlight } else { Delivery::Ended })
    }

    fn drain(&self) -> Option<Arc<dyn Drain>> {
        Some(Arc::clone(&self.member) as _)
    }

    /// The channels stay open, so that the peers learn the real cause before they see one end.
    fn abandon(&mut self) {
        for id in self.busy.drain(..) {
            let route = self.routes.get(id);
            route.waiting.clear();
            route.channel.iter().for_each(|(data, channel)| lock(data).abandon(*channel));
        }
    }
}
