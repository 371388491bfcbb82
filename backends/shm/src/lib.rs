//! The shared-memory transport: a region that the ranks of one host can address, with signal and wait.
//!
//! A communicator's ranks map one [`Segment`]. Each writes messages into its own [`Ring`] and reads the rings
//! of the others; no rank writes data into another's memory. The segment also holds each rank's [`Notifier`]
//! to sleep on, its [`Journal`] of calls and its liveness lock, and the first error. Everything is a `memfd`,
//! so nothing outlives the processes.

mod block_pool;
mod descriptor_passing;
mod heap;
mod journal;
mod layout;
mod liveness;
mod message;
#[cfg(all(test, loom))]
mod models;
mod notice;
mod notifier;
mod pair_ring;
mod poison;
mod ranges;
mod remote;
mod ring;
mod segment;
mod service_thread;
mod sync;
mod transport;
mod view;

pub use block_pool::BlockPool;
pub use descriptor_passing::{Ticket, fetch};
pub use heap::Allocation;
pub use journal::{Entry, Journal};
pub use layout::Layout;
pub use liveness::Absence;
pub use message::{Counter, Header, Stamp};
pub use notice::Notice;
pub use notifier::Notifier;
pub use pair_ring::{PairReader, PairRing, PairWriter};
pub use remote::Process;
pub use ring::{Outboxes, Ring, prefetch, prefetch_for_writing};
pub use segment::{DeviceWords, Segment};
pub use service_thread::{Membership, Offer, ServiceThread};
pub use transport::ShmTransport;
pub use view::{Extent, View};

/// The most ranks that share a segment.
pub const MAX_RANKS: usize = oxccl_backend::ring::MAX_RANKS_PER_HOST;
