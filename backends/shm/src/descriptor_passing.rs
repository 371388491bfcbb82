//! Passing descriptors: a peer sends a ticket in a datagram, and the answer carries the descriptor.
//!
//! A ticket of zeros is a ping, which asks only whether the process is running.
//!
//! Datagrams keep no state, so an outsider cannot hold resources, and a request whose answer is lost is sent
//! again.

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Error, Result, error};
use rustix::io::Errno;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use oxccl_os::random;

const RETRY: Duration = Duration::from_millis(50);

/// Lets its holder fetch one descriptor. Send it only to ranks of the communicator.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Ticket {
    pub(crate) socket: u64,
    pub(crate) secret: Secret,
}

pub(crate) type Secret = [u64; 2];

fn address(name: u64) -> rustix::io::Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("oxccl-service-{name:016x}").as_bytes())
}

/// A socket with a new, random name in the abstract namespace.
pub(crate) fn open() -> Result<(OwnedFd, u64)> {
    let name = random()?;
    let socket = net::socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .and_then(|socket| net::bind(&socket, &address(name)?).map(|()| socket))
        .map_err(|cause| Error::system("open a Unix socket", cause))?;
    Ok((socket, name))
}

/// Answers one waiting request, if `find` knows its secret.
pub(crate) fn answer(socket: BorrowedFd<'_>, name: u64, find: impl FnOnce(Secret) -> Option<Arc<OwnedFd>>) {
    let mut secret = Secret::zeroed();
    let Ok((_, _, Some(sender))) =
        net::recvfrom(socket, bytemuck::bytes_of_mut(&mut secret), RecvFlags::DONTWAIT)
    else {
        return;
    };
    let flags = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
    if secret == Secret::zeroed() {
        let _ = net::sendto(socket, &name.to_ne_bytes(), flags, &sender);
        return;
    }
    let Some(file) = find(secret) else { return };
    let files = [file.as_fd()];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    let _ = net::sendmsg_addr(socket, &sender, &[IoSlice::new(&[0])], &mut control, flags);
}

/// Gets the descriptor that `owner` has offered. An error from `keep_waiting` ends the attempt.
pub fn fetch(ticket: Ticket, owner: usize, keep_waiting: &mut dyn FnMut() -> Result<()>) -> Result<OwnedFd> {
    let (socket, _) = open()?;
    let outcome = loop {
        match request(socket.as_fd(), ticket) {
            Err(Errno::AGAIN | Errno::INTR) => keep_waiting()?,
            outcome => break outcome,
        }
    };
    outcome.map_err(|cause| match cause {
        // A security module may forbid it between containers.
        Errno::CONNREFUSED | Errno::ACCESS | Errno::PERM => {
            error!(RankLost, "rank {owner} died, or cannot be reached by a Unix socket")
        }
        _ => Error::system(&format!("get shared memory from rank {owner}"), cause),
    })
}

/// Pings the sockets called `names`, and returns those that exist but do not answer within `timeout`.
pub(crate) fn find_silent(mut names: Vec<u64>, timeout: Duration) -> Vec<u64> {
    let Ok((socket, _)) = open() else { return Vec::new() };
    let (start, flags) = (Instant::now(), SendFlags::DONTWAIT | SendFlags::NOSIGNAL);
    let _ = set_socket_timeout(&socket, Timeout::Recv, Some(RETRY));
    // A datagram that a stopped process does not read stays charged to this socket's send buffer.
    let _ = net::sockopt::set_socket_send_buffer_size(&socket, 1 << 20);
    while !names.is_empty() && start.elapsed() < timeout {
        names.retain(|&name| {
            let ping =
                address(name).and_then(|to| net::sendto(&socket, &[0; size_of::<Secret>()], flags, &to));
            matches!(ping, Ok(_) | Err(Errno::AGAIN))
        });
        let mut name = [0; 8];
        while !names.is_empty()
            && start.elapsed() < timeout
            && net::recv(&socket, &mut name, RecvFlags::empty()).is_ok()
        {
            names.retain(|&silent| silent != u64::from_ne_bytes(name));
        }
    }
    names
}

fn request(socket: BorrowedFd<'_>, ticket: Ticket) -> rustix::io::Result<OwnedFd> {
    set_socket_timeout(socket, Timeout::Send, Some(RETRY))?;
    set_socket_timeout(socket, Timeout::Recv, Some(RETRY))?;
    // Once connected, the socket takes datagrams from the owner alone.
    net::connect(socket, &address(ticket.socket)?)?;
    net::send(socket, bytemuck::bytes_of(&ticket.secret), SendFlags::NOSIGNAL)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    // The kernel drops a descriptor for which the process has no room.
    file.ok_or(Errno::MFILE)
}
