//! The wheel that `pip wheel .` builds, but with the archives' flags, so that it installs on their glibc.

use std::env::consts::ARCH;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::Release;
use super::portable::CARGO_PROFILE;
use super::profiles::{OLDEST_GLIBC, WHEEL_BUDGET};
use crate::text::grouped;

impl Release<'_> {
    pub(super) fn wheel(&self) -> Result<()> {
        let (sh, folder) = (&self.project.sh, self.scratch.path().join("wheel"));
        cmd!(sh, "python3 -m pip wheel --quiet --disable-pip-version-check --no-deps --wheel-dir {folder} .")
            .envs(self.build_variables()?)
            .env("WHEEL_CARGO_PROFILE", CARGO_PROFILE)
            .quiet()
            .run()?;

        // The build names it after the newest glibc that any of its files needs.
        let name =
            format!("{}-cp311-abi3-manylinux_{}_{ARCH}.whl", self.name, OLDEST_GLIBC.replace('.', "_"));
        let wheel = folder.join(&name);
        ensure!(wheel.exists(), "the wheel should be {name}, but is {:?}", sh.read_dir(&folder)?);
        let files = cmd!(sh, "python3 -m zipfile --list {wheel}").read()?;
        ensure!(files.contains("/licences/INDEX"), "the wheel lacks its dependencies' licences");
        let bytes = wheel.metadata()?.len();
        println!("{name} has {} bytes.", grouped(bytes));
        ensure!(bytes <= WHEEL_BUDGET, "the wheel is over its budget of {} bytes", grouped(WHEEL_BUDGET));
        self.publish(&wheel)
    }
}
