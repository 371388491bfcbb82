//! The shared-memory transport: a region that the ranks of one host can address, with signal and wait.
//!
//! A communicator's ranks map one [`Segment`]. Each writes messages into its own [`Ring`] and reads
//! the rings of the others; no rank writes data into another's memory. The segment also holds what
//! ranks know of each other: a [`Bell`] to sleep on, a [`Journal`] of calls, a sign of life, and the
//! first error. Everything is a `memfd`, so nothing outlives the processes.

mod bell;
mod courier;
mod doorbell;
mod heap;
mod journal;
mod keeper;
mod lanes;
mod layout;
mod mapping;
mod message;
#[cfg(all(test, loom))]
mod models;
mod notice;
mod poison;
pub mod process;
mod ranges;
mod remote;
mod ring;
mod seat;
mod segment;
mod sync;
mod view;

pub use bell::Bell;
pub use courier::{Ticket, fetch};
pub use doorbell::Doorbell;
pub use heap::Allocation;
pub use journal::{Entry, Journal};
pub use keeper::{Attendance, Keeper, Offer};
pub use lanes::Lanes;
pub use layout::Layout;
pub use mapping::{Mapping, grow_file};
pub use message::{Counter, Header, Stamp};
pub use notice::Notice;
pub use remote::Process;
pub use ring::{Capacity, Ring, Tier, prefetch_for_writing};
pub use seat::Absence;
pub use segment::{DeviceWords, Segment};
pub use view::{Extent, View};

/// The most ranks that share a segment.
pub const MAX_RANKS: usize = 256;

/// Bytes from the kernel's random source.
pub fn random<T: bytemuck::Pod>() -> oxccl_backend::Result<T> {
    use rustix::rand::{GetRandomFlags, getrandom};
    // Up to this size the kernel never returns fewer bytes than asked for.
    const { assert!(size_of::<T>() <= 256) };
    let mut value = T::zeroed();
    rustix::io::retry_on_intr(|| getrandom(bytemuck::bytes_of_mut(&mut value), GetRandomFlags::empty()))
        .map_err(|cause| oxccl_backend::Error::system("read random bytes", cause))?;
    Ok(value)
}
