//! `libnccl-net.so`: a network plugin with which NVIDIA's NCCL sends over oxccl's libfabric transport.
//!
//! Each of NCCL's connections is an [`oxccl_ofi::Pair`]. Its two ends meet over a TCP socket, which stays
//! open so that each can tell when the other has gone.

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
