//! Ids that each rank works out alone, for launchers that have no exchange.

use std::net::Ipv6Addr;
use std::ops::Range;

use oxccl_backend::Result;
use sha2::{Digest, Sha256};

use super::{is_set, refused, text};
use crate::bootstrap::id::{self, RootLocation};
use crate::config::settings::ADDR;
use crate::{Settings, UniqueId};

/// Below the ports that Linux gives to outgoing connections, and those of Kubernetes' services.
const DERIVED_PORTS: Range<u64> = 20_000..30_000;

/// Where a launcher's variables lead.
pub(super) struct Place<'a> {
    /// The variable that names the host, and the host.
    pub host: (&'a str, &'a str),
    pub port: u16,
    /// The same on all ranks, and not in another job that could have this host and port.
    pub job: &'a [u8],
    /// What the launcher's exchange has given the ranks before.
    pub secret: Option<u128>,
    /// `None` if the launcher does not say.
    pub is_one_host: Option<bool>,
}

impl Place<'_> {
    /// A job on one host opens no port. `OXCCL_ADDR` overrides the place.
    pub fn id(self, settings: &Settings) -> Result<UniqueId> {
        let (variable, host) = self.host;
        let at_host =
            |port| at(host, port, self.job).map_err(|_| refused(variable, "a name or an IP address"));
        let mut id = match is_set(ADDR).then(|| given(self.job)).transpose()? {
            // Ranks may spell the given host differently.
            Some(UniqueId { root_location: RootLocation::At { port, .. }, .. })
                if self.is_one_host == Some(true) =>
            {
                at_host(port)?
            }
            Some(id) => id,
            None => at_host(self.port)?,
        };
        if let Some(secret) = self.secret {
            (id.secret, id.is_guessable) = (id.secret ^ secret, false);
        }
        match self.is_one_host {
            Some(true) => id.root_location = RootLocation::Local,
            Some(false) if id.admits_only_its_user(settings) => return Err(id::needs_secret()),
            _ => {}
        }
        Ok(id)
    }
}

/// The id of a job whose rank 0 listens at `OXCCL_ADDR`.
pub(super) fn given(job: &[u8]) -> Result<UniqueId> {
    let accepts = "rank 0's host and a port from 1 to 65535, such as node1:29400 or [fd00::1]:29400";
    let address = text(ADDR)?;
    split(&address).and_then(|(host, port)| at(host, port, job).ok()).ok_or_else(|| refused(ADDR, accepts))
}

fn at(host: &str, port: u16, job: &[u8]) -> Result<UniqueId> {
    let mut id = UniqueId { is_guessable: true, ..UniqueId::at(host, port, job)? };
    id.name ^= bytemuck::pod_read_unaligned::<u64>(&Sha256::digest(job)[..8]);
    Ok(id)
}

pub(super) fn derive_port(number: u64) -> u16 {
    (DERIVED_PORTS.start + number % (DERIVED_PORTS.end - DERIVED_PORTS.start)) as u16
}

/// The host and the port.
fn split(address: &str) -> Option<(&str, u16)> {
    let address = match address.split_once("://") {
        Some((scheme, rest)) => scheme.eq_ignore_ascii_case("tcp").then(|| rest.trim_end_matches('/'))?,
        None => address,
    };
    let (host, port) = address.rsplit_once(':')?;
    let host = match host.trim().strip_prefix('[') {
        Some(inside) => inside
            .strip_suffix(']')
            .filter(|ip| ip.split_once('%').map_or(*ip, |(ip, _zone)| ip).parse::<Ipv6Addr>().is_ok())?,
        // Without brackets, the last group of an IPv6 address would pass for a port.
        None => Some(host.trim()).filter(|host| !host.is_empty() && !host.contains([':', ']', '/']))?,
    };
    Some((host, port.trim().parse().ok().filter(|&port| port != 0)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_as_people_type_them() {
        for text in ["node-0.job:80", "node-0.job : 80", "tcp://node-0.job:80", "TCP://node-0.job:080/"] {
            assert_eq!(split(text), Some(("node-0.job", 80)), "{text}");
        }
        assert_eq!(split("10.0.0.1:65535"), Some(("10.0.0.1", 65535)));
        assert_eq!(split("[fd00::1]:80"), Some(("fd00::1", 80)));
        assert_eq!(split("[fe80::1%2]:80"), Some(("fe80::1%2", 80)));
        for text in ["node", "node:", ":80", "node:0", "node:65536", "node:http", "http://node:80"] {
            assert_eq!(split(text), None, "{text}");
        }
        for text in ["fd00::1", "fd00::1:80", "[fd00::1]", "[fd00::1:80", "[node]:80", "node]:80"] {
            assert_eq!(split(text), None, "{text}");
        }
    }
}
