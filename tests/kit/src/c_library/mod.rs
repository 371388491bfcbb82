//! Compiles C programs with `cc`, and runs them against one of oxccl's real shared objects.

pub mod header;

use std::collections::BTreeSet;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::OnceLock;
use std::{env, fs};

/// A shared object, with its headers in `include` and its programs in `tests/programs`.
pub struct Library {
    /// As `-l` takes it.
    pub name: &'static str,
    pub package: &'static str,
    /// That of the package.
    pub folder: &'static str,
    pub target_tmpdir: &'static str,
    pub built: OnceLock<PathBuf>,
}

/// The [`Library`] of the package whose test this is.
#[macro_export]
macro_rules! c_library {
    ($name:literal) => {
        $crate::c_library::Library {
            name: $name,
            package: env!("CARGO_PKG_NAME"),
            folder: env!("CARGO_MANIFEST_DIR"),
            target_tmpdir: env!("CARGO_TARGET_TMPDIR"),
            built: std::sync::OnceLock::new(),
        }
    };
}

/// A test for each program, of what it logs.
#[macro_export]
macro_rules! c_programs {
    ($library:ident; silent: $($silent:ident),+; logging: $($logging:ident: $line:literal),+) => {
        $(#[test]
        fn $silent() {
            assert_eq!($library.program(stringify!($silent), "include").run(&[]), "");
        })+
        $(#[test]
        fn $logging() {
            let log = $library.program(stringify!($logging), "include").run(&[]);
            assert!(log.contains($line), "{log}");
        })+
    };
}

impl Library {
    /// Builds it, as `cargo test` does not. With libccl's features, the core need not be compiled again.
    pub fn path(&self) -> &Path {
        self.built.get_or_init(|| {
            let target = Path::new(self.target_tmpdir).parent().unwrap();
            let mut cargo = crate::cargo();
            cargo
                .args(["build", "--locked", "-p", "oxccl-c", "-p", self.package, "--target-dir"])
                .arg(target);
            succeed(cargo.current_dir(self.folder).env_remove("CARGO_BUILD_TARGET"));
            target.join(format!("debug/lib{}.so", self.name))
        })
    }

    /// Compiles a file of `tests/programs`, with the headers of the folder `include`.
    pub fn program(&self, name: &str, include: &str) -> Program {
        let folder = tempfile::tempdir().unwrap();
        for link in [format!("lib{}.so", self.name), format!("lib{}.so.2", self.name)] {
            symlink(self.path(), folder.path().join(link)).unwrap();
        }
        let mut cc = Command::new("cc");
        cc.current_dir(self.folder).args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror"]);
        cc.args(["-D_GNU_SOURCE", "-pthread", "-I", include, &format!("tests/programs/{name}.c"), "-o"]);
        cc.arg(folder.path().join("program")).arg("-L").arg(folder.path());
        succeed(cc.args(["-Wl,--as-needed", &format!("-l{}", self.name), "-ldl"]));
        Program(folder)
    }

    /// What a header of `include` promises.
    pub fn facts(&self, header: &str) -> BTreeSet<String> {
        header::facts(&format!("{}/include/{header}", self.folder))
    }

    /// The names of the functions that a header of `include` declares.
    pub fn declared(&self, header: &str) -> impl Iterator<Item = String> + use<> {
        self.facts(header).into_iter().filter_map(|fact| {
            Some(fact.strip_prefix("function ")?.split(" (").next()?.rsplit(' ').next()?.into())
        })
    }

    /// The ABI is what `abi.txt` lists, a fact a line. Programs have it compiled in, so lines are only added.
    pub fn assert_pinned(&self, header: &str) {
        let file = format!("{}/tests/abi.txt", self.folder);
        let pinned: BTreeSet<_> = fs::read_to_string(&file).unwrap().lines().map(String::from).collect();
        let mut facts = self.facts(header);
        facts.extend(exports(self.path()).iter().map(|name| format!("export {name}")));

        let (lost, new) = (lines(pinned.difference(&facts)), lines(facts.difference(&pinned)));
        assert!(lost.is_empty(), "the ABI is broken. No longer true:\n{lost}New:\n{new}");
        if env::var_os("PIN_ABI").is_some() {
            return fs::write(file, lines(facts.iter())).unwrap();
        }
        assert!(new.is_empty(), "to promise these for ever, run this test with PIN_ABI=1:\n{new}");
    }
}

/// A compiled program, in a folder of its own.
pub struct Program(tempfile::TempDir);

impl Program {
    /// Returns its log. A program ends itself if it hangs, and sees no GPU.
    pub fn run(&self, variables: &[(&str, &str)]) -> String {
        let mut program = Command::new(self.0.path().join("program"));
        program.env_clear().env("LD_LIBRARY_PATH", self.0.path()).env("CUDA_VISIBLE_DEVICES", "");
        let output = succeed(program.envs(variables.iter().copied()));
        assert_eq!(text(&output.stdout), "", "the library wrote to standard output");
        text(&output.stderr)
    }
}

pub fn exports(library: &Path) -> BTreeSet<String> {
    let symbols = text(&succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(library)).stdout);
    symbols.lines().filter_map(|line| line.rsplit(' ').next()).map(String::from).collect()
}

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, text(&output.stderr));
    output
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

fn lines<'a>(facts: impl Iterator<Item = &'a String>) -> String {
    facts.map(|fact| format!("{fact}\n")).collect()
}
