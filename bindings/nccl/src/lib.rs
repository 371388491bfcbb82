//! `libnccl.so.2`: NCCL's API on oxccl.
//!
//! `../include/nccl.h` documents each function. It is also their safety contract: a pointer is null or
//! valid for what the header says. Handles and enums may hold any value.

#![allow(non_snake_case, reason = "the names are NCCL's")]

#[macro_use]
mod export;

#[cfg(all(target_env = "gnu", not(debug_assertions)))]
mod backtrace;
mod collectives;
mod comm;
mod config;
mod environment;
mod gpu;
mod hazards;
mod init;
mod memory;
mod one_sided;
mod rank;
mod status;
mod subsets;
mod unsupported;
