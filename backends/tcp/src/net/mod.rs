//! Sockets, addresses and interfaces.

mod address;
mod filter;
mod fork;
mod interface;
mod socket;

pub use address::WireAddress;
pub use filter::InterfaceFilter;
pub use interface::{Interface, interfaces};
pub use socket::{MAX_BACKLOG, Socket, accept, dial, keep_alive, listen};
