//! Whether this host could have a fast fabric, found out without loading libfabric.

use std::fs;

use oxccl_backend::{Result, error};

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
