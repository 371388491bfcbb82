//! For oxccl's own bindings and command, which pin its exact version. Any of this may change in any release.

pub use oxccl_shm::process::spawn;

pub use crate::backends::inventory::{BackendInfo, backends, fabric_providers, interfaces};
pub use crate::environment::{CHECKED, tidy, variable};
pub use crate::quantity::{parse_duration, parse_size};
pub use crate::startup::host_label;

/// The library's log.
pub mod log {
    pub use crate::log::{Level, emit, reload, set_level};
}
