//! Collective communication for Linux: all-reduce and its relatives, between threads, processes and hosts.
//!
//! ```
//! use oxccl::{Communicator, Op};
//!
//! let comm = Communicator::from_env()?;
//! let mut gradient = vec![1.0f32; 1024];
//! comm.all_reduce(&mut gradient, Op::Sum)?;
//! assert_eq!(gradient[0], comm.size() as f32);
//! # Ok::<(), oxccl::Error>(())
//! ```
//!
//! Start it with `oxccl run -n 4 -- PROGRAM`, or another [`Launcher`]. Started alone, it is a job of one rank.
//!
//! | To | Use |
//! |---|---|
//! | meet without a launcher | [`UniqueId`] and [`Communicator::join`] |
//! | start up in the background, and give up at will | [`Communicator::start_join`] |
//! | go on after the loss of a rank | [`Communicator::shrink`] |
//! | have several ranks in one process | [`Communicator::local`] |
//! | work out of place, or with a type known at run time | [`Buffers`], [`Untyped`], [`RawBuffers`] |
//! | overlap communication with compute | [`Communicator::start`] |
//! | send and receive in any order, or drive several ranks from one thread | [`Batch`] |
//! | match messages by tag, or receive from any rank | [`Communicator::recv_tagged`] |
//! | use a GPU's memory, in order with other work on it | [`devices`], [`DeviceBuffer`] and [`Turn`] |
//! | send fewer bytes between hosts | [`Op::CompressedSum`], or `OXCCL_COMPRESSION` in the [`Settings`] |
//! | let peers read a buffer with no copy | [`SharedBuffer`] and [`Communicator::register`] |
//! | write and read a peer's memory, with no call of its own | [`Communicator::allocate_window`] |
//!
//! # Errors
//!
//! A call with an invalid argument sends nothing, and if every rank's call was refused the
//! communicator stays usable. Any other failure ends the communicator on every rank: that call and all
//! later ones return its first error, and their outputs are unspecified. A rank's buffers are its own
//! again as soon as a call has returned, whatever its peers are doing.
//!
//! If an application's `Device` or `Hold` panics during a call, the communicator ends with [`ErrorKind::Internal`], and
//! every pending call gives its buffers back. A panic in their destructors, or in a `tracing` subscriber, does not
//! change the call's outcome.
//!
//! # Logging
//!
//! Events go to the application's `tracing` subscriber. If there is none, those at the level of
//! `OXCCL_LOG` or above go to standard error.
//!
//! # Stability
//!
//! Later releases keep what these pages show, except `backend::transport` and `backend::gpu`. Hidden items are for
//! oxccl's own bindings and command, and may change in any release. The manual's `stability.md` has the whole promise.

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
compile_error!("oxccl runs on 64-bit Linux only");

// The layers. `docs/architecture.md` gives their order, and a test checks that imports follow it.
mod api;
mod bootstrap;
mod config;
mod control;
mod exec;
mod memory;
mod plan;
mod runtime;

pub use api::batch::Batch;
pub use api::buffer::{Buffer, BufferMut, Buffers, Input, RawBuffers, Untyped};
pub use api::communicator::{Communicator, Joining, Shrunk};
pub use api::device_buffer::DeviceBuffer;
pub use api::element::{Element, Op, Scalar};
#[doc(hidden)]
pub use api::internal;
pub use api::one_sided::{OneSidedWindow, SIGNALS};
pub use api::operation::Operation;
pub use api::request::{Failed, Request};
pub use api::shared_buffer::SharedBuffer;
pub use api::turn::Turn;
pub use api::window::Window;
pub use bootstrap::id::UniqueId;
pub use bootstrap::launch::Launcher;
// Which backends' own types this has depends on the features.
pub use config::backends::*;
pub use config::settings::{self, Settings};
pub use config::trace;
pub use half;
pub use oxccl_backend::{self as backend, Compression, DataType, Error, ErrorKind, Result};
pub use oxccl_backend::{F8E4M3, F8E5M2};
pub use runtime::Received;

/// The ways in to private parsers, for the targets in `fuzz/`.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::bootstrap::rendezvous::fuzz::*;
    pub use crate::control::fuzz::*;
}

#[cfg(doctest)]
#[doc = include_str!("../docs/rust-api.md")]
struct Tour;

/// The version of this crate.
pub const VERSION: &str = env!("CARGO_PKG_VERSION");

/// The most ranks in a communicator.
pub const MAX_RANKS: usize = 1 << 14;

const _: () = assert!(MAX_RANKS <= oxccl_backend::Partial::MAX_RANKS);

/// The most of them that share memory on one host.
pub const MAX_RANKS_PER_HOST: usize = oxccl_backend::ring::MAX_RANKS_PER_HOST;
