//! What applications call: communicators, buffers, requests, batches, streams and windows.

mod argument_error;
pub(crate) mod batch;
pub(crate) mod buffer;
mod call_list;
pub(crate) mod communicator;
pub(crate) mod device_buffer;
pub(crate) mod element;
mod host_call;
pub mod internal;
pub(crate) mod one_sided;
pub(crate) mod operation;
mod pending;
mod recycle;
pub(crate) mod request;
pub(crate) mod shared_buffer;
pub(crate) mod turn;
mod validate;
pub(crate) mod window;
