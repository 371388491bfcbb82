//! Whether this host could have a fast fabric, and whether a process may use it.

use std::ffi::c_int;
use std::fs;

use oxccl_backend::{Result, error};
use oxccl_os::Library;

use crate::fabric::is_switched_on;

/// How the entries of `/dev` start: for verbs, efa and psm3; cxi; psm2 and opx; gni.
const DEVICES: [&str; 4] = ["infiniband", "cxi", "hfi1", "kgni"];

/// Fails if no fast provider has a device here. Loading libfabric only to learn that can take a quarter
/// of a second, and cannot be undone.
pub fn require_fabric_device() -> Result<()> {
    let Ok(entries) = fs::read_dir("/dev") else { return Ok(()) };
    let is_fabric = |entry: fs::DirEntry| {
        DEVICES.iter().any(|device| entry.file_name().as_encoded_bytes().starts_with(device.as_bytes()))
    };
    match entries.flatten().any(is_fabric) {
        true => Ok(()),
        false => Err(error!(System, "/dev has no fabric device ({})", DEVICES.join(", "))),
    }
}

/// Fails if the efa provider would abort the process at its next `fork`: before Linux 5.13 or rdma-core 35, unless it has
/// been told to prepare for one.
pub fn require_safe_forks() -> Result<()> {
    /// `IBV_FORK_DISABLED`.
    const UNPREPARED: c_int = 0;
    // The provider has loaded that library.
    let is_safe = Library::loaded(c"libibverbs.so.1").is_some_and(|verbs| {
        // SAFETY: the function has this type from version 35 on.
        let status = unsafe { verbs.symbol::<extern "C" fn() -> c_int>(c"ibv_is_fork_initialized") };
        status.is_ok_and(|status| status() != UNPREPARED)
    });
    if is_safe || ["FI_EFA_FORK_SAFE", "RDMAV_FORK_SAFE", "IBV_FORK_SAFE"].into_iter().any(is_switched_on) {
        return Ok(());
    }
    Err(error!(System, "EFA would abort this process at a fork: set FI_EFA_FORK_SAFE=1"))
}
