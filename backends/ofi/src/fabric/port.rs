//! One address on a NIC: a link to each peer, and the operations that are pending on them.

use oxccl_backend::Result;

use super::Event;
use super::domain::Domain;
use super::endpoints::{Address, Endpoints, LINK_DEPTH, Route};
use super::pool::{Buffer, MAX_SLABS, Pool, SLAB_BUFFERS};
use super::sys;
use crate::sorted_map::SortedMap;

#[derive(Default)]
struct Link {
    /// `None` until a connection is up.
    route: Option<Route>,
    pending: usize,
    is_broken: bool,
}

/// `T` says whose each operation is.
pub struct Port<T> {
    pub address: Address,
    pub endpoints: Endpoints,
    pub pool: Pool,
    /// By the id of the peer's address.
    links: SortedMap<Link>,
    /// By buffer: the link and the owner of its operation.
    operations: Vec<Option<(u64, T)>>,
    /// A stack, so that a few warm buffers do most of the work.
    free: Vec<usize>,
    /// Links that have failed, each with libfabric's code. They are closed once all that they brought has been read.
    pub broken: Vec<(u64, i32)>,
    /// Whether the operations for a peer must stay on one connection, and so in order.
    keeps_order: bool,
}

impl<T> Port<T> {
    /// # Safety
    /// `domain` outlives the port, and is the one that its methods get.
    pub unsafe fn open(domain: &mut Domain, buffer_bytes: usize, keeps_order: bool) -> Result<Self> {
        // SAFETY: guaranteed by the caller.
        let (endpoints, address) = unsafe { Endpoints::open(domain)? };
        let (pool, links) = (Pool::new(buffer_bytes), SortedMap::default());
        let (operations, free, broken) = Default::default();
        let mut port = Self { address, endpoints, pool, links, operations, free, broken, keeps_order };
        port.grow(domain)?;
        Ok(port)
    }

    fn grow(&mut self, domain: &mut Domain) -> Result<()> {
        // SAFETY: the domain outlives the port, and the endpoints close before the pool.
        self.free.extend(unsafe { self.pool.grow(domain, self.endpoints.only())? }.rev());
        self.operations.resize_with(self.pool.len(), || None);
        Ok(())
    }

    /// Has `post` start an operation for `peer`, and return libfabric's status. Returns false if it must wait, or the
    /// link has failed, which an event will say.
    #[inline]
    pub fn post(
        &mut self,
        domain: &mut Domain,
        peer: &Address,
        owner: T,
        post: impl FnOnce(Route, Buffer) -> isize,
    ) -> bool {
        let Some((route, index)) = self.prepare(domain, peer) else { return false };
        match -post(route, self.pool.buffer(index)) as i32 {
            0 => {
                self.free.pop();
                self.operations[index] = Some((peer.id, owner));
                self.links.get(peer.id).expect("it has a route").pending += 1;
                return true;
            }
            sys::FI_EAGAIN => {}
            code => self.break_link(peer.id, code),
        }
        false
    }

    /// The route to `peer`, and the next free buffer.
    fn prepare(&mut self, domain: &mut Domain, peer: &Address) -> Option<(Route, usize)> {
        let Some(link) = self.links.get(peer.id) else {
            self.dial(domain, peer);
            return self.prepare(domain, peer);
        };
        let route = link.route.filter(|_| link.pending < LINK_DEPTH && !link.is_broken)?;
        if self.free.is_empty() && self.pool.len() < MAX_SLABS * SLAB_BUFFERS {
            // At the limit of locked memory, operations wait for those before them.
            let _ = self.grow(domain);
        }
        Some((route, *self.free.last()?))
    }

    #[cold]
    fn dial(&mut self, domain: &Domain, peer: &Address) {
        let link = self.links.get_or_insert_with(peer.id, Link::default);
        match self.endpoints.dial(domain, self.address.id, peer) {
            Ok(route) => link.route = route,
            Err(code) => self.break_link(peer.id, code),
        }
    }

    /// # Safety
    /// `request` came with an event of this port's listener.
    pub unsafe fn answer(&mut self, domain: &Domain, request: *mut sys::fi_info, [target, remote]: [u64; 2]) {
        // SAFETY: guaranteed by the caller.
        if unsafe { self.endpoints.answer(domain, request, (target == self.address.id).then_some(remote)) } {
            self.links.get_or_insert_with(remote, Link::default);
        }
    }

    /// Takes note that `fid` is up, or has ended, if it is one of this port's connections.
    pub fn note(&mut self, fid: *mut sys::fid, state: Result<(), i32>) {
        let Some(connection) = self.endpoints.connections().iter().find(|each| each.endpoint.fid() == fid)
        else {
            return;
        };
        let (remote, route) = (connection.remote, Route { endpoint: connection.endpoint.get(), target: 0 });
        // Two peers that dial at once get two connections. Both use the same one, so that replies carry TCP's
        // acknowledgements.
        let is_preferred = connection.was_dialled == (self.address.id < remote) && !self.keeps_order;
        match (state, self.links.get(remote)) {
            (Ok(()), Some(link)) if link.route.is_none() || is_preferred => link.route = Some(route),
            (Ok(()), _) => {}
            (Err(code), _) => self.break_link(remote, code),
        }
    }

    #[cold]
    fn break_link(&mut self, remote: u64, code: i32) {
        if let Some(link) = self.links.get(remote).filter(|link| !link.is_broken) {
            link.is_broken = true;
            self.broken.push((remote, code));
        }
    }

    pub fn has_link(&mut self, remote: u64) -> bool {
        self.links.get(remote).is_some()
    }

    /// Ends the operation with that context, if it is this port's.
    pub fn finish(&mut self, context: usize, outcome: Result<(), i32>) -> Option<Event<T>> {
        let index = self.pool.index_of(context)?;
        let (remote, owner) = self.operations[index].take()?;
        self.free.push(index);
        if let Some(link) = self.links.get(remote) {
            link.pending = link.pending.saturating_sub(1);
        }
        if let Err(code) = outcome {
            self.break_link(remote, code);
        }
        Some(Event::Finished(owner, outcome))
    }

    /// Ends the operations for `remote`, or else for all. The provider has closed their endpoints, and need not have
    /// reported them.
    pub fn cancel(&mut self, remote: Option<u64>, code: i32) -> impl Iterator<Item = Event<T>> {
        let free = &mut self.free;
        self.operations.iter_mut().enumerate().filter_map(move |(index, operation)| {
            let (_, owner) = operation.take_if(|(link, _)| remote.is_none_or(|id| id == *link))?;
            free.push(index);
            Some(Event::Finished(owner, Err(code)))
        })
    }

    /// Takes a new id and forgets every link, so that no peer can connect with the old address.
    pub fn renumber(&mut self) {
        self.address.id = self.address.id.wrapping_add(1);
        (self.links, self.broken) = Default::default();
    }

    /// The next operation for `remote` makes a new link.
    pub fn forget(&mut self, remote: u64) {
        self.links.remove(remote);
    }

    pub fn is_idle(&self) -> bool {
        self.free.len() == self.operations.len()
    }
}
