//! How to reach a listener, in few enough bytes to fit in an id.

use std::fmt::{self, Write};
use std::net::{IpAddr, SocketAddr};

/// Those of base 64, without the id's separator or anything that a shell or a path would mind.
const DIGITS: &[u8; 64] = b"ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._";

/// Ends the text, so that a truncated one is refused.
const END: char = '=';

/// One byte holds a bit for each address's family, below a leading 1.
const MAX_ADDRESSES: usize = 7;

/// What keeps an id under 128 bytes.
const MAX_ADDRESS_BYTES: usize = 48;

/// A port, and the addresses at which it may be reached, best first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Addresses {
    port: u16,
    ips: Vec<IpAddr>,
}

impl Addresses {
    /// Keeps as many of `ips` as fit.
    pub fn new(port: u16, ips: &[IpAddr]) -> Self {
        let (mut addresses, mut room) = (Self { port, ips: Vec::new() }, MAX_ADDRESS_BYTES);
        for &ip in ips {
            let bytes = if ip.is_ipv4() { 4 } else { 16 };
            if bytes <= room && addresses.ips.len() < MAX_ADDRESSES && !addresses.ips.contains(&ip) {
                room -= bytes;
                addresses.ips.push(ip);
            }
        }
        addresses
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.ips.iter().map(|&ip| SocketAddr::new(ip, self.port))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        let families = self.ips.iter().rev().fold(1, |bits, ip| bits << 1 | u8::from(ip.is_ipv6()));
        let mut bytes = [&[families][..], &self.port.to_le_bytes()].concat();
        for ip in &self.ips {
            match ip {
                IpAddr::V4(ip) => bytes.extend(ip.octets()),
                IpAddr::V6(ip) => bytes.extend(ip.octets()),
            }
        }
        bytes
    }

    pub fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let (&[mut families, low, high], mut rest) = bytes.split_first_chunk()?;
        let mut ips = Vec::new();
        while families > 1 {
            ips.push(match families & 1 {
                0 => IpAddr::from(<[u8; 4]>::try_from(rest.split_off(..4)?).ok()?),
                _ => IpAddr::from(<[u8; 16]>::try_from(rest.split_off(..16)?).ok()?),
            });
            families >>= 1;
        }
        Some(Self::new(u16::from_le_bytes([low, high]), &ips))
            .filter(|addresses| addresses.to_bytes() == bytes)
    }

    pub fn from_text(text: &str) -> Option<Self> {
        let digits = text.strip_suffix(END)?.bytes().map(|c| DIGITS.iter().position(|&d| d == c));
        let digits = digits.map(|digit| Some(digit? as u8)).collect::<Option<Vec<_>>>()?;
        let mut bytes = regroup(&digits, 6, 8);
        bytes.truncate(digits.len() * 6 / 8);
        Self::from_bytes(&bytes).filter(|addresses| addresses.to_string() == text)
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for digit in regroup(&self.to_bytes(), 8, 6) {
            f.write_char(DIGITS[usize::from(digit)].into())?;
        }
        f.write_char(END)
    }
}

/// The same bits in groups of another width, of which the last is padded with zeros.
fn regroup(groups: &[u8], from: usize, to: usize) -> Vec<u8> {
    let mut regrouped = vec![0; (groups.len() * from).div_ceil(to)];
    for bit in 0..groups.len() * from {
        regrouped[bit / to] |= (groups[bit / from] >> (bit % from) & 1) << (bit % to);
    }
    regrouped
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::UniqueId;
    use crate::bootstrap::id::RootLocation;

    #[test]
    fn every_mix_of_families_keeps_its_order_and_fits_in_an_id() {
        for count in 0..=9 {
            for families in 0..1 << count {
                let ip = |i: u8| match families >> i & 1 {
                    0 => IpAddr::from([255 - i; 4]),
                    _ => IpAddr::from([255 - i; 16]),
                };
                let ips: Vec<_> = (0..count).map(ip).collect();
                let addresses = Addresses::new(50_001, &ips);
                assert!(addresses.ips.starts_with(&ips[..ips.len().min(3)]));
                let id = UniqueId {
                    root_location: RootLocation::AskMaker(addresses),
                    ..UniqueId::local().unwrap()
                };
                let text = id.to_string();
                assert!(text.len() < 128, "{text}");
                assert!((0..text.len()).all(|end| text[..end].parse::<UniqueId>().is_err()), "{text}");
                assert_eq!(text.parse(), Ok(id));
            }
        }
    }

    #[test]
    fn bytes_of_the_wrong_length_are_refused() {
        let bytes = Addresses::new(1, &[[10, 0, 0, 1].into()]).to_bytes();
        assert!(Addresses::from_bytes(&bytes).is_some());
        assert!((0..bytes.len()).all(|end| Addresses::from_bytes(&bytes[..end]).is_none()));
        assert_eq!(Addresses::from_bytes(&[&bytes[..], &[0]].concat()), None);
    }
}
