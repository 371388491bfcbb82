//! Builds and audits the files of a release.

mod archive;
pub mod costs;
pub mod licences;
mod portable;
pub mod profiles;
mod wheel;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::{TempDir, cmd};

use self::profiles::PROFILES;
use crate::Command;
use crate::arguments::Arguments;
use crate::crates::{self, Package};
use crate::project::Project;

pub const COMMAND: Command = Command {
    name: "release",
    summary: "Builds and audits the archives and the wheel. install/release.sh runs it.",
    usage: "[OPTION...] [ARCHIVE...]

An ARCHIVE is one of: wheel full intel cpu minimal source. The default is all of them.

  --out FOLDER      where they go (default: target/archives)
  --sysroot FOLDER  glibc 2.28, to link against (default: micromamba installs it in .tools)
  --without-cli     leave bin/oxccl out of the profiles, to audit their libraries sooner
  --record          keep the sizes, as those that later audits compare with",
    run,
};

struct Release<'a> {
    project: &'a Project,
    out: PathBuf,
    sysroot: Option<PathBuf>,
    has_command: bool,
    should_record: bool,
    /// Such as `oxccl-1.2.3`.
    name: String,
    /// That of the archives' files, in seconds since 1970.
    time: String,
    scratch: TempDir,
}

/// The wheel and `full` are neighbours, since they share a build.
fn all_archives() -> Vec<&'static str> {
    [&["wheel"], &PROFILES.map(|profile| profile.name)[..], &["source"]].concat()
}

fn run(project: &Project, mut arguments: Arguments) -> Result<()> {
    let sh = &project.sh;
    let mut release = Release {
        project,
        out: project.target.join("archives"),
        sysroot: None,
        has_command: true,
        should_record: false,
        name: format!("oxccl-{}", Package::named(project, crates::LIBRARY)?.text("version")),
        time: source_time(project)?,
        scratch: sh.create_temp_dir()?,
    };
    let mut archives = Vec::new();
    while let Some(word) = arguments.next()? {
        match word.as_str() {
            "--out" => release.out = arguments.path("a folder")?,
            "--sysroot" => release.sysroot = Some(arguments.path("a folder")?),
            "--without-cli" => release.has_command = false,
            "--record" => release.should_record = true,
            _ => archives
                .push(all_archives().into_iter().find(|it| *it == word).ok_or_else(|| arguments.unknown())?),
        }
    }
    if archives.is_empty() {
        archives = all_archives();
    }

    release.check_tools_and_folders(&archives)?;
    project.variables()?.into_iter().for_each(|(name, value)| sh.set_var(name, value));
    for archive in archives {
        match PROFILES.iter().find(|profile| profile.name == archive) {
            Some(profile) => release.profile(profile)?,
            None if archive == "wheel" => release.wheel()?,
            None => release.source()?,
        }
    }
    release.write_checksums()
}

/// By default that of the commit, which `git archive` gives to every file.
fn source_time(project: &Project) -> Result<String> {
    if let Some(given) = project.sh.var("SOURCE_DATE_EPOCH").ok().filter(|given| !given.is_empty()) {
        return Ok(given);
    }
    if project.is_checkout() {
        return Ok(cmd!(project.sh, "git log -1 --format=%ct").read()?);
    }
    Ok(project.root.join("cli/commit.txt").metadata()?.mtime().to_string())
}

impl Release<'_> {
    /// Before the build, which takes minutes.
    fn check_tools_and_folders(&self, archives: &[&str]) -> Result<()> {
        let Self { project, out, .. } = self;
        let sh = &project.sh;
        for tool in ["objcopy", "tar", "gzip", "sha256sum"] {
            ensure!(project.has_command(tool), "{tool} is not on the PATH");
        }
        if archives.contains(&"wheel") {
            cmd!(sh, "python3 -m pip --version").read().context("the wheel needs Python 3 with pip")?;
        }
        let is_writable = sh.create_dir(out).is_ok() && cmd!(sh, "test -w {out}").quiet().run().is_ok();
        ensure!(is_writable, "cannot write to {}", out.display());

        let has_changes = project.is_checkout() && cmd!(sh, "git diff --quiet HEAD").quiet().run().is_err();
        if archives.contains(&"source") {
            ensure!(project.is_checkout(), "the source archive is made from a git checkout");
            ensure!(!has_changes, "the source archive is made from HEAD: commit your changes first");
        } else if has_changes {
            eprintln!("xtask: there are uncommitted changes, so these archives are not those of HEAD");
        }
        Ok(())
    }

    /// Copies a finished file to the output folder, where it appears whole or not at all.
    fn publish(&self, file: &Path) -> Result<()> {
        let destination = self.out.join(file.file_name().context("a file has no name")?);
        let partial = destination.with_added_extension("new");
        cmd!(self.project.sh, "install -m 644 {file} {partial}").quiet().run()?;
        fs::rename(partial, &destination)?;
        println!("Wrote {}", destination.display());
        Ok(())
    }

    /// Of all that the folder has of this version, also from earlier runs.
    fn write_checksums(&self) -> Result<()> {
        let sh = &self.project.sh;
        let _in_out = sh.push_dir(&self.out);
        let files = sh.read_dir(".")?;
        let names = files.iter().filter_map(|file| file.file_name()?.to_str());
        let ours = names.filter(|name| name.starts_with(&format!("{}-", self.name)));
        let ours = ours.filter(|name| name.ends_with(".tar.gz") || name.ends_with(".whl"));
        let sums = cmd!(sh, "sha256sum {ours...}").read()?;
        Ok(sh.write_file("SHA256SUMS", sums + "\n")?)
    }
}

#[test]
fn the_usage_agrees_with_the_profiles() {
    assert!(COMMAND.usage.contains(&format!("one of: {}.", all_archives().join(" "))));
    assert!(COMMAND.usage.contains(&format!("glibc {},", profiles::OLDEST_GLIBC)));
}
