//! The variables that `torchrun` would set, which PyTorch and the frameworks on it read.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::process::Command;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};

/// A port for PyTorch's store. It is bound until this is dropped, so no other job gets it, but never listened on.
pub struct StorePort {
    number: u16,
    _socket: OwnedFd,
}

impl StorePort {
    pub fn reserve() -> rustix::io::Result<Self> {
        let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
        // Rank 0 can then bind it too.
        sockopt::set_socket_reuseaddr(&socket, true)?;
        Ok(Self { number: SocketAddrV4::try_from(net::getsockname(&socket)?)?.port(), _socket: socket })
    }
}

/// With no `port`, as on a host with no network, only a program that needs the store fails.
pub fn set_variables(command: &mut Command, rank: usize, ranks: usize, port: Option<&StorePort>) {
    let numbers = [("RANK", rank), ("LOCAL_RANK", rank), ("WORLD_SIZE", ranks), ("LOCAL_WORLD_SIZE", ranks)];
    command.envs(numbers.map(|(name, number)| (name, number.to_string())));
    // Under an outer `torchrun`, rank 0 would expect its agent to serve the store.
    command.env("GROUP_RANK", "0").env("MASTER_ADDR", "127.0.0.1").env_remove("TORCHELASTIC_USE_AGENT_STORE");
    match port {
        Some(port) => command.env("MASTER_PORT", port.number.to_string()),
        None => command.env_remove("MASTER_PORT"),
    };
}
