//! Reports what one of oxccl's stripped libraries holds, and fails if it breaks a limit.

mod elf;
mod report;

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use self::elf::Glibc;
use self::report::{Parts, Report};
use crate::Command;
use crate::arguments::{self, Arguments};
use crate::project::Project;
use crate::text::grouped;

pub const COMMAND: Command = Command {
    name: "audit",
    summary: "Reports what a stripped library holds, and fails if it breaks a limit.",
    usage: "LIBRARY --symbols FILE [OPTION...]

  --symbols FILE   the library before it was stripped
  --budget BYTES   the most that it may have
  --glibc VERSION  the oldest glibc that it must run on
  --baseline FILE  an earlier report in JSON, to compare with
  --record         write the baseline first
  --json FILE      write the report to this file too",
    run: |project, arguments| Audit::parse(arguments)?.run(project),
};

/// Each SONAME, and its folder in `bindings`.
const BINDINGS: [(&str, &str); 3] =
    [("libccl.so.2", "c"), ("libnccl.so.2", "nccl"), ("libnccl-net.so", "nccl-net")];
/// A library may need these, and the loader.
const SYSTEM_LIBRARIES: [&str; 7] = ["libc", "libm", "libdl", "librt", "libutil", "libpthread", "libgcc_s"];

#[derive(Default)]
pub struct Audit {
    pub library: PathBuf,
    pub unstripped: PathBuf,
    pub budget: Option<u64>,
    pub glibc: Option<Glibc>,
    pub baseline: Option<PathBuf>,
    pub should_record: bool,
    pub json: Option<PathBuf>,
}

impl Audit {
    fn parse(mut arguments: Arguments) -> Result<Self> {
        let (mut audit, mut library, mut unstripped) = (Self::default(), None, None);
        while let Some(word) = arguments.next()? {
            match word.as_str() {
                "--symbols" => unstripped = Some(arguments.path("a file")?),
                "--budget" => {
                    let bytes = arguments.value("a number")?.replace([',', '_'], "").parse();
                    audit.budget = Some(bytes.context("--budget needs a number of bytes")?);
                }
                "--glibc" => audit.glibc = Some(arguments.value("a version")?.parse()?),
                "--baseline" => audit.baseline = Some(arguments.path("a file")?),
                "--record" => audit.should_record = true,
                "--json" => audit.json = Some(arguments.path("a file")?),
                _ if library.is_none() && !word.starts_with('-') => {
                    library = Some(arguments::absolute(&word)?)
                }
                _ => return Err(arguments.unknown()),
            }
        }
        ensure!(!audit.should_record || audit.baseline.is_some(), "--record needs --baseline");
        audit.library = library.ok_or_else(|| arguments.refuse("there is no LIBRARY"))?;
        audit.unstripped = unstripped.ok_or_else(|| arguments.refuse("--symbols is needed"))?;
        Ok(audit)
    }

    pub fn run(&self, project: &Project) -> Result<()> {
        let file = self.library.file_name().unwrap_or_default().to_string_lossy();
        let binding =
            BINDINGS.into_iter().find(|(soname, _)| soname.split('.').next() == file.split('.').next());
        let sonames = BINDINGS.map(|(soname, _)| soname).join(", ");
        let (soname, folder) = binding.with_context(|| format!("{file} is none of {sonames}"))?;

        let report = Report::measure(project, &format!("oxccl-{folder}"), &self.library, &self.unstripped)?;
        if let Some(baseline) = self.baseline.as_ref().filter(|_| self.should_record) {
            report.write_baseline(baseline)?;
        }
        let baseline = self.baseline.as_deref().map(report::read_baseline).transpose()?.unwrap_or_default();
        let abi = project.sh.read_file(format!("bindings/{folder}/tests/abi.txt"))?;
        let pinned = abi.lines().filter_map(|line| line.strip_prefix("export ")).map(String::from).collect();
        let faults = self.faults(&report, &baseline, soname, &pinned);

        if let Some(json) = &self.json {
            report.write(json, &faults)?;
        }
        report.print(soname, &baseline);
        ensure!(faults.is_empty(), "{file} fails its audit:\n{}", faults.join("\n"));
        Ok(())
    }

    fn faults(
        &self,
        report: &Report,
        baseline: &Parts,
        soname: &str,
        pinned: &BTreeSet<String>,
    ) -> Vec<String> {
        let mut faults = Vec::new();
        if let Some(budget) = self.budget.filter(|&budget| report.size > budget) {
            let (size, over) = (grouped(report.size), grouped(report.size - budget));
            let growth = report.growth(baseline);
            faults.push(format!("it has {size} bytes, {over} over its budget. What grew: {growth}"));
        }
        if report.soname != [soname] {
            faults.push(format!("its SONAME is {:?}, not {soname}", report.soname));
        }
        let is_too_late = |glibc| self.glibc.as_ref().is_some_and(|oldest| glibc > oldest);
        let late = report.glibc_needs.iter().filter(|(_, glibc)| is_too_late(glibc)).map(|(name, _)| name);
        let lists = [
            listed("it exports what abi.txt does not list:", report.exports.difference(pinned)),
            listed("it no longer exports", pinned.difference(&report.exports)),
            listed("it needs a new library:", report.needed.iter().filter(|name| !is_of_the_system(name))),
            listed("it looks for libraries in", report.search_path.iter()),
            listed(&format!("it needs glibc {}, for", report.glibc()), late),
        ];
        faults.extend(lists.into_iter().flatten());
        faults
    }
}

fn is_of_the_system(library: &str) -> bool {
    let is_listed = |(name, version): (&str, &str)| SYSTEM_LIBRARIES.contains(&name) && version.len() == 1;
    library.starts_with("ld-linux-") || library.split_once(".so.").is_some_and(is_listed)
}

/// Nothing if there are no names.
fn listed<'a>(start: &str, names: impl Iterator<Item = &'a String>) -> Option<String> {
    let names: Vec<_> = names.map(String::as_str).collect();
    (!names.is_empty()).then(|| format!("{start} {}", names.join(", ")))
}
