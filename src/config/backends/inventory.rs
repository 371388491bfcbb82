//! Descriptions of this build's backends and this host's networks, for `oxccl info` and `oxccl doctor`.
//!
//! This is a separate module because everything `pub` in its parent is part of the crate's API.

use oxccl_backend::Result;

use super::{HAS_HELPERS, HAS_NETWORK, HOST_NAME, Host, Isa, LOCAL_TRANSPORT_NAME, NETWORKS};
use crate::Settings;

const ABOUT_THREADS: &str = if HAS_HELPERS { "threads for long calls" } else { "one thread a rank" };

/// This host's network interfaces, each with an address.
pub fn interfaces() -> Result<Vec<String>> {
    Ok(super::interfaces()?.iter().map(ToString::to_string).collect())
}

/// The libfabric providers on this host. It loads libfabric.
pub fn fabric_providers() -> Result<Vec<String>> {
    super::fabric_providers()
}

/// One line of what [`backends`] reports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BackendInfo {
    /// As `oxccl info` shows it.
    pub name: &'static str,
    /// `compute` or `transport`.
    pub role: &'static str,
    /// What it would use on this machine.
    pub detail: String,
}

/// The backends in this build, except the [`device_backends`](super::device_backends), and what each would
/// use under `settings`.
pub fn backends(settings: &Settings) -> Vec<BackendInfo> {
    let (used, best) = (Host::new(settings.isa).isa().name(), Isa::detect().name());
    let limited = if used == best { String::new() } else { format!(" (this processor has {best})") };
    let transport = |name, detail| BackendInfo { name, role: "transport", detail };
    let mut all = vec![
        BackendInfo {
            name: HOST_NAME,
            role: "compute",
            detail: format!("instruction set {used}{limited}, {ABOUT_THREADS}"),
        },
        transport(LOCAL_TRANSPORT_NAME, format!("up to {} ranks a host", crate::MAX_RANKS_PER_HOST)),
    ];
    if HAS_NETWORK {
        all.extend(NETWORKS.iter().map(|network| transport(network.name, network.about.into())));
    }
    all
}
