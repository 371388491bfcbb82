//! The order of the workspace's crates.

use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::{repository, tree};

/// A crate may depend only on those of its own row, and of later ones. The empty name is the core's folder.
const ROWS: [&[&str]; 6] =
    [&["tests"], &["bindings", "cli"], &[""], &["backends"], &["backends/os"], &["backends/api"]];

pub struct Package {
    pub name: String,
    /// All but those of its tests.
    pub dependencies: Vec<String>,
    row: usize,
}

/// The members of the workspace in `root`.
pub fn packages(root: &Path) -> Vec<Package> {
    let mut cargo = Command::new(env!("CARGO"));
    let output =
        cargo.args(["metadata", "--no-deps", "--format-version=1"]).current_dir(root).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let metadata: Value = serde_json::from_slice(&output.stdout).unwrap();
    let text = |value: &Value| value.as_str().unwrap().to_owned();
    let package = |package: &Value| {
        let manifest = text(&package["manifest_path"]);
        let folder = Path::new(&manifest).parent().unwrap();
        let dependencies = package["dependencies"].as_array().unwrap().iter();
        Package {
            name: text(&package["name"]),
            dependencies: dependencies.filter(|it| it["kind"] != "dev").map(|it| text(&it["name"])).collect(),
            row: row(folder.strip_prefix(text(&metadata["workspace_root"])).unwrap()),
        }
    };
    metadata["packages"].as_array().unwrap().iter().map(package).collect()
}

/// That of the nearest folder that has one.
fn row(folder: &Path) -> usize {
    let position = |folder: &Path| ROWS.iter().position(|row| row.contains(&folder.to_str().unwrap()));
    folder.ancestors().find_map(position).unwrap()
}

fn violations(root: &Path) -> Vec<String> {
    let packages = packages(root);
    let pairs = packages.iter().flat_map(|user| packages.iter().map(move |used| (user, used)));
    let upward = pairs.filter(|(user, used)| used.row < user.row && user.dependencies.contains(&used.name));
    let mut found: Vec<_> =
        upward.map(|(user, used)| format!("{} depends on {}", user.name, used.name)).collect();
    found.sort();
    found
}

#[test]
fn the_crates_keep_to_their_order() {
    assert_eq!(violations(repository()), [""; 0]);
}

#[test]
fn an_upward_dependency_is_found() {
    let crates = [
        (
            ".",
            "core",
            "[workspace]\nmembers = ['backends/*', 'cli']\n[dependencies]\nos.path = 'backends/os'",
        ),
        ("cli", "cli", "[dependencies]\ncore.path = '..'"),
        ("backends/os", "os", "[build-dependencies]\ntcp.path = '../tcp'"),
        ("backends/tcp", "tcp", "[dev-dependencies]\ncore.path = '../..'"),
        (
            "backends/toy",
            "toy",
            "[dependencies]\ntcp.path = '../tcp'\ncore = { path = '../..', optional = true }",
        ),
    ];
    let workspace = tree(crates.iter().flat_map(|(folder, name, rest)| {
        let manifest = format!("[package]\nname = '{name}'\nedition = '2024'\n{rest}");
        [(format!("{folder}/Cargo.toml"), manifest), (format!("{folder}/src/lib.rs"), String::new())]
    }));
    assert_eq!(violations(workspace.path()), ["os depends on tcp", "toy depends on core"]);
}
