//! What Cargo says about the crates in a build.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use serde_json::Value;
use xshell::cmd;

use crate::project::Project;

pub const LIBRARY: &str = "oxccl-c";
pub const COMMAND: &str = "oxccl-cli";

/// One of those that `cargo metadata` lists.
pub struct Package(Value);

impl Package {
    /// One of the workspace's.
    pub fn named(project: &Project, name: &str) -> Result<Self> {
        let mut members = packages(project, "--no-deps")?.into_iter();
        members.find(|member| member.text("name") == name).with_context(|| format!("there is no {name}"))
    }

    /// Empty if it has no such field.
    pub fn text(&self, field: &str) -> &str {
        self.0[field].as_str().unwrap_or_default()
    }

    pub fn authors(&self) -> impl Iterator<Item = &str> {
        strings(&self.0["authors"])
    }

    pub fn features(&self) -> impl Iterator<Item = &str> {
        let features = self.0["features"].as_object().into_iter().flatten();
        features.map(|(name, _)| name.as_str()).filter(|&name| name != "default")
    }

    /// Its own, and not those of its dependencies.
    pub fn default_features(&self) -> impl Iterator<Item = &str> {
        strings(&self.0["features"]["default"]).filter(|name| !name.contains('/'))
    }
}

fn strings(list: &Value) -> impl Iterator<Item = &str> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str)
}

pub fn packages(project: &Project, option: &str) -> Result<Vec<Package>> {
    let json = cmd!(project.sh, "cargo metadata --locked --quiet --format-version=1 {option}").read()?;
    let packages: Vec<Value> =
        serde_json::from_value(serde_json::from_str::<Value>(&json)?["packages"].take())?;
    Ok(packages.into_iter().map(Package).collect())
}

/// The name and version of each crate that is linked into `roots`, given only `features`.
pub fn linked(project: &Project, roots: &[&str], features: &str) -> Result<BTreeSet<(String, String)>> {
    let tree = cmd!(project.sh, "cargo tree --locked --quiet --edges=normal,no-proc-macro --prefix=none")
        .args(["--no-default-features", "--features", features])
        .args(roots.iter().flat_map(|root| ["--package", root]))
        .read()?;
    let name_and_version = |line: &str| {
        let mut words = line.split_whitespace();
        Some((words.next()?.to_owned(), words.next()?.trim_start_matches('v').to_owned()))
    };
    Ok(tree.lines().filter_map(name_and_version).collect())
}
