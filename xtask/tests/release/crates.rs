//! Uses the crates as Rust programmers do: by git URL, through `cargo install`, and as packages.

use std::path::{Path, PathBuf};
use std::process;

use xshell::{Shell, cmd};

use crate::support::{contains, refuses, root, scratch};
use crate::{VERSION, bounded, cargo_home, check_benchmark, commit_of, starting_with};

#[test]
#[ignore = "the stage `crates` runs it"]
fn the_crates_install_link_and_pack() {
    let (sh, _folder) = scratch();
    let copy = Repository::new(&sh);
    copy.check_a_new_version();
    let oxccl = copy.check_cargo_install();
    copy.check_a_dependent_program(&oxccl);
    copy.check_packages();
}

/// One whose only commit is the working tree as it stands.
struct Repository<'a> {
    sh: &'a Shell,
    name: String,
    url: String,
    commit: String,
    target: PathBuf,
    built: PathBuf,
}

impl<'a> Repository<'a> {
    fn new(sh: &'a Shell) -> Self {
        let (root, name) = (root(), format!("oxccl-under-test-{}", process::id()));
        let files =
            cmd!(sh, "git -C {root} ls-files -z --cached --others --exclude-standard").read().unwrap();
        let pack = cmd!(sh, "tar -cf tree.tar --directory {root} --null --ignore-failed-read --files-from -");
        pack.stdin(files).run().unwrap();
        let folder = sh.create_dir(&name).unwrap();
        cmd!(sh, "tar -xf tree.tar --directory {name}").run().unwrap();
        cmd!(sh, "git -C {name} init --quiet").run().unwrap();
        cmd!(sh, "git -C {name} add --all").run().unwrap();
        let git = cmd!(sh, "git -c user.name=test -c user.email=test@localhost -c commit.gpgsign=false");
        git.args(["-C", &name, "commit", "--quiet", "-m", "Copy"]).run().unwrap();

        // Naming the target keeps these programs apart from those of the checkout, and still shares its macros.
        let triple = cmd!(sh, "rustc --print host-tuple").read().unwrap();
        let target = sh.var_os("CARGO_TARGET_DIR").map_or(root.join("target"), PathBuf::from);
        sh.set_var("CARGO_TARGET_DIR", &target);
        sh.set_var("CARGO_BUILD_TARGET", &triple);
        sh.set_var("CARGO_PROFILE_DEV_OPT_LEVEL", "0");
        sh.set_var("CARGO_INCREMENTAL", "0");
        let (url, commit) = (format!("file://{}", folder.display()), commit_of(sh, &folder));
        let repository = Self { sh, name, url, commit, built: target.join(triple).join("debug"), target };
        repository.forget();
        repository
    }

    /// Cargo keeps each repository and package that it has seen, and would take an old one for this one.
    fn forget(&self) {
        let (sh, home) = (self.sh, cargo_home());
        let mut stale = vec![self.target.join("package")];
        stale.extend(starting_with(sh, self.built.join(".fingerprint"), "oxccl"));
        for folder in ["git/db", "git/checkouts"] {
            stale.extend(starting_with(sh, home.join(folder), &format!("{}-", self.name)));
        }
        for folder in ["registry/cache", "registry/src"] {
            let local_registries = starting_with(sh, home.join(folder), "-");
            stale.extend(local_registries.iter().flat_map(|registry| starting_with(sh, registry, "oxccl")));
        }
        stale.iter().for_each(|path| sh.remove_path(path).unwrap());
    }

    fn check_a_new_version(&self) {
        let sh = self.sh;
        let _in_copy = sh.push_dir(&self.name);
        let version = || sh.cmd(sh.current_dir().join("install/version.sh"));
        refuses(version().args(["--set", "1.2"]), "usage:");
        version().args(["--set", "31.41.59"]).run().unwrap();
        assert_eq!(version().read().unwrap(), "31.41.59");
        assert!(cmd!(sh, "cargo pkgid --locked -p oxccl-c").read().unwrap().ends_with("31.41.59"));
        let expand = cmd!(sh, "cc -E -P -include bindings/c/include/oxccl.h -");
        let macros =
            expand.stdin("OXCCL_MAJOR OXCCL_MINOR OXCCL_PATCH OXCCL_VERSION_STRING\n").read().unwrap();
        assert_eq!(macros.lines().last(), Some(r#"31 41 59 "31.41.59""#));
        version().args(["--set", VERSION]).run().unwrap();
        assert_eq!(cmd!(sh, "git diff").read().unwrap(), "", "a copy of the version differs from Cargo.toml");
    }

    fn check_cargo_install(&self) -> PathBuf {
        let Self { sh, url, commit, .. } = self;
        let install = cmd!(sh, "cargo install --locked --debug --git {url} --root installed oxccl-cli");
        install.args(["--config", "profile.dev.package.oxccl-cpu.opt-level=0"]).run().unwrap();
        let oxccl = sh.current_dir().join("installed/bin/oxccl");
        contains(&cmd!(sh, "{oxccl} info").read().unwrap(), &format!("oxccl {VERSION} (commit {commit})"));
        check_benchmark(sh, &oxccl);
        oxccl
    }

    fn check_a_dependent_program(&self, oxccl: &Path) {
        let Self { sh, url, name, .. } = self;
        sh.create_dir("program/src").unwrap();
        sh.copy_file(root().join("examples/all_reduce.rs"), "program/src/main.rs").unwrap();
        // For the versions that are already built.
        sh.copy_file(format!("{name}/Cargo.lock"), "program").unwrap();
        let manifest =
            format!("[package]\nname = 'program'\nedition = '2024'\n[dependencies]\noxccl.git = {url:?}");
        sh.write_file("program/Cargo.toml", manifest).unwrap();
        let _in_program = sh.push_dir("program");
        cmd!(sh, "cargo build").run().unwrap();
        bounded(sh, oxccl).args(["run", "-n", "2", "--"]).arg(self.built.join("program")).run().unwrap();
    }

    fn check_packages(&self) {
        let Self { sh, built, .. } = self;
        let _in_copy = sh.push_dir(&self.name);
        let left_out = ["oxccl-testkit", "oxccl-tests", "xtask"].map(|name| format!("--exclude={name}"));
        cmd!(sh, "cargo package --locked --workspace {left_out...}").run().unwrap();
        let mut packages = sh.read_dir(self.target.join("package")).unwrap();
        packages.retain(|file| file.extension().is_some_and(|extension| extension == "crate"));
        assert!(!packages.is_empty());
        for package in packages {
            let manifest = cmd!(sh, "tar --extract --to-stdout --wildcards --file {package} '*/Cargo.toml'");
            let is_private = manifest.read().unwrap().contains("publish = false");
            let has_licence =
                cmd!(sh, "tar --list --wildcards --file {package} '*/LICENSE'").output().is_ok();
            assert!(is_private || has_licence, "{package:?} needs a link to LICENSE beside its Cargo.toml");
        }
        contains(&cmd!(sh, "{built}/oxccl info").read().unwrap(), &format!("commit {}", self.commit));
    }
}

impl Drop for Repository<'_> {
    fn drop(&mut self) {
        self.forget();
    }
}
