//! Builds the archive of each profile, which audits it, and uses it as someone who downloaded it would.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use serde_json::Value;
use xshell::{Cmd, Shell, cmd};

use crate::support::{contains, refuses, root, scratch};
use crate::{VERSION, bounded, cargo_home, check_benchmark, commit_of, release, starting_with, sysroot};

const OUT: &str = "my archives";
const STRICT: [&str; 4] = ["-pedantic", "-Wall", "-Wextra", "-Werror"];
const BACKENDS: [&str; 4] = ["cuda", "level-zero", "ofi", "opencl"];

struct Profile {
    name: &'static str,
    backends: &'static [&'static str],
    /// It takes as long to link as the library, so some profiles borrow that of `full`.
    has_command: bool,
}

/// The stage `wheel` has just built the first, and the stage `instructions` takes the last.
const PROFILES: [Profile; 4] = [
    Profile { name: "full", backends: &BACKENDS, has_command: true },
    Profile { name: "intel", backends: &["level-zero", "ofi"], has_command: false },
    Profile { name: "minimal", backends: &[], has_command: false },
    Profile { name: "cpu", backends: &["ofi"], has_command: true },
];

#[test]
#[ignore = "the stage `archives` runs it"]
fn bad_arguments_are_refused() {
    let (sh, _folder) = scratch();
    refuses(release(&sh).arg("gpu"), "what is 'gpu'");
    refuses(release(&sh).args(["cpu", "--out"]), "out needs a folder");
    refuses(release(&sh).args(["cpu", "--out=.", "--sysroot", "."]), "is not a sysroot");
}

#[test]
#[ignore = "the stage `archives` runs it"]
fn every_profile_keeps_its_budget_and_works() {
    let (sh, _folder) = scratch();
    let usage = release(&sh).arg("--help").read().unwrap();
    let listed =
        usage.split_once("one of: wheel ").and_then(|(_, rest)| rest.split_once(" source")).unwrap().0;
    assert!(listed.split(' ').all(|name| PROFILES.iter().any(|it| it.name == name)), "{listed}");

    for profile in &PROFILES {
        let options = (!profile.has_command).then_some("--without-cli");
        release(&sh).args(["--out", OUT, profile.name]).args(options).run().unwrap();
        let archive = Archive::unpack(&sh, profile);
        archive.check_contents();
        archive.check_backends();
        if profile.has_command {
            archive.check_command();
        }
        archive.check_c_programs();
        archive.check_two_hosts();
        archive.check_nccl();
        archive.check_panics();
        archive.check_oldest_glibc();
    }
}

struct Archive<'a> {
    sh: &'a Shell,
    profile: &'a Profile,
    prefix: PathBuf,
    oxccl: PathBuf,
}

impl<'a> Archive<'a> {
    fn unpack(sh: &'a Shell, profile: &'a Profile) -> Self {
        let _in_out = sh.push_dir(OUT);
        let name = |profile: &Profile| format!("oxccl-{VERSION}-{}-{ARCH}-linux", profile.name);
        let checked = cmd!(sh, "sha256sum --check --strict SHA256SUMS").read().unwrap();
        for file in ["", "-debug"].map(|kind| format!("{}{kind}.tar.gz", name(profile))) {
            contains(&checked, &format!("{file}: OK"));
            cmd!(sh, "tar --extract --file {file}").run().unwrap();
        }
        let prefix = |profile| sh.current_dir().join(name(profile));
        let oxccl = prefix(if profile.has_command { profile } else { &PROFILES[0] }).join("bin/oxccl");
        Self { sh, profile, prefix: prefix(profile), oxccl }
    }

    fn check_contents(&self) {
        let (sh, prefix) = (self.sh, &self.prefix);
        let licences = prefix.join("share/licenses/oxccl");
        assert!(licences.join("LICENSE").is_file());
        assert!(licences.join("dependencies/rust/COPYRIGHT-library.html").is_file());
        for name in ["libc-"].into_iter().chain(self.profile.has_command.then_some("clap-")) {
            let folders = starting_with(sh, licences.join("dependencies"), name);
            assert!(folders.iter().any(|it| it.join("LICENSE-MIT").is_file()), "{name}* has no licence");
        }
        // Such a path would make the bytes depend on where they were built.
        let (root, home) = (root(), cargo_home());
        let search = cmd!(sh, "grep -rlaF -e {root}/ -e {home}/ {prefix}").ignore_status().output().unwrap();
        assert_eq!(search.status.code(), Some(1), "some files name a folder of this machine: {search:?}");
    }

    fn check_backends(&self) {
        let audit = self.sh.read_file(format!("{}-audit.json", self.prefix.display())).unwrap();
        let audit: Value = serde_json::from_str(&audit).unwrap();
        let has_code = |backend: &&str| audit["sizes"]["features"][backend].as_u64().unwrap() > 0;
        assert_eq!(Vec::from_iter(BACKENDS.into_iter().filter(has_code)), self.profile.backends);
    }

    fn check_command(&self) {
        let info = bounded(self.sh, &self.oxccl).arg("info").read().unwrap();
        contains(&info, &format!("oxccl {VERSION}"));
        if root().join(".git").exists() {
            contains(&info, &format!("commit {}", commit_of(self.sh, &root())));
        }
        check_benchmark(self.sh, &self.oxccl);
    }

    fn check_c_programs(&self) {
        for header in ["oneapi/ccl.h", "oneapi/ccl/v2/types.h", "oxccl.h"] {
            for compiler in [self.c(), self.cpp()] {
                compiler.args(["-fsyntax-only", "-"]).stdin(format!("#include <{header}>\n")).run().unwrap();
            }
        }
        let mut sources = self.sh.read_dir(root().join("examples/c")).unwrap();
        sources.retain(|file| file.extension().is_some_and(|extension| extension == "c"));
        for source in sources {
            self.link(self.c().arg(&source), "as-c");
            self.link(self.cpp().arg(&source), "as-c++");
            bounded(self.sh, "./as-c++".as_ref()).run().unwrap();
            self.job(3).args(["--", "./as-c"]).run().unwrap();
        }
        self.link(self.c().arg(root().join("examples/c/survive.c")), "survive");
        let output = self.job(3).args(["--keep-going", "--", "./survive", "0"]).read().unwrap();
        contains(&output, "rank 1 of 2 has finished");
    }

    fn check_two_hosts(&self) {
        self.link(self.c().arg(root().join("examples/c/all_reduce.c")), "all-reduce");
        let job = self.job(2).args(["--", "sh", "-c", "OXCCL_HOST_ID=$OXCCL_RANK exec ./all-reduce"]);
        let job = job.env("OXCCL_IFACE", "lo");
        if self.profile.name == "minimal" {
            refuses(job, "this build of oxccl is for one host");
        } else {
            contains(&job.read().unwrap(), "rank 1: 1 + ... + 2 = 3");
        }
    }

    fn check_nccl(&self) {
        let (sh, prefix) = (self.sh, &self.prefix);
        if !self.profile.backends.contains(&"cuda") {
            return assert_eq!(cmd!(sh, "find {prefix} -name '*nccl*'").read().unwrap(), "");
        }
        let (folder, include) = (prefix.join("lib/oxccl"), prefix.join("include/oxccl"));
        assert!(folder.join("libnccl-net.so").is_file());
        assert!(folder.join(".debug/libnccl.so.2.debug").is_file());
        let header = cmd!(sh, "c++ -std=c++11 {STRICT...} -I{include} -fsyntax-only -x c++ -");
        header.stdin("#include <nccl.h>\n").run().unwrap();
        let source = root().join("bindings/nccl/tests/programs/collectives.c");
        let build = cmd!(sh, "cc -std=c99 -D_GNU_SOURCE {STRICT...} -I{include} {source} -o with-nccl");
        build.args(link_options(&folder, "nccl")).run().unwrap();
        bounded(sh, "./with-nccl".as_ref()).run().unwrap();
    }

    fn check_panics(&self) {
        let (sh, prefix) = (self.sh, &self.prefix);
        let source = root().join("xtask/tests/release/panic.c");
        let compile = || cmd!(sh, "cc -I{prefix}/include {source}");
        let archive = compile().arg(prefix.join("lib/libccl.a"));
        archive.args(["-lpthread", "-ldl", "-lm", "-o", "static"]).run().unwrap();
        contains(&bounded(sh, "./static".as_ref()).read().unwrap(), "a bug in oxccl");

        self.link(compile(), "shared");
        let output = bounded(sh, "./shared".as_ref()).env("RUST_BACKTRACE", "1").output().unwrap();
        contains(&String::from_utf8_lossy(&output.stdout), "a bug in oxccl");
        let backtrace = String::from_utf8_lossy(&output.stderr);
        let offsets = backtrace.split("libccl.so.2(+").skip(1).filter_map(|rest| rest.split(')').next());
        let lines = cmd!(sh, "addr2line --inlines --exe {prefix}/lib/libccl.so.2.0 {offsets...}");
        let lines = lines.read().unwrap();
        let numbers = lines.lines().filter_map(|line| line.strip_prefix("/oxccl/src/")?.split_once(".rs:"));
        let known = numbers.filter(|(_, number)| !number.starts_with(['0', '?']));
        assert!(known.count() > 0, "no frame has a line of the core:\n{backtrace}\n{lines}");
    }

    fn check_oldest_glibc(&self) {
        let (sh, prefix, sysroot) = (self.sh, &self.prefix, sysroot());
        let source = root().join("examples/c/all_reduce.c");
        let compile = cmd!(sh, "cc --sysroot={sysroot} -B{sysroot}/usr/lib64 -L{sysroot}/usr/lib64 {source}");
        let compile = compile.arg("-I").arg(prefix.join("include")).arg("-Wl,--allow-shlib-undefined");
        self.link(compile, "for-old");

        // The system's libgcc_s may need the system's glibc.
        let folders = [sysroot.join("lib64"), root().join(".tools/conda/libgcc/lib"), prefix.join("lib")];
        let loader = starting_with(sh, &folders[0], "ld-linux").remove(0);
        let old = &[loader.into(), "--library-path".into(), std::env::join_paths(folders).unwrap()];
        let loaded = cmd!(sh, "env {old...} --list ./for-old").read().unwrap();
        contains(&loaded, &format!("libc.so.6 => {}/", sysroot.display()));
        self.job(2).arg("--").args(old).arg("./for-old").run().unwrap();
        let info = cmd!(sh, "env {old...}").arg(&self.oxccl).arg("info").read().unwrap();
        contains(&info, &format!("oxccl {VERSION}"));
    }

    fn c(&self) -> Cmd<'a> {
        let prefix = &self.prefix;
        cmd!(self.sh, "cc -std=c99 {STRICT...} -I{prefix}/include -x c")
    }

    fn cpp(&self) -> Cmd<'a> {
        let prefix = &self.prefix;
        cmd!(self.sh, "c++ -std=c++11 {STRICT...} -I{prefix}/include -x c++")
    }

    fn link(&self, compiler: Cmd, program: &str) {
        compiler.args(["-o", program]).args(link_options(&self.prefix.join("lib"), "ccl")).run().unwrap();
    }

    fn job(&self, ranks: u32) -> Cmd<'a> {
        bounded(self.sh, &self.oxccl).args(["run", "-n", &ranks.to_string()])
    }
}

fn link_options(folder: &Path, library: &str) -> [String; 3] {
    let folder = folder.display();
    [format!("-L{folder}"), format!("-Wl,-rpath,{folder},--as-needed"), format!("-l{library}")]
}
