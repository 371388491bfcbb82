//! Plans a call as a program for GPUs: pure arithmetic, with no I/O and no backend.
//!
//! Kernels run such a program, and so does the CPU of a rank whose buffers are elsewhere. `oxccl_backend::abi` has the
//! instruction set.

mod algorithms;
#[cfg(test)]
mod checker;
mod host_stages;
mod inbox;
mod program;

pub(crate) use host_stages::own_slice;
pub(crate) use inbox::InboxLayout;
pub(crate) use program::{Links, Message, Plan, Planner, Position, ranks_in};
