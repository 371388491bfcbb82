//! What a shared object's headers and symbols say about it.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::str::{self, FromStr};

use anyhow::{Context, Result};
use object::read::elf::{Dyn, ElfFile64};
use object::{Object, ObjectSection, ObjectSymbol, SectionKind};

/// Bytes, by the name of what they belong to.
pub type Sizes = BTreeMap<String, u64>;

/// A version of glibc.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Glibc(Vec<u32>);

impl FromStr for Glibc {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let numbers = text.split('.').map(str::parse).collect::<Result<_, _>>();
        Ok(Self(numbers.ok().with_context(|| format!("'{text}' is not a version, such as 2.28"))?))
    }
}

impl fmt::Display for Glibc {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0.iter().map(u32::to_string).collect::<Vec<_>>().join("."))
    }
}

pub struct Elf<'a>(ElfFile64<'a>);

impl<'a> Elf<'a> {
    pub fn parse(bytes: &'a [u8]) -> Result<Self> {
        Ok(Self(ElfFile64::parse(bytes)?))
    }

    /// They add up to the file's size.
    pub fn sections(&self) -> Result<Sizes> {
        let mut sizes = Sizes::new();
        for section in self.0.sections() {
            if let Some((_, bytes)) = section.file_range() {
                *sizes.entry(section.name()?.into()).or_default() += bytes;
            }
        }
        let rest = self.0.data().len() as u64 - sizes.values().sum::<u64>();
        sizes.insert("(headers, padding)".into(), rest);
        Ok(sizes)
    }

    /// Inlined code counts for its caller, and functions that were merged count once.
    pub fn code_by_crate(&self) -> Result<Sizes> {
        let mut functions = BTreeMap::new();
        for symbol in self.0.symbols().filter(|symbol| symbol.size() > 0) {
            let Some(section) = symbol.section_index() else { continue };
            if self.0.section_by_index(section)?.kind() == SectionKind::Text {
                functions.insert(symbol.address(), (symbol.name()?, symbol.size()));
            }
        }
        let mut sizes = Sizes::new();
        for (name, bytes) in functions.into_values() {
            let name = format!("{:#}", rustc_demangle::demangle(name));
            *sizes.entry(crate_of(&name).unwrap_or("(C names)").into()).or_default() += bytes;
        }
        Ok(sizes)
    }

    pub fn exports(&self) -> Result<BTreeSet<String>> {
        let defined = self.0.dynamic_symbols().filter(|symbol| !symbol.is_undefined());
        defined.map(|symbol| Ok(symbol.name()?.into())).collect()
    }

    /// The values of the dynamic section's entries with one of `tags`, such as `DT_NEEDED`.
    pub fn dynamic(&self, tags: &[u32]) -> Result<Vec<String>> {
        let (sections, endian, data) = (self.0.elf_section_table(), self.0.endian(), self.0.data());
        let (entries, names) = sections.dynamic(endian, data)?.context("it is not a shared object")?;
        let names = sections.strings(endian, data, names)?;
        let wanted =
            entries.iter().filter(|entry| entry.tag32(endian).is_some_and(|tag| tags.contains(&tag)));
        wanted.map(|entry| Ok(str::from_utf8(entry.string(endian, names)?)?.into())).collect()
    }

    /// The glibc that each imported symbol, or way of loading, needs.
    pub fn glibc_needs(&self) -> Result<Vec<(String, Glibc)>> {
        let endian = self.0.endian();
        let versions = self.0.elf_section_table().versions(endian, self.0.data())?.unwrap_or_default();
        let mut needs = Vec::new();
        for symbol in self.0.dynamic_symbols().filter(|symbol| symbol.is_undefined()) {
            let version = versions.version(versions.version_index(endian, symbol.index()))?;
            if let Some(number) = version.and_then(|version| version.name().strip_prefix(b"GLIBC_")) {
                needs.push((symbol.name()?.into(), str::from_utf8(number)?.parse()?));
            }
        }
        if self.0.section_by_name(".relr.dyn").is_some() {
            needs.push(("packed relocations".into(), Glibc(vec![2, 36])));
        }
        needs.sort();
        Ok(needs)
    }
}

/// The start of the first path in a function's name.
fn crate_of(name: &str) -> Option<&str> {
    let mut words = name.match_indices("::").filter_map(|(end, _)| {
        name[..end].rsplit(|letter: char| !letter.is_alphanumeric() && letter != '_').next()
    });
    words.find(|word| !word.is_empty())
}

#[test]
fn a_function_belongs_to_the_first_crate_in_its_name() {
    assert_eq!(crate_of("<oxccl_tcp::Link as core::ops::Drop>::drop"), Some("oxccl_tcp"));
    assert_eq!(crate_of("<[u8]>::to_vec::<alloc::Global>"), Some("to_vec"));
    assert_eq!(crate_of("onecclSend"), None);
}
