//! The exchange behind a [`UniqueId`]: rank 0 listens on a Unix socket named after it, and the others
//! connect. The socket is in the abstract namespace, so it needs no file and no network interface.

mod guest;
mod handshake;
mod hub;
mod link;

use std::os::fd::OwnedFd;

use oxccl_backend::{Error, Result};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

use super::{Deadline, Exchange};
use crate::UniqueId;
use guest::Guest;
use hub::Hub;

pub(crate) struct Rendezvous(Box<dyn Exchange>);

impl Rendezvous {
    /// Returns once this rank has been let in, or, for rank 0, once all have.
    pub fn meet(id: &UniqueId, rank: usize, size: usize, deadline: Deadline) -> Result<Self> {
        let address = SocketAddrUnix::new_abstract_name(format!("oxccl-{:016x}", id.name).as_bytes())
            .map_err(|cause| Error::system("name a Unix socket", cause))?;
        if rank == 0 {
            let listener = socket()?;
            match net::bind(&listener, &address).and_then(|()| net::listen(&listener, i32::MAX)) {
                Ok(()) => return Ok(Self(Box::new(Hub::gather(listener, id, size, deadline)?))),
                // There is another rank 0, which will tell every rank so.
                Err(Errno::ADDRINUSE) => {}
                Err(cause) => return Err(Error::system("listen on a Unix socket", cause)),
            }
        }
        Ok(Self(Box::new(Guest::enter(&address, id, rank, size, deadline)?)))
    }
}

impl Exchange for Rendezvous {
    fn all_gather(&mut self, own: &[u8]) -> Result<Vec<u8>> {
        self.0.all_gather(own)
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
