//! What `libccl.so.2` and `libnccl.so.2` have in common: handles, groups, and the submission of calls.
//!
//! It exports nothing, and knows neither API's names or numbers. Each library has a copy of its own, with
//! its own tables and groups, so both can be in one process.

#![allow(missing_docs, reason = "it is private to the two libraries, and their headers are the manual")]

pub mod abi;
pub mod boundary;
pub mod call;
pub mod comm;
#[cfg(feature = "cuda")]
pub mod cuda;
pub mod group;
mod helper;
mod index;
pub mod memory;
pub mod op;
pub mod plain;
pub mod started;
pub mod table;
mod turns;
