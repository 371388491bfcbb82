//! The executors of [programs](crate::plan::device): kernels in a queue, the CPU, and the proxy for what neither can do alone.

mod kernels;
mod location;
mod on_cpu;
mod proxy;
mod server;
mod stream_hold;

pub(crate) use kernels::Launcher;
pub(crate) use on_cpu::{HostRun, RunContext, overlap_error};
pub(crate) use proxy::{HostStages, Proxy, ProxyLaunch};
pub(crate) use server::Server;
pub(crate) use stream_hold::{HoldKind, StreamHold};
