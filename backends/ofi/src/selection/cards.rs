//! What sysfs says of a NIC, and which of a host's NICs each rank gets.

use std::fs;
use std::path::{Path, PathBuf};

use oxccl_backend::PciAddress;
use oxccl_backend::transport::Locality;

/// The most NICs that one rank uses.
pub const MAX_RAILS: usize = 4;

#[derive(Clone, Default)]
pub struct Card {
    pub name: String,
    pub folder: PathBuf,
    pub gigabits: Option<u32>,
    /// InfiniBand or Ethernet.
    pub link_layer: String,
    /// The PCI vendor's number, such as "0x8086".
    pub vendor: String,
    pub position: Position,
}

impl Card {
    /// Whatever the driver does not say is left empty.
    pub fn read(nic: &str) -> Self {
        let name = device_name(nic);
        let class = if name.starts_with("cxi") { "cxi" } else { "infiniband" };
        let folder = PathBuf::from(format!("/sys/class/{class}/{name}"));
        let read = |file| fs::read_to_string(folder.join(file)).unwrap_or_default().trim().to_owned();
        let gigabits = read("ports/1/rate")
            .split(|c: char| !c.is_ascii_digit())
            .next()
            .and_then(|rate| rate.parse().ok());
        let (link_layer, vendor) = (read("ports/1/link_layer"), read("device/vendor"));
        let position = Position::read(&folder.join("device"));
        Self { name: name.into(), folder, gigabits, link_layer, vendor, position }
    }

    /// Whether its traffic with that device is known to cross a CPU, where it is often slower than a copy to the host.
    pub fn is_far_from(&self, device: PciAddress) -> bool {
        let device = Position::of_rank(&Locality { cpus: Vec::new(), device: Some(device) });
        // Devices on one switch share a host bridge, and also one of its ports.
        !self.position.path.is_empty() && !device.path.is_empty() && self.position.nearness(&device).0 < 2
    }
}

/// Where a card or a rank lies in its host.
#[derive(Clone, Default)]
pub struct Position {
    /// From the PCI host bridge down to the device. It is empty if there is none.
    path: Vec<String>,
    /// The CPUs on that device's NUMA node, or those of a rank with no device: a bit each.
    cpus: Vec<u64>,
}

impl Position {
    fn read(device: &Path) -> Self {
        let cpus = parse_mask(fs::read_to_string(device.join("local_cpus")).unwrap_or_default().trim());
        Self { path: pci_path(&fs::canonicalize(device).unwrap_or_default()), cpus }
    }

    pub fn of_rank(rank: &Locality) -> Self {
        Self::of_rank_in(Path::new("/sys/bus/pci/devices"), rank)
    }

    fn of_rank_in(devices: &Path, rank: &Locality) -> Self {
        let device = rank.device.map(|address| Self::read(&devices.join(address.to_string())));
        device
            .filter(|device| !device.path.is_empty())
            .unwrap_or_else(|| Self { path: Vec::new(), cpus: rank.cpus.clone() })
    }

    /// How many bridges both lie behind, and whether they share a NUMA node.
    fn nearness(&self, other: &Self) -> (usize, bool) {
        let bridges = self.path.iter().zip(&other.path).take_while(|(own, theirs)| own == theirs).count();
        (bridges, self.cpus.iter().zip(&other.cpus).any(|(own, theirs)| own & theirs != 0))
    }
}

/// The end of a device's folder in sysfs, from a host bridge such as `pci0000:3a` on.
fn pci_path(folder: &Path) -> Vec<String> {
    let names = folder.iter().map(|name| name.to_string_lossy().into_owned());
    names.skip_while(|name| !(name.starts_with("pci") && name.contains(':'))).collect()
}

/// efa calls its domains "NIC-rdm".
pub fn device_name(nic: &str) -> &str {
    nic.strip_suffix("-rdm").unwrap_or(nic)
}

/// From groups of 32 bits in hexadecimal, the highest first.
fn parse_mask(text: &str) -> Vec<u64> {
    let halves: Vec<_> = text.rsplit(',').map(|half| u64::from_str_radix(half, 16).unwrap_or(0)).collect();
    halves.chunks(2).map(|pair| pair[0] | pair.get(1).unwrap_or(&0) << 32).collect()
}

/// The indices of the cards that `rank` gets. Every rank computes the same division: in turns, each takes the least used
/// of its nearest cards, and then more of those while any is unused.
pub fn assign(cards: &[Position], ranks: &[Position], rank: usize) -> Vec<usize> {
    let (mut users, mut own) = (vec![0; cards.len()], Vec::new());
    for turn in 0..MAX_RAILS {
        for (index, position) in ranks.iter().enumerate() {
            let nearest = cards.iter().map(|card| card.nearness(position)).max();
            let near = (0..cards.len()).filter(|&card| Some(cards[card].nearness(position)) == nearest);
            if let Some(card) =
                near.min_by_key(|&card| users[card]).filter(|&card| turn == 0 || users[card] == 0)
            {
                users[card] += 1;
                own.extend((index == rank).then_some(card));
            }
        }
    }
    own
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each is "CPUS", or "CPUS FOLDER-UNDER-/sys/devices".
    fn divide(cards: &[&str], ranks: &[&str]) -> Vec<Vec<usize>> {
        let position = |text: &&str| {
            let (mask, folder) = text.split_once(' ').unwrap_or((text, ""));
            Position { cpus: parse_mask(mask), path: pci_path(&Path::new("/sys/devices").join(folder)) }
        };
        let [cards, ranks] = [cards, ranks].map(|all| Vec::from_iter(all.iter().map(position)));
        (0..ranks.len()).map(|rank| assign(&cards, &ranks, rank)).collect()
    }

    #[test]
    fn ranks_take_the_cards_of_their_own_socket_in_any_order() {
        let (first, second) = ("ffffffff,ffffffff", "ffffffff,00000000,00000000");
        let ranks = ["1,0,0", "1", "2,0,0", "2,0"];
        assert_eq!(divide(&[first, first, second, second], &ranks), [[2], [0], [3], [1]]);
        assert_eq!(divide(&[first, second], &ranks), [[1], [0], [1], [0]]);
        assert_eq!(divide(&[first], &ranks), [[0]; 4]);
    }

    #[test]
    fn spare_cards_are_shared_out_but_not_to_another_socket() {
        assert_eq!(divide(&[""; 5], &["ff", "ff"]), [vec![0, 2, 4], vec![1, 3]]);
        assert_eq!(divide(&["f", "f0", "f"], &["1"]), [[0, 2]]);
        assert_eq!(divide(&["f"; 9], &["1"]), [[0, 1, 2, 3]]);
    }

    #[test]
    fn a_rank_takes_the_card_on_its_gpu_s_switch_or_else_on_its_socket() {
        let cards = [
            "0f pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:08.0/0000:04:00.0",
            "0f pci0000:00/0000:00:02.0/0000:11:00.0/0000:12:08.0/0000:14:00.0",
            "f0 pci0000:80/0000:80:01.0/0000:81:00.0",
        ];
        let gpus = [
            "f0 pci0000:c0/0000:c0:01.0/0000:c1:00.0",
            "0f pci0000:00/0000:00:02.0/0000:11:00.0/0000:12:00.0/0000:13:00.0",
            "0f pci0000:00/0000:00:02.0/0000:11:00.0/0000:12:01.0/0000:15:00.0",
            "0f pci0000:00/0000:00:01.0/0000:01:00.0/0000:02:00.0/0000:03:00.0",
        ];
        assert_eq!(divide(&cards, &gpus), [[2], [1], [1], [0]]);
        assert_eq!(divide(&cards, &gpus[1..2]), [[1]]);
        // A virtual machine may have all its devices on one bus.
        let flat = ["0f pci0000:00/0000:00:04.0", "f0 pci0000:00/0000:00:05.0"];
        assert_eq!(divide(&flat, &["f0 pci0000:00/0000:00:06.0"]), [[1]]);
    }

    #[test]
    fn a_gpu_s_position_is_read_from_sysfs_and_replaces_the_rank_s_cpus() {
        let sysfs = tempfile::tempdir().unwrap();
        let folder = sysfs.path().join("devices/pci0000:3a/0000:3a:00.0/0000:3b:00.0");
        fs::create_dir_all(&folder).unwrap();
        fs::write(folder.join("local_cpus"), "00000001,00000000\n").unwrap();
        std::os::unix::fs::symlink(&folder, sysfs.path().join("0000:3b:00.0")).unwrap();
        let of = |bus| {
            let device = Some(PciAddress { domain: 0, bus, device: 0, function: 0 });
            let Position { path, cpus } =
                Position::of_rank_in(sysfs.path(), &Locality { cpus: vec![1], device });
            (path.join("/"), cpus)
        };
        assert_eq!(of(0x3b), ("pci0000:3a/0000:3a:00.0/0000:3b:00.0".into(), vec![1 << 32]));
        assert_eq!(of(0x3c), (String::new(), vec![1]));
    }
}
