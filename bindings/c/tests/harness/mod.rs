//! Compiles C programs with `cc`, and runs them against the real shared object. libnccl's tests use it too.

pub mod header;

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;
use std::{env, fs};

use crate::NAME;

pub const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// `cargo test` does not build a cdylib. With libccl's features, the core need not be compiled again.
static BUILT: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo
        .args(["build", "--locked", "-p", "oxccl-c", "-p", env!("CARGO_PKG_NAME"), "--target-dir"])
        .arg(target);
    succeed(cargo.current_dir(PACKAGE).env_remove("CARGO_BUILD_TARGET"));
    target.join("debug")
});

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, text(&output.stderr));
    output
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn library() -> PathBuf {
    BUILT.join(format!("lib{NAME}.so"))
}

/// A file of `tests/programs`, compiled.
pub struct Program(tempfile::TempDir);

impl Program {
    /// `include` is the folder of the library's headers.
    pub fn new(name: &str, include: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        for link in [format!("lib{NAME}.so"), format!("lib{NAME}.so.2")] {
            symlink(library(), folder.path().join(link)).unwrap();
        }
        let mut cc = Command::new("cc");
        cc.current_dir(PACKAGE).args([
            "-std=c99",
            "-pedantic",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-D_GNU_SOURCE",
        ]);
        cc.args(["-pthread", "-I", include, &format!("tests/programs/{name}.c"), "-o"]);
        cc.arg(folder.path().join("program")).arg("-L").arg(folder.path());
        succeed(cc.args(["-Wl,--as-needed", &format!("-l{NAME}"), "-ldl"]));
        Self(folder)
    }

    /// Returns its log. A program ends itself if it hangs, and sees no GPU.
    pub fn run(&self, variables: &[(&str, &str)]) -> String {
        let mut program = Command::new(self.0.path().join("program"));
        program.env_clear().env("LD_LIBRARY_PATH", self.0.path()).env("CUDA_VISIBLE_DEVICES", "");
        let output = succeed(program.envs(variables.iter().copied()));
        assert_eq!(text(&output.stdout), "", "the library wrote to standard output");
        text(&output.stderr)
    }
}

/// A test for each program, of what it logs.
macro_rules! programs {
    (silent: $($silent:ident),+; logging: $($logging:ident: $line:literal),+) => {
        $(#[test]
        fn $silent() {
            assert_eq!(harness::Program::new(stringify!($silent), "include").run(&[]), "");
        })+
        $(#[test]
        fn $logging() {
            let log = harness::Program::new(stringify!($logging), "include").run(&[]);
            assert!(log.contains($line), "{log}");
        })+
    };
}

pub fn exports(library: &Path) -> BTreeSet<String> {
    let symbols = text(&succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(library)).stdout);
    symbols.lines().filter_map(|line| line.rsplit(' ').next()).map(String::from).collect()
}

/// The names of the functions that a header of `include/` declares.
pub fn declared(header: &str) -> impl Iterator<Item = String> + use<> {
    header::facts(&format!("{PACKAGE}/include/{header}")).into_iter().filter_map(|fact| {
        Some(fact.strip_prefix("function ")?.split(" (").next()?.rsplit(' ').next()?.into())
    })
}

/// The ABI is what `abi.txt` lists, a fact a line. Programs have it compiled in, so lines are only added.
pub fn assert_pinned(header: &str) {
    let file = format!("{PACKAGE}/tests/abi.txt");
    let pinned: BTreeSet<_> = fs::read_to_string(&file).unwrap().lines().map(String::from).collect();
    let mut facts = header::facts(&format!("{PACKAGE}/include/{header}"));
    facts.extend(exports(&library()).iter().map(|name| format!("export {name}")));

    let (lost, new) = (lines(pinned.difference(&facts)), lines(facts.difference(&pinned)));
    assert!(lost.is_empty(), "the ABI is broken. No longer true:\n{lost}New:\n{new}");
    if env::var_os("PIN_ABI").is_some() {
        return fs::write(file, lines(facts.iter())).unwrap();
    }
    assert!(new.is_empty(), "to promise these for ever, run this test with PIN_ABI=1:\n{new}");
}

fn lines<'a>(facts: impl Iterator<Item = &'a String>) -> String {
    facts.map(|fact| format!("{fact}\n")).collect()
}
