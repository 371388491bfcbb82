//! The checkout's folders, and a shell that runs programs in it.

use std::env;
use std::os::unix::fs::PermissionsExt;
use std::path::{self, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub struct Project {
    /// Its working folder is `root`.
    pub sh: Shell,
    pub root: PathBuf,
    /// Cargo's folder.
    pub target: PathBuf,
    /// Where tools are installed.
    pub tools: PathBuf,
}

impl Project {
    pub fn find() -> Result<Self> {
        let from_cargo = env::var_os("CARGO_MANIFEST_DIR").map(|folder| PathBuf::from(folder).join(".."));
        let root = env::var_os("XTASK_ROOT").map(PathBuf::from).or(from_cargo);
        let root = root.context("start this with `cargo xtask` or xtask/run")?.canonicalize()?;
        let target = env::var_os("CARGO_TARGET_DIR").filter(|folder| !folder.is_empty());
        let target = path::absolute(target.map_or(root.join("target"), PathBuf::from))?;
        forget_cargo_run();

        let sh = Shell::new()?;
        let target = sh.create_dir(target)?.canonicalize()?;
        sh.change_dir(&root);
        Ok(Self { sh, tools: root.join(".tools"), root, target })
    }

    /// What a program needs to work on the same checkout, and to call this xtask.
    pub fn variables(&self) -> Result<[(&'static str, PathBuf); 3]> {
        let (root, target) = (self.root.clone(), self.target.clone());
        Ok([("XTASK", env::current_exe()?), ("XTASK_ROOT", root), ("CARGO_TARGET_DIR", target)])
    }

    pub fn is_checkout(&self) -> bool {
        self.root.join(".git").exists()
    }

    pub fn has_command(&self, name: &str) -> bool {
        let is_program = |file: PathBuf| {
            file.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
        };
        env::split_paths(&self.sh.var_os("PATH").unwrap_or_default()).any(|it| is_program(it.join(name)))
    }

    /// What `rustc --print` answers.
    pub fn rustc(&self, question: &str) -> Result<String> {
        Ok(cmd!(self.sh, "rustc --print {question}").read()?)
    }
}

/// `cargo run` describes this package in variables that `ring` watches, so it would be compiled again.
fn forget_cargo_run() {
    for (name, _) in env::vars_os() {
        if ["CARGO_PKG_", "CARGO_MANIFEST_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            // SAFETY: there is no other thread yet.
            unsafe { env::remove_var(name) };
        }
    }
}
