//! Sockets, addresses and interfaces.

mod address;
mod filter;
mod fork;
mod interface;
mod socket;
mod statistics;

pub use address::WireAddress;
pub use filter::InterfaceFilter;
pub use interface::{Interface, interfaces, is_link_local, on_every_link};
pub use socket::{
    FIRST_DIAL_PATIENCE, Socket, accept, dial, keep_alive, listen, loopback, may_be_packet_loss, namespace,
    next_dial_patience,
};
pub use statistics::Statistics;
