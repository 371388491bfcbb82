//! The variables that keep this machine's glibc and folders out of a build.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use xshell::cmd;

use super::Release;
use super::profiles::OLDEST_GLIBC;
use crate::tools;

/// Of the root's `Cargo.toml`.
pub const CARGO_PROFILE: &str = "archive";

impl Release<'_> {
    /// The same for every profile and for the wheel, so that the crates that they share are compiled once.
    pub(super) fn build_variables(&self) -> Result<[(&'static str, String); 3]> {
        let sh = &self.project.sh;
        let sysroot = self.sysroot()?;
        let triple = self.project.rustc("host-tuple")?;
        // First, so that the folder of the crates exists when the flags name it.
        cmd!(sh, "cargo fetch --locked --target {triple}").quiet().run()?;
        let flags = [link_flags(&sysroot), self.folder_flags()?].concat();
        Ok([
            // With a target named, build scripts and macros are built without the flags.
            ("CARGO_BUILD_TARGET", triple),
            ("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")),
            // The line tables of ring's C and assembly would name this machine's folders.
            ("CFLAGS", sh.var("CFLAGS").unwrap_or_default() + " -g0"),
        ])
    }

    /// Where Cargo leaves what it has built with those variables.
    pub(super) fn built(&self) -> Result<PathBuf> {
        Ok(self.project.target.join(self.project.rustc("host-tuple")?).join(CARGO_PROFILE))
    }

    fn sysroot(&self) -> Result<PathBuf> {
        let sysroot = match &self.sysroot {
            Some(given) => given.clone(),
            None => tools::oldest_glibc(self.project).map_err(|_| {
                anyhow!("cannot install glibc {OLDEST_GLIBC}: install micromamba, or give --sysroot")
            })?,
        };
        let has_libc = sysroot.join("usr/lib64/libc.so").is_file();
        ensure!(has_libc, "{} is not a sysroot: it has no usr/lib64/libc.so", sysroot.display());
        Ok(sysroot)
    }

    /// The last prefix that matches wins.
    fn folder_flags(&self) -> Result<Vec<String>> {
        let project = self.project;
        let about_rust = cmd!(project.sh, "rustc -vV").read()?;
        let commit = about_rust.lines().find_map(|line| line.strip_prefix("commit-hash: "));
        let std = Path::new(&project.rustc("sysroot")?).join("lib/rustlib/src/rust");
        let mut folders = vec![
            (project.root.clone(), "/oxccl".to_owned()),
            (project.target.clone(), "/oxccl/target".to_owned()),
            (std, format!("/rustc/{}", commit.context("rustc does not name its commit")?)),
        ];
        let home =
            env::var_os("CARGO_HOME").map(PathBuf::from).or(env::home_dir().map(|it| it.join(".cargo")));
        let mut registries =
            project.sh.read_dir(home.unwrap_or_default().join("registry/src")).unwrap_or_default();
        // Those of `cargo package` come and go, and a change of the flags would compile everything again.
        registries
            .retain(|folder| folder.file_name().is_some_and(|it| !it.to_string_lossy().starts_with('-')));
        registries.push(project.root.join("vendor"));
        folders.extend(registries.into_iter().map(|folder| (folder, "/crates".to_owned())));
        Ok(folders.iter().map(|(from, to)| format!("--remap-path-prefix={}={to}", from.display())).collect())
    }
}

fn link_flags(sysroot: &Path) -> Vec<String> {
    let sysroot = sysroot.display();
    let options = [
        format!("--sysroot={sysroot}"),
        format!("-B{sysroot}/usr/lib64"),
        format!("-L{sysroot}/usr/lib64"),
        // The compiler's own libgcc_s may want a newer glibc, but it is not the one that users will load.
        "-Wl,--allow-shlib-undefined,--build-id=sha1".into(),
    ];
    options.map(|option| format!("-Clink-arg={option}")).into()
}
