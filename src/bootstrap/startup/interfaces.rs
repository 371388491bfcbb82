//! The interfaces that TCP stripes over, besides the one on which the ranks have met.

use std::net::IpAddr;

use oxccl_os::net::{self, Interface};

use crate::Settings;

/// The most interfaces that a rank uses.
const MAX_INTERFACES: usize = 8;

/// One address of each.
pub(super) fn other_ips(settings: &Settings, own_ip: IpAddr) -> Vec<IpAddr> {
    if own_ip.is_loopback() {
        return Vec::new();
    }
    let all = net::interfaces().unwrap_or_default();
    let named = settings.iface.as_ref().map(|filter| filter.select(&all).unwrap_or_default());
    choose(&all, named.as_deref(), own_ip)
}

/// Unless the user has named the interfaces, a job opens no port on a public address and sends no data there, since that
/// may lead through the internet.
fn choose(all: &[Interface], named: Option<&[Interface]>, own_ip: IpAddr) -> Vec<IpAddr> {
    let mut used: Vec<_> = all.iter().filter(|own| own.address == own_ip).map(|own| &own.name).collect();
    let mut ips = Vec::new();
    for Interface { name, address, is_loopback, is_virtual } in named.unwrap_or(all) {
        let is_wanted = named.is_some() || !is_virtual && is_private(*address);
        if is_wanted && !is_loopback && !net::is_link_local(*address) && !used.contains(&name) {
            used.push(name);
            ips.push(*address);
        }
    }
    ips.truncate(MAX_INTERFACES - 1);
    ips
}

fn is_private(ip: IpAddr) -> bool {
    match ip {
        // Clouds also use the shared range 100.64.0.0/10.
        IpAddr::V4(ip) => ip.is_private() || matches!(ip.octets(), [100, 64..128, ..]),
        IpAddr::V6(ip) => ip.is_unique_local(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn public_and_virtual_interfaces_are_used_only_if_they_are_named() {
        let all = [
            ("eth0", "10.0.0.1"),
            ("eth0", "fd00::1"),
            ("eth1", "203.0.113.1"),
            ("eth2", "2001:db8::1"),
            ("eth2", "100.64.0.1"),
            ("eth3", "fe80::1"),
            ("docker0", "172.17.0.1"),
            ("lo", "127.0.0.1"),
        ]
        .map(|(name, address)| Interface {
            name: name.into(),
            address: address.parse().unwrap(),
            is_loopback: name == "lo",
            is_virtual: name == "docker0",
        });
        let chosen = |named| choose(&all, named, all[0].address);
        assert_eq!(chosen(None), [all[4].address]);
        assert_eq!(chosen(Some(&all)), [2, 3, 6].map(|index| all[index].address));
    }
}
