//! oxccl's libfabric transport: tagged messages on reliable datagram endpoints.
//!
//! `libfabric.so.1` is opened by the first [`OfiEndpoint::open`], so a build needs neither it nor its headers.

mod buffers;
mod devices;
mod domain;
mod endpoint;
mod library;
mod memory;
mod object;
mod pair;
mod peers;
mod process_guard;
mod quirks;
mod resources;
mod selection;
mod slots;
mod sys;
mod transport;

pub use devices::require_fabric_device;
pub use endpoint::{OfiEndpoint, Options, providers};
pub use pair::{Nic, Pair, PairEndpoint};
