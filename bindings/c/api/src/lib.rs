//! The functions of `libccl.so.2`: oneCCL's C API, and what oxccl adds to it.
//!
//! The headers in `../include/` document each function. They are also its safety contract: a pointer is
//! null or valid for what the header says. Handles and enums may hold any value.

#![allow(non_snake_case, reason = "the names are oneCCL's")]

mod abi;
mod call;
mod collectives;
mod comm;
mod debug;
mod device_comm;
mod group;
mod joining;
mod memory;
mod one_sided;
mod op;
mod request;
mod settings;
mod shrink;
mod status;
mod stream;
mod tagged;
mod version;
mod wrappers;
