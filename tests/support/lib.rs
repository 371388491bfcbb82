//! What the suites share: jobs whose ranks are real processes, and the model that judges their calls.

#![allow(missing_docs, reason = "only tests use this crate")]

pub mod conformance;
mod events;
mod job;
pub mod leaving;
#[cfg(feature = "mpi")]
mod mpirun;
pub mod process;
mod rank;
pub mod run_ahead;
mod running;
pub mod strict_libfabric;

pub use job::{Job, over_libfabric, slowed};
pub use rank::Rank;
pub use running::Running;
