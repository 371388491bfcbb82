//! Test code that needs no communicator, so that any crate of oxccl can use it.

#![allow(missing_docs, reason = "only tests use this crate")]

pub mod c_library;
#[cfg(feature = "device")]
pub mod device;
pub mod hosts;
pub mod reference;
pub mod transport;
