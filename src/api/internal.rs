//! For oxccl's own bindings and command, which pin its exact version. Any of this may change in any release.

pub use oxccl_os::process::{PerProcess, lock, spawn};

pub use crate::bootstrap::startup::host_label;
pub use crate::config::backends::inventory::{BackendInfo, backends, fabric_providers, interfaces};
pub use crate::config::deadline::finite_timeout;
pub use crate::config::environment::{CHECKED, tidy, variable};
pub use crate::config::quantity::{parse_duration, parse_size};
use crate::{Communicator, Error};

/// Ends the communicator on every rank, as a timeout does. Unlike an abort, it lets no stream go on.
pub fn fail(comm: &Communicator, error: &Error) {
    comm.poison(error);
}

/// From now on, a stream that a failed call has stopped ends the process unless the communicator is aborted, shrunk
/// or dropped in time. It is for a binding whose own threads ask for errors.
pub fn require_abort(comm: &Communicator) {
    comm.driver().iter().for_each(|driver| driver.gpu.failure.require_abort());
}

/// Waits for the calls in streams. Returns the error of one that has failed, unless the application has had it, or has
/// aborted the communicator.
pub fn unreported_failure(comm: &Communicator) -> crate::Result<()> {
    comm.driver().map_or(Ok(()), |driver| driver.gpu.unreported_failure(driver))
}

/// For an abort that is to spare the peers of a rank with no call under way: it fails only a replay that waits.
pub fn abort_replays(comm: &Communicator) {
    comm.driver().iter().for_each(|driver| driver.gpu.abort_replays());
}

/// For tests: starts the counters of the rank's programs at `count`. Every rank calls it before any uses a GPU.
pub fn skip_device_counters(comm: &Communicator, count: u64) {
    let gpu = &comm.driver().expect("the communicator is this process's").gpu;
    if gpu.peers.is_some() {
        gpu.scratch().start_counters_at(count).expect("the inbox can be mapped");
    }
}

/// The library's log.
pub mod log {
    pub use crate::config::log::{Level, emit, reload, set_level};
}
