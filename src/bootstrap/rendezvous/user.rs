//! Which user is at the other end of a connection, by the kernel's word.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use oxccl_backend::{Error, error};
use oxccl_os::net::Socket;
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;

use super::network;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum User {
    Same,
    Other,
    /// No kernel that this rank trusts can say.
    Remote,
    /// The connection has ended, or the kernel's table of them changed while it was read.
    Unknown,
}

pub(super) fn at_other_end(socket: &Socket) -> User {
    let uid = match (socket.local_address(), socket.peer_address()) {
        (Ok(_), Ok(far)) if !network::is_own(far) => return User::Remote,
        (Ok(near), Ok(far)) => ["tcp", "tcp6"].into_iter().find_map(|table| owner(table, far, near)),
        (Ok(_), Err(_)) => None,
        (Err(_), _) => socket_peercred(socket).ok().map(|credentials| credentials.uid.as_raw()),
    };
    uid.map_or(User::Unknown, |uid| if uid == geteuid().as_raw() { User::Same } else { User::Other })
}

pub(super) fn refusal(listener: u64) -> Error {
    error!(
        InvalidArgument,
        "rank {listener} belongs to another user: ranks of different users need the same OXCCL_SECRET"
    )
}

/// The user of the established TCP socket at `local` that is connected to `remote`.
fn owner(table: &str, local: SocketAddr, remote: SocketAddr) -> Option<u32> {
    const ESTABLISHED: &str = "01";
    // The kernel prints an address as native 32-bit words.
    let spell = |address: SocketAddr| {
        let octets = match address.ip() {
            IpAddr::V4(ip) if table == "tcp" => ip.octets().to_vec(),
            IpAddr::V4(ip) => ip.to_ipv6_mapped().octets().to_vec(),
            IpAddr::V6(ip) => ip.octets().to_vec(),
        };
        let words = octets.as_chunks().0.iter().map(|&word| format!("{:08X}", u32::from_ne_bytes(word)));
        format!("{}:{:04X}", words.collect::<String>(), address.port())
    };
    let ends = format!(" {} {} {ESTABLISHED} ", spell(local), spell(remote));
    let rows = fs::read_to_string(format!("/proc/thread-self/net/{table}")).ok()?;
    rows.split_once(&ends)?.1.split_whitespace().nth(3)?.parse().ok()
}
