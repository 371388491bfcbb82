//! What sysfs says of a NIC, and which of a host's NICs each rank gets.

use std::fs;
use std::path::PathBuf;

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
    /// The CPUs on its NUMA node, a bit each.
    cpus: Vec<u64>,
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
        let (link_layer, vendor, cpus) =
            (read("ports/1/link_layer"), read("device/vendor"), read("device/local_cpus"));
        Self { name: name.into(), folder, gigabits, link_layer, vendor, cpus: parse_mask(&cpus) }
    }

    /// How many of `cpus` lie near it.
    fn nearness(&self, cpus: &[u64]) -> u32 {
        self.cpus.iter().zip(cpus).map(|(own, theirs)| (own & theirs).count_ones()).sum()
    }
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

/// The indices of the cards that `rank` gets, among ranks with these `cpus`. Every rank computes the same division: in
/// turns, each takes the least used of its nearest cards, and then more of those while any is unused.
pub fn assign(cards: &[Card], cpus: &[Vec<u64>], rank: usize) -> Vec<usize> {
    let (mut users, mut own) = (vec![0; cards.len()], Vec::new());
    for turn in 0..MAX_RAILS {
        for (index, cpus) in cpus.iter().enumerate() {
            let is_any_near = cards.iter().any(|card| card.nearness(cpus) > 0);
            let near = (0..cards.len()).filter(|&card| !is_any_near || cards[card].nearness(cpus) > 0);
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

    fn divide(cards: &[&str], ranks: &[&str]) -> Vec<Vec<usize>> {
        let cards: Vec<_> =
            cards.iter().map(|mask| Card { cpus: parse_mask(mask), ..Card::default() }).collect();
        let cpus: Vec<_> = ranks.iter().map(|mask| parse_mask(mask)).collect();
        (0..ranks.len()).map(|rank| assign(&cards, &cpus, rank)).collect()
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
}
