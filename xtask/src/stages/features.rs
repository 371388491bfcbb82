//! Checks the product with no feature, with each alone, and with all.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use xshell::cmd;

use crate::Command;
use crate::arguments::Arguments;
use crate::crates::{self, Package};
use crate::project::Project;

pub const COMMAND: Command = Command {
    name: "features",
    summary: "Checks that no feature, each alone and all together compile with no warning.",
    usage: "",
    run,
};

const PACKAGES: [&str; 3] = ["oxccl", crates::LIBRARY, crates::COMMAND];

fn run(project: &Project, arguments: Arguments) -> Result<()> {
    arguments.end()?;
    let mut features = BTreeSet::from([String::new()]);
    for name in PACKAGES {
        features.extend(Package::named(project, name)?.features().map(String::from));
    }
    for feature in &features {
        check(project, &["--no-default-features", "--features", feature])?;
    }
    check(project, &["--all-features"])
}

fn check(project: &Project, options: &[&str]) -> Result<()> {
    let packages = PACKAGES.map(|name| format!("--package={name}"));
    let check = cmd!(project.sh, "cargo check --locked --quiet {options...} {packages...}").ignore_status();
    println!("{check}");
    let output = check.output()?;
    let said = [output.stdout, output.stderr].concat();
    ensure!(output.status.success() && said.is_empty(), "{}", String::from_utf8_lossy(&said));
    Ok(())
}
