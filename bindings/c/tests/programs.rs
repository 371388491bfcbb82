//! Compiles each file of `programs/` with `cc`, and runs it against the real shared object.

mod pinned;

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::LazyLock;

const PACKAGE: &str = env!("CARGO_MANIFEST_DIR");

/// `cargo test` does not build a cdylib.
static LIBRARY: LazyLock<PathBuf> = LazyLock::new(|| {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--locked", "-p", env!("CARGO_PKG_NAME"), "--target-dir"]).arg(target);
    succeed(cargo.current_dir(PACKAGE).env_remove("CARGO_BUILD_TARGET"));
    target.join("debug/libccl.so")
});

fn succeed(command: &mut Command) -> Output {
    let output = command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
    assert!(output.status.success(), "{command:?}: {}\n{}", output.status, text(&output.stderr));
    output
}

fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

/// Returns the program's log. A program ends itself if it hangs.
fn run(name: &str) -> String {
    let folder = tempfile::tempdir().unwrap();
    let program = folder.path().join(name);
    for link in ["libccl.so", "libccl.so.2"] {
        symlink(&*LIBRARY, folder.path().join(link)).unwrap();
    }
    let mut cc = Command::new("cc");
    cc.current_dir(PACKAGE).args(["-std=c99", "-pedantic", "-Wall", "-Wextra", "-Werror", "-D_GNU_SOURCE"]);
    cc.args(["-pthread", "-Iinclude", &format!("tests/programs/{name}.c"), "-o"]).arg(&program);
    succeed(cc.arg("-L").arg(folder.path()).args(["-Wl,--as-needed", "-lccl", "-ldl"]));

    let output = succeed(Command::new(program).env_clear().env("LD_LIBRARY_PATH", folder.path()));
    assert_eq!(text(&output.stdout), "", "the library wrote to standard output");
    text(&output.stderr)
}

macro_rules! programs {
    (silent: $($silent:ident),+; logging: $($logging:ident: $line:literal),+) => {
        $(#[test]
        fn $silent() {
            assert_eq!(run(stringify!($silent)), "");
        })+
        $(#[test]
        fn $logging() {
            let log = run(stringify!($logging));
            assert!(log.contains($line), "{log}");
        })+
    };
}

programs! {
    silent: abi, collectives, extensions, groups, threads, unloading;
    logging:
        memory: "error: onecclMemFree: ",
        refusals: "error: onecclAllReduce: 99 is not a data type\n",
        failures: "error: onecclAllReduce: rank 1 ",
        survival: "error: oxcclCommShrink: no quorum",
        lifetime: "a forked child cannot use its parent's communicator"
}

#[test]
fn the_debug_log_formats_and_obeys_the_level() {
    let log = run("logging");
    let lines: Vec<_> = log.lines().map(|line| line.split_once("] ").unwrap().1).collect();
    let formatted = "1 two 3 4 5 0.5 1.5 2.5 3.5 4.5 5.5 6.5 7.5 8.5 %n";
    let message = if cfg!(target_arch = "x86_64") { formatted } else { "%d %s" };
    assert!(lines[0].starts_with(&format!("error: here:7: {message}")), "{log}");
    assert_eq!(lines[1..], ["info: here:9: shown"]);
}

/// The names in `text` that are followed by an opening bracket.
fn functions(text: &str) -> impl Iterator<Item = String> {
    let names = text.split('(').filter_map(|before| before.rsplit([' ', '*']).next());
    names.filter(|name| name.starts_with("oneccl") || name.starts_with("oxccl")).map(String::from)
}

#[test]
fn it_exports_what_the_headers_declare_and_nothing_else() {
    // oneCCL exports these two without declaring them.
    let mut declared = BTreeSet::from(["onecclDebugLog", "onecclGetLastErrorString"].map(String::from));
    for header in ["oneapi/ccl.h", "oxccl.h"] {
        declared.extend(functions(&fs::read_to_string(format!("{PACKAGE}/include/{header}")).unwrap()));
    }
    // oneCCL's 44, and init-all and async error.
    assert_eq!(declared.iter().filter(|name| name.starts_with("oneccl")).count(), 46);
    assert_eq!(exports(), declared);
}

fn exports() -> BTreeSet<String> {
    let symbols = text(&succeed(Command::new("nm").args(["-D", "--defined-only"]).arg(&*LIBRARY)).stdout);
    symbols.lines().map(|line| line.split_once(" T ").map_or(line, |(_, name)| name).into()).collect()
}
