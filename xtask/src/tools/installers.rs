//! The package managers. The lanes take turns at each.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{env, io, process};

use anyhow::{Context, Result, ensure};
use xshell::{Cmd, cmd};

use super::Missing;
use crate::project::Project;

/// Waits for the turn called `name`, which lasts until the file is dropped.
pub fn lock(project: &Project, name: &str) -> Result<File> {
    let file = File::create(project.sh.create_dir(&project.tools)?.join(format!("{name}.lock")))?;
    file.lock()?;
    Ok(file)
}

/// Runs an installer, whose failure means that `what` cannot be had. Our standard output is for the PATH.
pub fn fetch(installer: Cmd, what: &str) -> Result<()> {
    let name = installer.to_string();
    let status = process::Command::from(installer).stdout(io::stderr()).status();
    let status = status.with_context(|| format!("cannot run `{name}`")).context(Missing(what.into()))?;
    status.success().then_some(()).context(Missing(what.into()))
}

pub fn succeeds(command: Cmd) -> bool {
    command.output().is_ok()
}

pub fn is_root(project: &Project) -> bool {
    cmd!(project.sh, "id -u").read().is_ok_and(|id| id == "0")
}

pub fn has_package(project: &Project, name: &str) -> bool {
    let query = cmd!(project.sh, "dpkg-query --show --showformat '${Status}' {name}");
    query.ignore_stderr().read().is_ok_and(|status| status.ends_with(" installed"))
}

/// Installs the packages that `absent` names. It is asked when no other lane is installing one.
pub fn apt<'a>(project: &Project, absent: impl FnOnce() -> Vec<&'a str>) -> Result<()> {
    let _turn = lock(project, "apt")?;
    let (sh, packages) = (&project.sh, absent());
    if packages.is_empty() {
        return Ok(());
    }
    let what = format!("these of Debian's packages: {}", packages.join(" "));
    // A test script should not ask for a password.
    ensure!(is_root(project), Missing(what));
    fetch(cmd!(sh, "apt-get update -qq"), &what)?;
    let install = cmd!(sh, "apt-get install -qq --no-install-recommends {packages...}");
    fetch(install.env("DEBIAN_FRONTEND", "noninteractive"), &what)
}

pub fn rustup(project: &Project, component: &str, command: &str) -> Result<()> {
    let _turn = lock(project, "rustup")?;
    if succeeds(cmd!(project.sh, "cargo {command} --version")) {
        return Ok(());
    }
    fetch(cmd!(project.sh, "rustup component add {component}"), &format!("Rust's component {component}"))
}

/// Installs it in `.tools/venv`, and puts that first on the PATH.
pub fn pypi(project: &Project, name: &str, requirement: Option<&str>) -> Result<()> {
    let _turn = lock(project, "venv")?;
    let (sh, venv) = (&project.sh, project.tools.join("venv"));
    // A virtual environment stops working when it is moved, or when its Python is replaced.
    if !succeeds(cmd!(sh, "{venv}/bin/pip --version")) {
        let has_venv = || succeeds(cmd!(sh, "python3 -c 'import ensurepip'"));
        apt(project, || if has_venv() { vec![] } else { vec!["python3-venv"] })?;
        cmd!(sh, "python3 -m venv --clear {venv}").read()?;
    }
    put_first_on_path(project, venv.join("bin"))?;
    let Some(requirement) = requirement else { return Ok(()) };
    unless_stamped(project, &venv.join(format!("{name}.installed")), requirement, || {
        pip(project, &[], requirement)
    })
}

/// After `pypi`.
pub fn pip(project: &Project, options: &[&str], requirement: &str) -> Result<()> {
    let pip = project.tools.join("venv/bin/pip");
    let install =
        cmd!(project.sh, "{pip} install --quiet --disable-pip-version-check {options...} {requirement}");
    fetch(install, &format!("{requirement} from PyPI"))
}

/// Makes a new environment, unless `prefix` has the file `proof`.
pub fn conda(project: &Project, prefix: &Path, proof: &str, packages: &[&str]) -> Result<()> {
    let _turn = lock(project, "conda")?;
    if prefix.join(proof).exists() { Ok(()) } else { replace_with_conda(project, prefix, packages) }
}

/// The caller holds the lock.
pub fn replace_with_conda(project: &Project, prefix: &Path, packages: &[&str]) -> Result<()> {
    let what = format!("micromamba, and {} from conda-forge", packages.join(" "));
    ensure!(project.has_command("micromamba"), Missing(what));
    project.sh.remove_path(prefix)?;
    let create = cmd!(project.sh, "micromamba create --yes --quiet --prefix {prefix} --channel conda-forge");
    fetch(create.args(packages), &what)
}

/// The stamp records the `version` that `install` has last installed.
pub fn unless_stamped(
    project: &Project,
    stamp: &Path,
    version: &str,
    install: impl FnOnce() -> Result<()>,
) -> Result<()> {
    if !project.sh.read_file(stamp).is_ok_and(|text| text.trim_end() == version) {
        install()?;
        project.sh.write_file(stamp, format!("{version}\n"))?;
    }
    Ok(())
}

pub fn put_first_on_path(project: &Project, folder: PathBuf) -> Result<()> {
    let path = project.sh.var_os("PATH").unwrap_or_default();
    let others = env::split_paths(&path).filter(|other| *other != folder);
    project.sh.set_var("PATH", env::join_paths([folder.clone()].into_iter().chain(others))?);
    Ok(())
}
