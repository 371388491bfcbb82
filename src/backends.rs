//! The backends that are compiled in.

pub(crate) use oxccl_cpu::{Cpu as Host, Isa, last_level_cache_bytes};

use crate::Settings;

/// One line of what [`backends`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BackendInfo {
    /// Such as `cpu`.
    pub name: &'static str,
    /// `compute` or `transport`.
    pub role: &'static str,
    /// What it would use on this machine.
    pub detail: String,
}

/// The backends in this build, and what each would use under `settings`.
pub fn backends(settings: &Settings) -> Vec<BackendInfo> {
    let (used, best) = (Host::new(settings.isa).isa().name(), Isa::detect().name());
    let limited = if used == best { String::new() } else { format!(" (this processor has {best})") };
    vec![
        BackendInfo { name: "cpu", role: "compute", detail: format!("instruction set {used}{limited}") },
        BackendInfo {
            name: "shm",
            role: "transport",
            detail: format!("up to {} ranks a host", crate::MAX_RANKS),
        },
    ]
}
