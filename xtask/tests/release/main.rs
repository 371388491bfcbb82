//! What users and packagers get. The stages of `tests/stages/release.sh` run these, with their tools.

mod archives;
mod crates;
mod reproducible;
#[path = "../support/mod.rs"]
mod support;

use std::env;
use std::path::{Path, PathBuf};

use xshell::{Cmd, Shell, cmd};

use crate::support::{contains, root};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn release(sh: &Shell) -> Cmd<'_> {
    sh.cmd(root().join("install/release.sh"))
}

/// Ends the program if it hangs. The limit is long, since these tests run at a low priority.
fn bounded<'a>(sh: &'a Shell, program: &Path) -> Cmd<'a> {
    cmd!(sh, "timeout 300 {program}")
}

/// That command times, and checks, an all-reduce between two ranks.
fn check_benchmark(sh: &Shell, oxccl: &Path) {
    let options = ["bench", "-n", "2", "--maxbytes", "64K", "--stepfactor", "8192", "--iters", "3"];
    let table = bounded(sh, oxccl).args(options).read().unwrap();
    contains(&table.split_whitespace().collect::<Vec<_>>().join(" "), " 65536 16384 f32");
}

/// As `oxccl info` shows it.
fn commit_of(sh: &Shell, checkout: &Path) -> String {
    cmd!(sh, "git -C {checkout} rev-parse HEAD").read().unwrap()[..12].into()
}

fn cargo_home() -> PathBuf {
    env::var_os("CARGO_HOME").map_or_else(|| env::home_dir().unwrap().join(".cargo"), PathBuf::from)
}

fn sysroot() -> PathBuf {
    root().join(format!(".tools/glibc-2.28/{}-conda-linux-gnu/sysroot", env::consts::ARCH))
}

/// The files of a folder whose names start so. There are none if the folder is absent.
fn starting_with(sh: &Shell, folder: impl AsRef<Path>, start: &str) -> Vec<PathBuf> {
    let mut files = sh.read_dir(folder).unwrap_or_default();
    files.retain(|file| file.file_name().unwrap().to_string_lossy().starts_with(start));
    files
}
