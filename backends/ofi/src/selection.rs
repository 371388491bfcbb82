//! Choosing a provider and a NIC.

use std::path::Path;

use crate::library::Info;
use crate::{Options, sys};

/// What a provider runs on, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Medium {
    Fabric,
    Tcp,
    Other,
    OneHost,
}

fn medium(info: &Info) -> Medium {
    let nic = &info.nic;
    match core_provider(info) {
        // Soft-RoCE and soft-iWARP are the kernel's sockets behind the verbs interface.
        "verbs" | "psm3" if nic.starts_with("rxe") || nic.starts_with("siw") => Medium::Other,
        // psm3 (1.15 to 2.6) also offers every Ethernet interface, over sockets.
        "psm3" if !Path::new(&format!("/sys/class/infiniband/{nic}")).exists() => Medium::Other,
        "verbs" | "efa" | "cxi" | "psm2" | "psm3" | "opx" | "gni" => Medium::Fabric,
        "tcp" => Medium::Tcp,
        "shm" | "sm2" => Medium::OneHost,
        _ => Medium::Other,
    }
}

/// The core provider, without the utility providers that are layered on it.
fn core_provider(info: &Info) -> &str {
    info.provider.split(';').next().unwrap_or_default()
}

/// Whether the provider listens on one of the kernel's IP addresses.
pub fn uses_sockets(info: &Info) -> bool {
    (sys::FI_SOCKADDR..=sys::FI_SOCKADDR_IN6).contains(&info.address_format) && core_provider(info) != "verbs"
}

/// The best entry that `options` allow. An error is the rest of a sentence that says why there is none.
pub fn choose<'a>(infos: &'a [Info], options: &Options) -> Result<&'a Info, String> {
    best_nics(infos, options).map(|nics| nics[options.local_rank % nics.len()])
}

/// The best provider's entry for each of its NICs. There is at least one.
pub fn best_nics<'a>(infos: &'a [Info], options: &Options) -> Result<Vec<&'a Info>, String> {
    if infos.is_empty() {
        return Err("has no provider of reliable tagged messages".into());
    }
    let fast = || infos.iter().filter(|info| !options.fast_only || medium(info) == Medium::Fabric);
    if fast().next().is_none() {
        return Err(format!("finds no fast fabric, only {}", names(infos.iter(), core_provider)));
    }
    let filter = options.nics.as_deref().unwrap_or_default();
    let allowed = || fast().filter(|info| passes(filter, &info.nic));
    let Some(best) = allowed().min_by_key(|info| medium(info)) else {
        return Err(format!("has no NIC called {filter:?}, only {}", names(fast(), |info| &info.nic)));
    };
    let alike = allowed().filter(|info| {
        (&info.provider, &info.fabric, info.address_format, medium(info))
            == (&best.provider, &best.fabric, best.address_format, medium(best))
    });
    Ok(distinct(alike, |info| &info.nic))
}

/// Whether a list of names allows `nic`. A name may end in `*`, and one that starts with `^` is excluded. A
/// list with only exclusions allows all other NICs.
fn passes(filter: &str, nic: &str) -> bool {
    // efa calls its domains "NIC-rdm".
    let device = nic.strip_suffix("-rdm").unwrap_or(nic);
    let fits = |name: &str| {
        name == nic || name == device || name.strip_suffix('*').is_some_and(|start| nic.starts_with(start))
    };
    let mut is_wanted = None;
    for name in filter.split([',', ' ']).filter(|name| !name.is_empty()) {
        match name.strip_prefix('^') {
            Some(unwanted) if fits(unwanted) => return false,
            Some(_) => {}
            None => *is_wanted.get_or_insert(false) |= fits(name),
        }
    }
    is_wanted.unwrap_or(true)
}

/// The first entry with each name.
fn distinct<'a>(infos: impl Iterator<Item = &'a Info>, name: fn(&Info) -> &str) -> Vec<&'a Info> {
    let mut firsts: Vec<&Info> = Vec::new();
    for info in infos {
        if firsts.iter().all(|first| name(first) != name(info)) {
            firsts.push(info);
        }
    }
    firsts
}

fn names<'a>(infos: impl Iterator<Item = &'a Info>, name: fn(&Info) -> &str) -> String {
    distinct(infos, name).into_iter().map(name).collect::<Vec<_>>().join(", ")
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    /// Chooses among lines of "provider fabric NIC".
    fn pick(lines: &[&str], adjust: impl FnOnce(&mut Options)) -> Result<String, String> {
        let info = |line: &&str| {
            let [provider, fabric, nic] =
                line.split(' ').map(String::from).collect::<Vec<_>>().try_into().unwrap();
            Info { provider, fabric, nic, ..Info::default() }
        };
        let infos: Vec<_> = lines.iter().map(info).collect();
        let mut options = Options::new(Ipv4Addr::LOCALHOST.into());
        adjust(&mut options);
        choose(&infos, &options).map(|info| format!("{} {}", info.provider, info.nic))
    }

    #[test]
    fn a_fabric_beats_tcp_and_tcp_beats_the_rest() {
        let lines = ["shm shm shm", "udp;ofi_rxd net lo", "tcp net lo", "cxi cxi cxi0"];
        let best = [1, 2, 3, 4].map(|count| pick(&lines[..count], |_| ()).unwrap());
        assert_eq!(best, ["shm shm", "udp;ofi_rxd lo", "tcp lo", "cxi cxi0"]);
    }

    #[test]
    fn software_is_not_fast() {
        let lines =
            ["psm3 net eth0", "verbs;ofi_rxm ib rxe0", "tcp;ofi_rxm net lo", "tcp net lo", "shm shm shm"];
        let refusal = pick(&lines, |options| options.fast_only = true).unwrap_err();
        assert_eq!(refusal, "finds no fast fabric, only psm3, verbs, tcp, shm");
    }

    #[test]
    fn ranks_spread_over_the_nics_of_one_provider_and_network() {
        let lines = [
            "verbs;ofi_rxm a mlx5_0",
            "verbs;ofi_rxm a mlx5_0",
            "verbs;ofi_rxm b mlx5_1",
            "verbs;ofi_rxm a mlx5_2",
            "verbs;ofi_rxd a mlx5_3",
        ];
        let picks = [0, 1, 2].map(|rank| pick(&lines, |options| options.local_rank = rank).unwrap());
        assert_eq!(picks, ["verbs;ofi_rxm mlx5_0", "verbs;ofi_rxm mlx5_2", "verbs;ofi_rxm mlx5_0"]);
    }

    #[test]
    fn a_filter_takes_whole_names_or_patterns() {
        let lines = ["efa efa rdmap10-rdm", "efa efa rdmap1-rdm"];
        let with = |filter: &str| pick(&lines, |options| options.nics = Some(filter.into()));
        assert_eq!(with("ib0, rdmap1").unwrap(), "efa rdmap1-rdm");
        assert_eq!(with("rdmap*").unwrap(), "efa rdmap10-rdm");
        assert_eq!(with("^rdmap10").unwrap(), "efa rdmap1-rdm");
        assert_eq!(with("rdmap*,^rdmap10*").unwrap(), "efa rdmap1-rdm");
        assert_eq!(with("").unwrap(), "efa rdmap10-rdm");
        assert_eq!(with("ib0").unwrap_err(), "has no NIC called \"ib0\", only rdmap10-rdm, rdmap1-rdm");
    }
}
