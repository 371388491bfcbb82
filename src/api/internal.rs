//! For oxccl's own bindings and command, which pin its exact version. Any of this may change in any release.

pub use oxccl_os::process::{PerProcess, lock, spawn};

pub use super::call_list::CallList;
pub use super::host_call::HostCall;
pub use super::one_sided::{DeviceComm, DeviceCommNeeds, ForeignWindow, Step};
pub use crate::bootstrap::startup::host_label;
pub use crate::config::backends::inventory::{BackendInfo, backends, fabric_providers, interfaces};
pub use crate::config::deadline::finite_timeout;
pub use crate::config::environment::{CHECKED, tidy, variable};
pub use crate::config::quantity::{parse_duration, parse_size};
use crate::{Communicator, Error};

/// Fails the communicator on every rank, as a timeout does. Unlike an abort, it releases no stopped stream.
pub fn fail(comm: &Communicator, error: &Error) {
    comm.poison(error);
}

/// From now on, once a failed call has stopped a stream, the process ends unless the communicator is aborted,
/// shrunk or dropped in time. This is for bindings that poll for errors on their own threads, where reading
/// an error does not show that the application has seen it.
pub fn require_abort(comm: &Communicator) {
    comm.driver().iter().for_each(|driver| driver.gpu.failure.require_abort());
}

/// Waits for the calls in streams. Returns the error of a failed one, unless the application has already been
/// given it or has aborted the communicator.
pub fn unreported_failure(comm: &Communicator) -> crate::Result<()> {
    comm.driver().map_or(Ok(()), |driver| driver.gpu.unreported_failure(driver))
}

/// Fails any graph replay that is waiting for a peer. Unlike an abort, it leaves the peers alone if there is
/// none.
pub fn abort_replays(comm: &Communicator) {
    comm.driver().iter().for_each(|driver| driver.gpu.abort_replays());
}

/// For tests: starts the counters of the rank's programs at `count`. Every rank calls it before any uses a GPU.
pub fn skip_device_counters(comm: &Communicator, count: u64) {
    let gpu = &comm.driver().expect("the communicator is this process's").gpu;
    if gpu.peers.is_some() {
        oxccl_os::process::lock(gpu.scratch()).start_counters_at(count).expect("the inbox can be mapped");
    }
}

/// The library's log.
pub mod log {
    pub use crate::config::log::{Level, emit, reload, set_level};
}

/// How many bytes the proxy has copied between this rank's device and whole buffers on the host.
pub fn mirrored_bytes(comm: &Communicator) -> usize {
    comm.driver().map_or(0, |driver| driver.gpu.mirrored_bytes.load(std::sync::atomic::Ordering::Relaxed))
}
