//! What a library holds, as a table and as JSON.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use object::elf::{DT_NEEDED, DT_RPATH, DT_RUNPATH, DT_SONAME};
use serde_json::{Value, json};

use super::elf::{Elf, Glibc, Sizes};
use crate::crates::{self, Package};
use crate::project::Project;
use crate::text::{change, grouped};

const FORMAT: u32 = 1;
const MOST_CAUSES: usize = 8;
/// The ways in which bytes are counted: the key in JSON, and the heading.
const PARTS: [(&str, &str); 3] = [("sections", "Section"), ("crates", "Crate"), ("features", "Feature")];

/// By the keys of `PARTS`.
pub type Parts = BTreeMap<String, Sizes>;

pub struct Report {
    pub size: u64,
    pub sizes: Parts,
    pub soname: Vec<String>,
    pub needed: Vec<String>,
    pub search_path: Vec<String>,
    pub glibc_needs: Vec<(String, Glibc)>,
    pub exports: BTreeSet<String>,
}

impl Report {
    pub fn measure(project: &Project, package: &str, library: &Path, unstripped: &Path) -> Result<Self> {
        let not_elf = |file: &Path| format!("{} is not a 64-bit ELF file", file.display());
        let symbols = project.sh.read_binary_file(unstripped)?;
        let code = Elf::parse(&symbols).with_context(|| not_elf(unstripped))?.code_by_crate()?;
        ensure!(!code.is_empty(), "{} has no symbols: give the unstripped library", unstripped.display());
        let features = code_by_feature(project, package, &code)?;

        let bytes = project.sh.read_binary_file(library)?;
        let elf = Elf::parse(&bytes).with_context(|| not_elf(library))?;
        Ok(Self {
            size: bytes.len() as u64,
            sizes: PARTS
                .map(|(key, _)| key.into())
                .into_iter()
                .zip([elf.sections()?, code, features])
                .collect(),
            soname: elf.dynamic(&[DT_SONAME])?,
            needed: elf.dynamic(&[DT_NEEDED])?,
            search_path: elf.dynamic(&[DT_RUNPATH, DT_RPATH])?,
            glibc_needs: elf.glibc_needs()?,
            exports: elf.exports()?,
        })
    }

    /// The oldest that it runs on.
    pub fn glibc(&self) -> String {
        self.glibc_needs.iter().map(|(_, glibc)| glibc).max().map_or("0".into(), Glibc::to_string)
    }

    pub fn print(&self, name: &str, baseline: &Parts) {
        println!("{name} has {} bytes, and runs on glibc {}.", grouped(self.size), self.glibc());
        for (key, heading) in PARTS {
            println!("\n{heading:<24}{:>10}{:>10}", "Bytes", "Change");
            for (row, &bytes) in largest_first(&self.sizes[key]) {
                let before = bytes_in(baseline, key, row);
                let change =
                    if baseline.is_empty() || before == bytes { "".into() } else { change(before, bytes) };
                println!("{}", format!("{row:<24}{:>10}{change:>10}", grouped(bytes)).trim_end());
            }
        }
        println!("\nNeeded: {}", self.needed.join(" "));
        println!("\nExported ({}): {}", self.exports.len(), Vec::from_iter(self.exports.clone()).join(" "));
    }

    /// What has grown most.
    pub fn growth(&self, baseline: &Parts) -> String {
        let mut grown = Sizes::new();
        for (key, heading) in PARTS {
            for (row, bytes) in &self.sizes[key] {
                let more = bytes.saturating_sub(bytes_in(baseline, key, row));
                grown.insert(format!("{} {row}", heading.to_lowercase()), more);
            }
        }
        let causes = largest_first(&grown).filter(|&(_, &more)| more > 0).take(MOST_CAUSES);
        let causes: Vec<_> = causes.map(|(row, &more)| format!("{row} +{}", grouped(more))).collect();
        if causes.is_empty() { "nothing since the baseline".into() } else { causes.join(", ") }
    }

    pub fn write(&self, file: &Path, faults: &[String]) -> Result<()> {
        let report = json!({
            "size": self.size,
            "sizes": self.sizes,
            "soname": self.soname,
            "needed": self.needed,
            "search_path": self.search_path,
            "glibc": self.glibc(),
            "exports": self.exports,
            "faults": faults,
        });
        write_json(file, report)
    }

    pub fn write_baseline(&self, file: &Path) -> Result<()> {
        write_json(file, json!({ "sizes": self.sizes }))
    }
}

pub fn read_baseline(file: &Path) -> Result<Parts> {
    let text = fs::read_to_string(file).with_context(|| format!("cannot read {}", file.display()))?;
    let recorded = serde_json::from_str::<Value>(&text).ok().filter(|json| json["format"] == FORMAT);
    let sizes = recorded.and_then(|mut json| serde_json::from_value(json["sizes"].take()).ok());
    sizes.with_context(|| format!("{} is not an audit of format {FORMAT}: record it again", file.display()))
}

fn write_json(file: &Path, mut json: Value) -> Result<()> {
    json["format"] = FORMAT.into();
    fs::write(file, format!("{json:#}\n")).with_context(|| format!("cannot write {}", file.display()))
}

/// The code of the crates that each feature adds.
fn code_by_feature(project: &Project, package: &str, code: &Sizes) -> Result<Sizes> {
    let always = crates::linked(project, &[package], "")?;
    let mut sizes = Sizes::new();
    for feature in Package::named(project, package)?.features() {
        let linked = crates::linked(project, &[package], feature)?;
        let added: BTreeSet<_> = linked.difference(&always).map(|(name, _)| name.replace('-', "_")).collect();
        sizes.insert(feature.into(), added.iter().filter_map(|name| code.get(name)).sum());
    }
    Ok(sizes)
}

fn bytes_in(parts: &Parts, key: &str, row: &str) -> u64 {
    parts.get(key).and_then(|sizes| sizes.get(row)).copied().unwrap_or(0)
}

fn largest_first(sizes: &Sizes) -> impl Iterator<Item = (&String, &u64)> {
    let mut rows = Vec::from_iter(sizes);
    rows.sort_by_key(|&(_, bytes)| Reverse(bytes));
    rows.into_iter()
}
