//! Choosing a provider and its NICs.

mod cards;
mod devices;

use std::env;
use std::net::{IpAddr, Ipv4Addr};

use oxccl_backend::transport::Locality;
use oxccl_backend::{Error, Result, error};

pub use cards::{Card, MAX_RAILS};
use cards::{Position, assign, device_name};

use crate::fabric::{FI_SOCKADDR, FI_SOCKADDR_IN6, Info, Library, ProcessGuard};

/// Intel and Cornelis, whose cards psm3 is written for.
const PSM3_VENDORS: [&str; 2] = ["0x8086", "0x434e"];

/// How to choose and use a provider. libfabric's own variables, such as `FI_PROVIDER`, apply as well.
#[derive(Clone, Debug)]
pub struct Options {
    /// Providers that run over IP sockets listen here, and nowhere else.
    pub address: IpAddr,
    /// Accepts only a hardware fabric: nothing that runs over sockets or shared memory.
    pub fast_only: bool,
    /// One for each rank on the host. The NICs are divided among those ranks.
    pub localities: Vec<Locality>,
    /// This rank's index among them.
    pub local_rank: usize,
    /// The NICs to choose from, separated by commas. A name may end in `*`.
    pub nics: Option<String>,
    /// Registers memory even if the provider does not ask for it, so that tests take a real fabric's path.
    pub always_register: bool,
    /// Asks the provider for `FI_HMEM`, and goes on without if it has none.
    pub device_memory: bool,
}

impl Options {
    /// Takes any provider and NIC, for a rank that is alone on its host.
    pub fn new(address: IpAddr) -> Self {
        let localities = vec![Locality::default()];
        Self {
            address,
            fast_only: false,
            localities,
            local_rank: 0,
            nics: None,
            always_register: false,
            device_memory: true,
        }
    }
}

/// What a provider runs on, best first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Medium {
    Fabric,
    Tcp,
    Other,
    OneHost,
}

/// `None` if the entry must not be used.
fn medium(info: &Info) -> Option<Medium> {
    let nic = &info.nic;
    Some(match (&*info.provider, info.is_connected) {
        // XRC connections need another protocol to set up.
        ("verbs", true) if nic.ends_with("-xrc") => return None,
        // Its sends have at most 8 KiB.
        ("efa", _) if info.fabric == "efa-direct" => return None,
        // Soft-RoCE and soft-iWARP are the kernel's sockets behind the verbs interface.
        ("verbs", true) | ("psm3", false) if nic.starts_with("rxe") || nic.starts_with("siw") => {
            Medium::Other
        }
        ("verbs", true) => Medium::Fabric,
        ("tcp", true) => Medium::Tcp,
        // It can crash the survivors of a rank's death.
        (_, true) | ("verbs;ofi_rxm", _) => return None,
        // psm3 (1.15 to 2.6) also offers other vendors' cards, and every Ethernet interface over sockets.
        ("psm3", _) if !PSM3_VENDORS.contains(&&*Card::read(nic).vendor) => Medium::Other,
        ("efa" | "cxi" | "psm2" | "psm3" | "opx" | "gni", _) => Medium::Fabric,
        ("shm" | "sm2", _) => Medium::OneHost,
        _ => Medium::Other,
    })
}

/// The core provider, without the utility providers that are layered on it.
fn core_provider(info: &Info) -> &str {
    info.provider.split(';').next().unwrap_or_default()
}

/// Whether the provider listens on one of the kernel's IP addresses.
pub fn uses_sockets(info: &Info) -> bool {
    (FI_SOCKADDR..=FI_SOCKADDR_IN6).contains(&info.address_format) && core_provider(info) != "verbs"
}

/// Fails unless this host has a hardware fabric. It loads libfabric only if there is a device.
pub fn require_fast_fabric() -> Result<()> {
    devices::require_fabric_device()?;
    let (_guard, options) =
        (ProcessGuard::new(), Options { fast_only: true, ..Options::new(Ipv4Addr::LOCALHOST.into()) });
    best_nics(&Library::get()?.infos(None)?, &options).map(drop).map_err(refusal)
}

/// The entries for the NICs that this rank may use, and the indices of its share. There is at least one.
pub fn select(options: &Options) -> Result<(Vec<Info>, Vec<usize>)> {
    let _guard = ProcessGuard::new();
    let mut infos = candidates(options)?;
    if uses_sockets(&infos[0]) {
        let is_alike =
            |info: &Info| (&info.provider, info.is_connected) == (&infos[0].provider, infos[0].is_connected);
        let bound = Library::get()?.infos(Some(options.address))?.into_iter().find(is_alike);
        let refusal =
            || refusal(error!(System, "cannot use provider {} on {}", infos[0].provider, options.address));
        return Ok((vec![bound.ok_or_else(refusal)?], vec![0]));
    }
    // A host's slower NICs, or those of another kind, are on another network.
    let mut cards: Vec<_> = infos.iter().map(|info| Card::read(&info.nic)).collect();
    let best = cards.iter().rev().max_by_key(|card| card.gigabits).cloned().unwrap_or_default();
    let is_alike = |card: &Card| (card.gigabits, &card.link_layer) == (best.gigabits, &best.link_layer);
    let mut alike = cards.iter().map(is_alike);
    infos.retain(|_| alike.next() == Some(true));
    cards.retain(is_alike);
    let ranks: Vec<_> = options.localities.iter().map(Position::of_rank).collect();
    let cards: Vec<_> = cards.into_iter().map(|card| card.position).collect();
    Ok((infos, assign(&cards, &ranks, options.local_rank)))
}

/// The best provider's entry for each of its NICs that `options` allow. There is at least one.
pub fn candidates(options: &Options) -> Result<Vec<Info>> {
    let infos = Library::get()?.infos(None)?;
    let best = best_nics(&infos, options).map_err(refusal)?;
    // The kernel takes a verbs device's commands only from the process that opened it, and libfabric keeps those open.
    if matches!(&*best[0].provider, "verbs" | "efa") && !Library::get()?.generation.is_current() {
        return Err(error!(System, "a forked child cannot use the NICs that libfabric opened in its parent"));
    }
    if best[0].provider == "efa" {
        devices::require_safe_forks()?;
    }
    Ok(best.into_iter().cloned().collect())
}

/// Makes a sentence of `reason`, which says what libfabric lacks.
fn refusal(reason: Error) -> Error {
    let library = Library::get().map(Library::name).unwrap_or_default();
    let filter =
        env::var("FI_PROVIDER").map(|names| format!(" (FI_PROVIDER is {names:?})")).unwrap_or_default();
    Error::new(reason.kind(), format!("{library} {}{filter}", reason.message()))
}

fn best_nics<'a>(infos: &'a [Info], options: &Options) -> Result<Vec<&'a Info>> {
    let usable = || infos.iter().filter(|info| medium(info).is_some());
    if usable().next().is_none() {
        return Err(error!(System, "has no provider of reliable messages"));
    }
    let fast = || usable().filter(|info| !options.fast_only || medium(info) == Some(Medium::Fabric));
    if fast().next().is_none() {
        return Err(error!(System, "finds no fast fabric, only {}", names(usable(), core_provider)));
    }
    let filter = options.nics.as_deref().unwrap_or_default();
    let allowed = || fast().filter(|info| passes(filter, &info.nic));
    // Of the providers that are not fast, verbs' own connections are the best tested.
    let rank = |info: &&Info| (medium(info), medium(info) == Some(Medium::Other) && !info.is_connected);
    let Some(best) = allowed().min_by_key(rank) else {
        return Err(error!(System, "has no NIC called {filter:?}, only {}", names(fast(), |info| &info.nic)));
    };
    let kind =
        |info: &'a Info| (&info.provider, &info.fabric, info.address_format, info.is_connected, medium(info));
    Ok(distinct(allowed().filter(|info| kind(info) == kind(best)), |info| &info.nic))
}

/// Whether a list of names allows `nic`. A name may end in `*`, and one that starts with `^` is excluded. A
/// list with only exclusions allows all other NICs.
fn passes(filter: &str, nic: &str) -> bool {
    let device = device_name(nic);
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
    use super::*;

    /// The provider, and its NICs, that are chosen among lines for [`Info::parse`].
    fn pick(lines: &[&str], adjust: impl FnOnce(&mut Options)) -> Result<String, String> {
        let infos: Vec<_> = lines.iter().map(|line| Info::parse(line)).collect();
        let mut options = Options::new(Ipv4Addr::LOCALHOST.into());
        adjust(&mut options);
        let best = best_nics(&infos, &options).map_err(|error| error.message().to_owned())?;
        Ok(format!("{} {}", best[0].provider, names(best.into_iter(), |info| &info.nic)))
    }

    #[test]
    fn a_fabric_beats_tcp_and_tcp_beats_the_rest() {
        let lines = ["shm shm shm", "udp;ofi_rxd net lo", "tcp net lo connected", "cxi cxi cxi0"];
        let best = [1, 2, 3, 4].map(|count| pick(&lines[..count], |_| ()).unwrap());
        assert_eq!(best, ["shm shm", "udp;ofi_rxd lo", "tcp lo", "cxi cxi0"]);
    }

    #[test]
    fn software_and_layers_are_not_fast() {
        let lines = [
            "psm3 ib mlx5_0",
            "verbs;ofi_rxm ib mlx5_0",
            "verbs;ofi_rxd ib mlx5_0-dgram",
            "verbs ib mlx5_0-xrc connected",
            "verbs ib rxe0 connected",
            "tcp net lo connected",
        ];
        let refusal = pick(&lines, |options| options.fast_only = true).unwrap_err();
        assert_eq!(refusal, "finds no fast fabric, only psm3, verbs, tcp");
        assert_eq!(pick(&lines[..5], |_| ()).unwrap(), "verbs rxe0");
        assert_eq!(pick(&lines[1..2], |_| ()).unwrap_err(), "has no provider of reliable messages");
    }

    #[test]
    fn the_nics_are_those_of_one_provider_and_network() {
        let lines = [
            "psm3 a mlx5_0",
            "verbs a mlx5_0 connected",
            "verbs a mlx5_0 connected",
            "verbs b mlx5_1 connected",
            "verbs a mlx5_2 connected",
            "verbs;ofi_rxd a mlx5_3",
        ];
        assert_eq!(pick(&lines, |_| ()).unwrap(), "verbs mlx5_0, mlx5_2");
    }

    #[test]
    fn a_filter_takes_whole_names_or_patterns() {
        let lines = ["efa efa-direct rdmap2-rdm", "efa efa rdmap10-rdm", "efa efa rdmap1-rdm"];
        let with = |filter: &str| pick(&lines, |options| options.nics = Some(filter.into()));
        assert_eq!(with("ib0, rdmap1").unwrap(), "efa rdmap1-rdm");
        assert_eq!(with("rdmap*").unwrap(), "efa rdmap10-rdm, rdmap1-rdm");
        assert_eq!(with("^rdmap10").unwrap(), "efa rdmap1-rdm");
        assert_eq!(with("rdmap*,^rdmap10*").unwrap(), "efa rdmap1-rdm");
        assert_eq!(with("").unwrap(), "efa rdmap10-rdm, rdmap1-rdm");
        assert_eq!(with("ib0").unwrap_err(), "has no NIC called \"ib0\", only rdmap10-rdm, rdmap1-rdm");
    }
}
