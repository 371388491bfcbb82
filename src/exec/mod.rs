//! The executors of [programs](crate::plan::device): kernels in a queue, the CPU, and the proxy for what neither can do alone.

mod host;
mod kernels;
mod location;
mod proxy;
mod stream_hold;

pub(crate) use host::{HostRun, Reach};
pub(crate) use kernels::Launcher;
pub(crate) use proxy::Proxy;
pub(crate) use stream_hold::{HoldKind, StreamHold};
