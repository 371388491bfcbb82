//! Ids that each rank works out alone, for launchers that have no exchange.

use std::env;
use std::net::Ipv6Addr;
use std::ops::Range;

use oxccl_backend::Result;
use sha2::{Digest, Sha256};

use super::{is_set, refused, text};
use crate::UniqueId;
use crate::id::Venue;
use crate::settings::{ADDR, SECRET};

/// Below the ports that Linux gives to outgoing connections, and those of Kubernetes' services.
const DERIVED_PORTS: Range<u64> = 20_000..30_000;

/// Where a launcher's variables lead.
pub(super) struct Place<'a> {
    pub host: &'a str,
    pub port: u16,
    /// The same on all ranks, and not in another job that could have this host and port.
    pub job: &'a [u8],
    pub is_one_host: bool,
}

impl Place<'_> {
    /// `OXCCL_ADDR` overrides the place. Without it, a job on one host opens no port.
    pub fn id(self) -> Result<UniqueId> {
        if is_set(ADDR) {
            return given(self.job);
        }
        let id = at(self.host, self.port, self.job)?;
        Ok(if self.is_one_host { UniqueId { venue: Venue::Local, ..id } } else { id })
    }
}

/// The id of a job whose rank 0 listens at `OXCCL_ADDR`.
pub(super) fn given(job: &[u8]) -> Result<UniqueId> {
    let accepts = "rank 0's host and a port from 1 to 65535, such as node1:29400 or [fd00::1]:29400";
    let address = text(ADDR)?;
    split(&address).and_then(|(host, port)| at(host, port, job).ok()).ok_or_else(|| refused(ADDR, accepts))
}

fn at(host: &str, port: u16, job: &[u8]) -> Result<UniqueId> {
    let mut id = UniqueId::at(host, port, &digest_with_secret(job).to_le_bytes())?;
    // Anyone on the host can read the name, so the secret has no part in it.
    id.name ^= digest(job, &[]) as u64;
    Ok(id)
}

pub(super) fn derive_port(number: u64) -> u16 {
    (DERIVED_PORTS.start + number % (DERIVED_PORTS.end - DERIVED_PORTS.start)) as u16
}

/// Empty if there is none. A secret that comes from a file often ends in a newline.
pub(super) fn secret() -> Vec<u8> {
    env::var_os(SECRET).unwrap_or_default().as_encoded_bytes().trim_ascii().into()
}

pub(super) fn digest_with_secret(context: &[u8]) -> u128 {
    digest(context, &secret())
}

fn digest(context: &[u8], secret: &[u8]) -> u128 {
    let hash = Sha256::new_with_prefix(context.len().to_le_bytes()).chain_update(context);
    bytemuck::pod_read_unaligned(&hash.chain_update(secret).finalize()[..16])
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
