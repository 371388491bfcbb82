//! What this build and this host have, in words, for `oxccl info` and `oxccl doctor`.

use oxccl_backend::Result;

use super::{HAS_HELPERS, Host, Isa, NETWORKS, ofi_providers};
use crate::Settings;

const ABOUT_THREADS: &str = if HAS_HELPERS { "threads for long calls" } else { "one thread a rank" };

/// This host's network interfaces, each with an address.
pub fn interfaces() -> Result<Vec<String>> {
    Ok(oxccl_tcp::net::interfaces()?.iter().map(ToString::to_string).collect())
}

/// The providers of libfabric that could serve on this host. It loads that library.
pub fn fabric_providers() -> Result<Vec<String>> {
    ofi_providers()
}

/// One line of what [`backends`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendInfo {
    /// Such as `cpu`.
    pub name: &'static str,
    /// `compute` or `transport`.
    pub role: &'static str,
    /// What it would use on this machine.
    pub detail: String,
}

/// The backends in this build, and what each would use under `settings`, but for the
/// [`device_backends`](super::device_backends).
pub fn backends(settings: &Settings) -> Vec<BackendInfo> {
    let (used, best) = (Host::new(settings.isa).isa().name(), Isa::detect().name());
    let limited = if used == best { String::new() } else { format!(" (this processor has {best})") };
    let transport = |name, detail| BackendInfo { name, role: "transport", detail };
    let mut all = vec![
        BackendInfo {
            name: "cpu",
            role: "compute",
            detail: format!("instruction set {used}{limited}, {ABOUT_THREADS}"),
        },
        transport("shm", format!("up to {} ranks a host", crate::MAX_RANKS_PER_HOST)),
    ];
    all.extend(NETWORKS.iter().map(|network| transport(network.name, network.about.into())));
    all
}
