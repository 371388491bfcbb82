//! The archives of a profile, and that of the source.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use xshell::cmd;

use super::portable::CARGO_PROFILE;
use super::profiles::{NCCL_BUDGET, NCCL_NET_BUDGET, OLDEST_GLIBC, Profile};
use super::{Release, licences};
use crate::audit::Audit;
use crate::crates;

struct Library {
    /// Cargo's name for the file.
    built: &'static str,
    installed: &'static str,
    budget: u64,
    /// The stem of its file in `install/release`.
    baseline: &'static str,
    /// The end of its report's name.
    report: &'static str,
}

const NCCL_LIBRARIES: [Library; 2] = [
    Library {
        built: "libnccl.so",
        installed: "lib/oxccl/libnccl.so.2",
        budget: NCCL_BUDGET,
        baseline: "nccl",
        report: "audit-nccl",
    },
    Library {
        built: "libnccl_net.so",
        installed: "lib/oxccl/libnccl-net.so",
        budget: NCCL_NET_BUDGET,
        baseline: "nccl-net",
        report: "audit-nccl-net",
    },
];

/// A prefix, and the folder that has its symbols at the same paths.
struct Folders {
    prefix: PathBuf,
    symbols: PathBuf,
}

impl Release<'_> {
    pub(super) fn profile(&self, profile: &Profile) -> Result<()> {
        let name = format!("{}-{}-{ARCH}-linux", self.name, profile.name);
        let folder = |kind| self.scratch.path().join(kind).join(&name);
        let folders = Folders { prefix: folder("programs"), symbols: folder("symbols") };
        self.install(profile, &folders)?;

        let libccl = Library {
            built: "libccl.so",
            installed: "lib/libccl.so.2.0",
            budget: profile.budget,
            baseline: profile.name,
            report: "audit",
        };
        let nccl = if profile.is_full() { &NCCL_LIBRARIES[..] } else { &[] };
        for library in [&libccl].into_iter().chain(nccl) {
            self.split_symbols(library.built, library.installed, &folders)?;
            let audit = Audit {
                library: folders.prefix.join(library.installed),
                unstripped: self.built()?.join(library.built),
                budget: Some(library.budget),
                glibc: Some(OLDEST_GLIBC.parse()?),
                baseline: Some(self.project.root.join(format!("install/release/{}.json", library.baseline))),
                should_record: self.should_record,
                json: Some(self.out.join(format!("{name}-{}.json", library.report))),
            };
            audit.run(self.project)?;
        }
        self.pack(&folders.prefix, &name)?;
        self.pack(&folders.symbols, &format!("{name}-debug"))
    }

    fn install(&self, profile: &Profile, folders: &Folders) -> Result<()> {
        let (prefix, features) = (&folders.prefix, profile.features);
        let mut packages = vec![crates::LIBRARY];
        // The SYCL bridge is tied to a SYCL runtime, so it is built where that is.
        let mut install =
            cmd!(self.project.sh, "install/install.sh --profile {CARGO_PROFILE} --without=sycl")
                .args(["--libdir=lib", "--destdir="])
                .envs(self.build_variables()?);
        // Naming the default features would be another build than the wheel's.
        if !profile.is_full() {
            install = install.args(["--no-default-features", &format!("--features={features}")]);
        }
        if self.has_command {
            packages.push(crates::COMMAND);
        } else {
            install = install.arg("--without=cli");
        }
        install.arg(prefix).quiet().ignore_stdout().run()?;

        if self.has_command {
            self.split_symbols("oxccl", "bin/oxccl", folders)?;
        }
        licences::copy(self.project, &packages, features, &prefix.join("share/licenses/oxccl"))
    }

    /// Puts them where debuggers look for those of the installed file.
    fn split_symbols(&self, built: &str, installed: &str, folders: &Folders) -> Result<()> {
        let sh = &self.project.sh;
        let (built, stripped) = (self.built()?.join(built), folders.prefix.join(installed));
        let (folder, file) = installed.rsplit_once('/').context("a file is in no folder")?;
        let symbols =
            sh.create_dir(folders.symbols.join(folder).join(".debug"))?.join(format!("{file}.debug"));
        cmd!(sh, "objcopy --only-keep-debug {built} {symbols}").quiet().run()?;
        cmd!(sh, "chmod 644 {symbols}").quiet().run()?;
        Ok(cmd!(sh, "objcopy --add-gnu-debuglink={symbols} {stripped}").quiet().run()?)
    }

    /// `HEAD`, with every crate that it needs.
    pub(super) fn source(&self) -> Result<()> {
        let (sh, name, scratch) = (&self.project.sh, &self.name, self.scratch.path());
        cmd!(sh, "git archive --prefix={name}/ --output={scratch}/head.tar HEAD").quiet().run()?;
        cmd!(sh, "tar --extract --directory {scratch} --file {scratch}/head.tar").quiet().run()?;

        let _in_source = sh.push_dir(scratch.join(name));
        let vendor = cmd!(sh, "cargo vendor --locked --versioned-dirs --respect-source-config");
        let output = vendor.ignore_status().output()?;
        let log = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "cannot vendor the dependencies:\n{log}");
        let config = [sh.read_binary_file(".cargo/config.toml")?, output.stdout].concat();
        sh.write_file(".cargo/config.toml", config)?;
        self.pack(&sh.current_dir(), &format!("{name}-source"))
    }

    /// With nothing in the archive of who made it or when.
    fn pack(&self, folder: &Path, stem: &str) -> Result<()> {
        let sh = &self.project.sh;
        let (parent, name) = folder.parent().zip(folder.file_name()).context("a folder has no name")?;
        let (tar, time) = (self.scratch.path().join(format!("{stem}.tar")), &self.time);
        cmd!(sh, "tar --create --file {tar} --directory {parent} --format=gnu --sort=name --mtime=@{time}")
            .args(["--owner=0", "--group=0", "--numeric-owner", "--mode=u+w,go=rX"])
            .arg(name)
            .quiet()
            .run()?;
        cmd!(sh, "gzip --force --no-name {tar}").quiet().run()?;
        self.publish(&tar.with_added_extension("gz"))
    }
}
