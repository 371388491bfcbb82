//! oxccl's libfabric transport.
//!
//! A process has one `node` on each NIC, which all its communicators share. Each of them has a `channel` there, with
//! the protocol's state for each `peer`. The provider only moves the bytes: matching, flow control and the rendezvous
//! of long transfers are done here, so that they are the same on every provider.
//!
//! A transfer of up to 32 KiB, or 128 KiB over `tcp`, is one message, with a copy at each end. A longer one waits for
//! its receiver, and is RDMA writes if the receiver's memory is registered. A sender may be eight full messages, or
//! about a thousand short ones (four times as many over `tcp`), ahead of its receiver, so it cannot fill a slow rank's
//! memory. Each message carries a random number from the receiver's address, which keeps stray messages out.
//!
//! A node's thread accepts connections and takes early messages while no rank is polling. With `verbs` and `tcp` a
//! waiting rank sleeps, and with other providers it polls between short sleeps.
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
