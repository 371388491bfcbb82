//! oxccl's libfabric transport.
//!
//! A process has one `node` on each NIC, which all its communicators share. Each of them has a `channel` there, with
//! the protocol's state for each `peer`. The provider only moves the bytes: matching, flow control and the rendezvous
//! of long transfers are done here, so that they are the same on every provider.
//!
//! `libfabric.so.1` is opened by the first [`OfiEndpoint::open`], so a build needs neither it nor its headers.

mod channel;
mod endpoint;
mod fabric;
mod node;
mod pair;
mod peer;
mod selection;
mod sorted_map;
mod transport;

pub use endpoint::{OfiEndpoint, providers};
pub use pair::{Nic, Pair, PairEndpoint};
pub use selection::{Options, require_fast_fabric};
