//! `libnccl-net.so`: a network plugin with which NVIDIA's NCCL sends over oxccl's libfabric transport.
//!
//! Each of NCCL's connections is an [`oxccl_ofi::Pair`]. Its two ends meet over a TCP socket, which stays
//! open so that each can tell when the other has gone.
//!
//! In NCCL's `LL` and `LL128` protocols, the GPU polls a receive's memory while it is written, and no provider promises
//! the order of its writes. So such a message arrives in a bounce buffer, and is copied in order. NCCL marks those
//! receives from 2.24. With an earlier one, or with `NCCL_NET_OPTIONAL_RECV_COMPLETION=0`, every receive is copied,
//! unless `NCCL_PROTO=Simple`.
//!
//! Before NCCL 2.28, an abort while a connection is being made leaves its socket open until a later connection finds
//! that its peer has closed.

#[cfg(all(target_env = "gnu", not(debug_assertions)))]
mod backtrace;
mod calls;
mod connecting;
mod connection;
mod devices;
mod gpu_direct;
mod handshake;
mod liveness;
mod log;
mod settings;
mod tables;
