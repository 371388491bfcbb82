//! The exchange behind a [`UniqueId`]: rank 0 listens on a Unix socket named after it, and the others
//! connect. The socket is in the abstract namespace, so it needs no file and no network interface.

mod guest;
mod handshake;
mod hub;
mod link;

use std::net::{IpAddr, Ipv4Addr};
use std::os::fd::OwnedFd;

use oxccl_backend::transport::Key;
use oxccl_backend::{Error, Result};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Deadline, Exchange};
use crate::{Settings, UniqueId};
use guest::Guest;
use hub::Hub;

enum Side {
    Hub(Hub),
    Guest(Guest),
}

pub(crate) struct Rendezvous {
    side: Side,
    key: Key,
}

impl Rendezvous {
    /// Returns once every rank has been let in.
    pub fn meet(id: &UniqueId, rank: usize, size: usize, _: &Settings, deadline: Deadline) -> Result<Self> {
        let mut rendezvous = Self { side: Self::enter(id, rank, size, deadline)?, key: Key::default() };
        let nonces = rendezvous.all_gather(&oxccl_shm::random::<handshake::Nonce>()?)?;
        Ok(Self { key: handshake::key(id, &nonces), ..rendezvous })
    }

    fn enter(id: &UniqueId, rank: usize, size: usize, deadline: Deadline) -> Result<Side> {
        let address = SocketAddrUnix::new_abstract_name(format!("oxccl-{:016x}", id.name).as_bytes())
            .map_err(|cause| Error::system("name a Unix socket", cause))?;
        if rank == 0 {
            let listener = socket()?;
            match net::bind(&listener, &address).and_then(|()| net::listen(&listener, i32::MAX)) {
                Ok(()) => return Ok(Side::Hub(Hub::gather(listener, id, size, deadline)?)),
                // There is another rank 0, which will tell every rank so.
                Err(Errno::ADDRINUSE) => {}
                Err(cause) => return Err(Error::system("listen on a Unix socket", cause)),
            }
        }
        Ok(Side::Guest(Guest::enter(&address, id, rank, size, deadline)?))
    }
}

impl Exchange for Rendezvous {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        match &mut self.side {
            Side::Hub(hub) => hub.all_gather(own),
            Side::Guest(guest) => guest.all_gather(own),
        }
    }

    fn key(&self) -> Key {
        self.key
    }

    fn own_ip(&self) -> IpAddr {
        Ipv4Addr::LOCALHOST.into()
    }
}

fn socket() -> Result<OwnedFd> {
    net::socket_with(
        AddressFamily::UNIX,
        SocketType::STREAM,
        SocketFlags::CLOEXEC | SocketFlags::NONBLOCK,
        None,
    )
    .map_err(|cause| Error::system("open a Unix socket", cause))
}
