//! Where rank 0 listens in a job that was given its host and port.

use std::net::{IpAddr, SocketAddr};

use oxccl_backend::{Result, error};
use oxccl_os::net::{self, Socket};

use super::Participant;
use super::network::{self, EVERYWHERE};
use crate::bootstrap::id::needs_secret;

/// Listens at those of the addresses of `host` that are this host's own.
pub(super) fn listen_at(
    participant: Participant<'_>,
    host: &str,
    addresses: &[SocketAddr],
    port: u16,
) -> Result<Vec<Socket>> {
    let Participant { settings, is_one_user, .. } = participant;
    let mut ips: Vec<_> = addresses.iter().filter(|&&at| network::is_own(at)).map(SocketAddr::ip).collect();
    let is_address = host.split('%').next().is_some_and(|ip| ip.parse::<IpAddr>().is_ok());
    let is_exact = !ips.is_empty() && (is_address || host == "localhost" || is_one_user);
    match network::chosen_ips(settings)? {
        _ if is_exact => {}
        _ if is_one_user => return Err(needs_secret()),
        Some(chosen) => ips.extend(chosen),
        None if is_address => {
            return Err(error!(
                InvalidArgument,
                "rank 0 is to listen at {host}, which is no address of its host; if that leads here, \
                 set {} to the interface on which it arrives",
                settings.iface_variable()
            ));
        }
        // Other hosts know this one by an address that it cannot look up: many map their name to loopback.
        None if ips.iter().all(IpAddr::is_loopback) => ips = vec![EVERYWHERE],
        None => {}
    }
    let mut listeners = Vec::new();
    for (index, &ip) in ips.iter().enumerate().filter(|&(index, ip)| !ips[..index].contains(ip)) {
        match net::listen(ip, Some(port..=port)) {
            Ok((listener, _)) => listeners.push(listener),
            // A name may have an address of a family that this host lacks.
            Err(_) if net::listen(ip, None).is_err() && (index + 1 < ips.len() || !listeners.is_empty()) => {}
            Err(_) => return Err(net::listen(ip, None).err().unwrap_or_else(|| network::port_in_use(port))),
        }
    }
    Ok(listeners)
}
