//! The value of `OXCCL_IFACE`.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use oxccl_backend::{Error, Result, error};

use super::Interface;

/// Chooses interfaces by a list of names, name prefixes, addresses and networks: `ib,eth0,10.1.0.0/16`.
///
/// Items from a `^` on are excluded, and names from a `=` on are whole names, not prefixes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct InterfaceFilter {
    /// The variable that the user has set, which errors name.
    pub variable: &'static str,
    text: String,
    included: Vec<Pattern>,
    excluded: Vec<Pattern>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Pattern {
    Name(String),
    Prefix(String),
    Network { address: IpAddr, bits: u32 },
}

impl InterfaceFilter {
    /// Those of `interfaces` that pass, in the order of the filter's items. There is at least one.
    pub fn select(&self, interfaces: &[Interface]) -> Result<Vec<Interface>> {
        let mut chosen = Vec::new();
        let everything = [Pattern::Prefix(String::new())];
        for pattern in if self.included.is_empty() { &everything[..] } else { &self.included } {
            for interface in interfaces.iter().filter(|interface| pattern.matches(interface)) {
                if !chosen.contains(interface) && !self.excluded.iter().any(|other| other.matches(interface))
                {
                    chosen.push(interface.clone());
                }
            }
        }
        if chosen.is_empty() {
            let names: Vec<_> = interfaces.iter().map(Interface::to_string).collect();
            let names = if names.is_empty() { "none".into() } else { names.join(", ") };
            return Err(error!(
                InvalidArgument,
                "{}={self} matches no interface that is up: {names}", self.variable
            ));
        }
        Ok(chosen)
    }
}

impl FromStr for InterfaceFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refusal = |why: &str| error!(InvalidArgument, "OXCCL_IFACE={text:?}: {why}");
        let mut filter = Self {
            variable: "OXCCL_IFACE",
            text: text.trim().into(),
            included: Vec::new(),
            excluded: Vec::new(),
        };
        let (mut exclude, mut whole) = (false, false);
        for word in text.split([',', ' ', '\t', '\n']) {
            let item = word.trim_start_matches(['^', '=']);
            let marks = &word[..word.len() - item.len()];
            exclude |= marks.contains('^');
            whole |= marks.contains('=');
            let patterns = if exclude { &mut filter.excluded } else { &mut filter.included };
            if let Some(network) = Pattern::network(item) {
                patterns.push(network);
            } else if item.contains('/') || item.contains('.') && item.starts_with(char::is_numeric) {
                return Err(refusal(&format!("{item:?} is not an address or a network such as 10.1.0.0/16")));
            } else if let Some(prefix) = item.strip_suffix('*') {
                patterns.push(Pattern::Prefix(prefix.into()));
            } else if !item.is_empty() {
                // The whole name goes first, so that `eth1` prefers eth1 to eth10.
                patterns.push(Pattern::Name(item.into()));
                patterns.extend((!whole).then(|| Pattern::Prefix(item.into())));
            }
        }
        if filter.included.is_empty() && filter.excluded.is_empty() {
            return Err(refusal("expected interface names, addresses or networks, such as eth0 or ^docker"));
        }
        Ok(filter)
    }
}

impl fmt::Display for InterfaceFilter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl Pattern {
    fn network(item: &str) -> Option<Self> {
        let (address, bits) = item.split_once('/').map_or((item, None), |(ip, bits)| (ip, Some(bits)));
        let address: IpAddr = address.trim_matches(['[', ']']).parse().ok()?;
        let width = if address.is_ipv4() { 32 } else { 128 };
        let bits = bits.map_or(Some(width), |bits| bits.parse().ok())?;
        (bits <= width).then_some(Self::Network { address, bits })
    }

    fn matches(&self, interface: &Interface) -> bool {
        match self {
            Self::Name(name) => interface.name == *name,
            Self::Prefix(prefix) => interface.name.starts_with(prefix),
            Self::Network { address, bits } => match (*address, interface.address) {
                (IpAddr::V4(a), IpAddr::V4(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= *bits,
                (IpAddr::V6(a), IpAddr::V6(b)) => (a.to_bits() ^ b.to_bits()).leading_zeros() >= *bits,
                _ => false,
            },
        }
    }
}
