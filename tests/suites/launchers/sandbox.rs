//! Runs a script in namespaces of its own, which end with it and take all its processes along.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::{env, fs};

use tempfile::TempDir;

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// A short benchmark, which checks its results.
pub const BENCH: &str = "./oxccl bench -b 1K -e 1K --iters 2";

/// The folder of the command and the C library, which a test of this package does not bring about.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let packages = ["build", "--locked", "-p", "oxccl-cli", "-p", "oxccl-c", "--target-dir"];
    assert!(oxccl_testkit::cargo().args(packages).arg(target).status().unwrap().success());
    target.join("debug")
});

/// A folder with `./oxccl`, and with `./rank` from rank.c.
pub struct Sandbox(TempDir);

/// Both streams of a script.
pub struct Output(String);

impl Sandbox {
    pub fn new() -> Self {
        let sandbox = Self(tempfile::tempdir().unwrap());
        let (tests, include) =
            (format!("{PACKAGE}/suites/launchers"), format!("{PACKAGE}/../bindings/c/include"));
        let links = [(tests.into(), "src"), (include.into(), "include"), (BUILT.join("oxccl"), "oxccl")];
        for (target, name) in links.into_iter().chain([(BUILT.join("libccl.so"), "libccl.so.2")]) {
            symlink(target, sandbox.0.path().join(name)).unwrap();
        }
        sandbox.run("cc -Wall -Werror -Iinclude src/rank.c libccl.so.2 -Wl,-rpath,\"$PWD\" -ldl -o rank");
        sandbox
    }

    /// `flavour` is `openmpi` or `mpich`.
    pub fn with_mpi(flavour: &str) -> Self {
        let sandbox = Self::new();
        sandbox.run(&format!("mpicc.{flavour} -Wall -Werror -shared -fPIC src/mpi.c -o mpi.so"));
        sandbox
    }

    pub fn write(&self, name: &str, text: &str) {
        fs::write(self.0.path().join(name), text).unwrap();
    }

    /// Every command must succeed.
    #[track_caller]
    pub fn run(&self, script: &str) -> Output {
        let output = Command::new("timeout")
            .args("-s KILL 240 unshare --net --uts --pid --mount-proc --kill-child bash -c".split(' '))
            // The last command must not replace the shell, which reaps the orphans.
            .arg(format!("exec 2>&1; . src/sandbox.sh; {script}\nexit"))
            .current_dir(&self.0)
            .env_clear()
            .envs(env::var_os("PATH").map(|path| ("PATH", path)))
            .envs([("HOME", self.0.path()), ("TMPDIR", self.0.path())])
            .envs([("OXCCL_LOG", "info"), ("OXCCL_TIMEOUT", "120s")])
            .output()
            .unwrap();
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        assert!(output.status.success(), "{script}\n{}\n{text}", output.status);
        Output(text)
    }

    /// The last command must fail.
    #[track_caller]
    pub fn fail(&self, script: &str) -> Output {
        self.run(&format!("{script} && exit 1 || true"))
    }
}

impl Output {
    /// Every rank of `size` has joined `times` times, through a launcher whose name holds `launcher`.
    #[track_caller]
    pub fn joined(&self, size: usize, times: usize, launcher: &str) -> &Self {
        for rank in 0..size {
            self.says_times(&format!("joined as {rank} of {size}\n"), times);
        }
        let announcement = format!("rank 0 of {size} was started by ");
        let announced = self.0.lines().filter(|line| line.contains(&announcement) && line.contains(launcher));
        assert_eq!(announced.count(), times, "{launcher}:\n{}", self.0);
        self
    }

    #[track_caller]
    pub fn says(&self, words: &str) -> &Self {
        assert!(self.0.contains(words), "{words:?} is not in:\n{}", self.0);
        self
    }

    #[track_caller]
    pub fn says_times(&self, words: &str, times: usize) -> &Self {
        assert_eq!(self.0.matches(words).count(), times, "{words:?} in:\n{}", self.0);
        self
    }
}
