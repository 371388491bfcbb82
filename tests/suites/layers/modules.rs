//! The rules for the modules of `src`.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::path::Path;

use syn::Item;

use crate::source::{self, Mention};
use crate::{crates, repository, tree};

/// Each may use only those after it.
const LAYERS: [&str; 8] = ["api", "runtime", "exec", "bootstrap", "control", "memory", "config", "plan"];

/// Of oxccl's own crates, those that are not backends.
const COMMON_CRATES: [&str; 2] = ["oxccl_backend", "oxccl_os"];

/// The crates that `plan` may use, and the parts of `std` that it may not.
const PURE_CRATES: [&str; 3] = ["bytemuck", "half", "oxccl_backend"];
const IMPURE_MODULES: [&str; 8] = ["env", "fs", "io", "net", "os", "process", "thread", "time"];
const IMPURE_MACROS: [&str; 5] = ["dbg!", "eprint!", "eprintln!", "print!", "println!"];

/// What the names of `lib.rs` stand for.
#[derive(Default)]
struct Root {
    /// A path that starts with a layer or a crate. It is empty for a constant, which any layer may use.
    names: HashMap<String, Vec<String>>,
    /// The highest layer that a glob imports from. Every other name is taken to come from there.
    glob: Option<usize>,
}

impl Root {
    fn read(src: &Path) -> Self {
        let mut root = Self::default();
        for item in source::parse(&src.join("lib.rs")).items {
            match item {
                Item::Use(item) => {
                    for (name, mut path) in source::imports(&item.tree, &[]) {
                        path.retain(|segment| segment != "crate" && segment != "self");
                        if name == "*" {
                            root.glob = root.glob.into_iter().chain(depth(&path[0])).min();
                        } else {
                            root.names.insert(name, path);
                        }
                    }
                }
                Item::Const(item) => drop(root.names.insert(item.ident.to_string(), Vec::new())),
                Item::Fn(item) => root.define(&item.sig.ident),
                Item::Static(item) => root.define(&item.ident),
                Item::Struct(item) => root.define(&item.ident),
                Item::Enum(item) => root.define(&item.ident),
                Item::Trait(item) => root.define(&item.ident),
                Item::Type(item) => root.define(&item.ident),
                Item::Mod(item) if depth(&item.ident.to_string()).is_none() => root.define(&item.ident),
                _ => {}
            }
        }
        root
    }

    /// What `lib.rs` itself defines can use every layer, and so counts as the highest.
    fn define(&mut self, name: &syn::Ident) {
        self.names.insert(name.to_string(), vec![LAYERS[0].into()]);
    }

    /// The layer that `crate::name` comes from.
    fn layer_of(&self, name: Option<&String>) -> Option<usize> {
        // An import of the root, or of all that is in it, reaches every layer.
        let Some(name) = name.filter(|name| *name != "*") else { return Some(0) };
        match self.names.get(name) {
            Some(path) => depth(path.first()?),
            None => depth(name).or(self.glob),
        }
    }
}

fn depth(layer: &str) -> Option<usize> {
    LAYERS.iter().position(|known| *known == layer)
}

/// One line for each broken rule. `dependencies` are the crates that the library can name.
fn violations(src: &Path, dependencies: &[String]) -> BTreeSet<String> {
    let root = Root::read(src);
    let entries = fs::read_dir(src).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let loose = entries.filter(|name| name != "lib.rs" && depth(name).is_none());
    let imports = source::mentions(src).into_iter().filter_map(|mention| {
        let reason = objection(&mention, &root, dependencies)?;
        Some(format!("{}: {} {reason}", mention.file, mention.path[..mention.path.len().min(3)].join("::")))
    });
    loose.map(|name| format!("{name} is in no layer")).chain(imports).collect()
}

fn objection(mention: &Mention, root: &Root, dependencies: &[String]) -> Option<String> {
    let own = depth(mention.module.first()?)?;
    let mut path = &mention.path;
    if path[0] == "crate" {
        if let Some(other) = root.layer_of(path.get(1)) {
            return (other < own).then(|| format!("is in the higher layer {}", LAYERS[other]));
        }
        path = root.names.get(&path[1])?;
    }
    let first = path.first()?;
    let is_crate = dependencies.contains(first);
    let is_backend = is_crate && first.starts_with("oxccl_") && !COMMON_CRATES.contains(&&**first);
    if is_backend && !mention.module.starts_with(&["config".into(), "backends".into()]) {
        return Some("is a backend, which only config::backends may name".into());
    }
    let is_impure = (is_crate && !PURE_CRATES.contains(&&**first))
        || (first == "std" && path.get(1).is_some_and(|module| IMPURE_MODULES.contains(&&**module)))
        || IMPURE_MACROS.contains(&&**first);
    (LAYERS[own] == "plan" && is_impure).then(|| "is not pure arithmetic".into())
}

#[test]
fn the_core_keeps_to_its_layers() {
    let packages = crates::packages(repository());
    let core = packages.iter().find(|package| package.name == "oxccl").unwrap();
    let dependencies: Vec<_> = core.dependencies.iter().map(|name| name.replace('-', "_")).collect();
    let found = violations(&repository().join("src"), &dependencies);
    assert!(found.is_empty(), "see the layers in docs/architecture.md: {found:#?}");
}

const LIB: &str = "
    mod api; mod config; mod exec; mod plan;
    pub use api::{Communicator, operation::Kind as Operation};
    pub use config::{backends::*, settings::{self, Settings}};
    pub use oxccl_backend::Error;
    pub use oxccl_shm::Segment;
    pub const MAX_RANKS: usize = 8;
    pub type Handle = Communicator;";

/// Those of a small crate, in which `file` has `code`.
fn violations_with(file: &str, code: &str) -> Vec<String> {
    let src = tree([
        ("lib.rs", LIB),
        ("api/mod.rs", "use crate::{Settings, exec::Executor, plan::Step};"),
        ("config/mod.rs", "mod backends;"),
        ("config/backends.rs", "pub use oxccl_shm as shm;"),
        ("exec/mod.rs", "#[cfg(feature = \"host\")] mod host;"),
        ("exec/host.rs", ""),
        ("plan/mod.rs", ""),
        (file, code),
    ]);
    let dependencies = ["half", "libc", "oxccl_backend", "oxccl_os", "oxccl_shm"].map(String::from);
    violations(src.path(), &dependencies).into_iter().collect()
}

#[test]
fn each_way_to_break_a_rule_is_found() {
    const UPWARD: &str = "is in the higher layer api";
    const BACKEND: &str = "is a backend, which only config::backends may name";
    const IMPURE: &str = "is not pure arithmetic";
    for (file, code, path, reason) in [
        ("exec/host.rs", "use crate::api::Request;", "crate::api::Request", UPWARD),
        ("exec/host.rs", "use crate::{plan::Step, api::{self as top}};", "crate::api", UPWARD),
        ("exec/host.rs", "use super::super::api::Request;", "crate::api::Request", UPWARD),
        ("exec/mod.rs", "mod inner { use super::super::api; }", "crate::api", UPWARD),
        ("exec/mod.rs", "use super::*;", "crate::*", UPWARD),
        ("exec/mod.rs", "use crate as root;", "crate", UPWARD),
        ("exec/host.rs", "impl crate::Communicator {}", "crate::Communicator", UPWARD),
        ("exec/host.rs", "fn run(_: Vec<crate::Operation>) {}", "crate::Operation", UPWARD),
        ("exec/host.rs", "use crate::Handle;", "crate::Handle", UPWARD),
        ("exec/host.rs", "fn run() { assert!(!(crate::api::ok())) }", "crate::api::ok", UPWARD),
        ("exec/host.rs", "macro_rules! m { () => { use $crate::{plan, api}; } }", "crate::api", UPWARD),
        ("exec/host.rs", "#[cfg(not(test))] mod real { use crate::api; }", "crate::api", UPWARD),
        (
            "plan/mod.rs",
            "use crate::settings::RANK;",
            "crate::settings::RANK",
            "is in the higher layer config",
        ),
        ("plan/mod.rs", "use crate::devices;", "crate::devices", "is in the higher layer config"),
        ("exec/host.rs", "use oxccl_shm::Ring;", "oxccl_shm::Ring", BACKEND),
        ("config/mod.rs", "use crate::Segment;", "crate::Segment", BACKEND),
        ("plan/mod.rs", "use std::{mem, time::Instant};", "std::time::Instant", IMPURE),
        ("plan/mod.rs", "fn cost() { ::libc::time() }", "libc::time", IMPURE),
        ("plan/mod.rs", "use oxccl_os::Mapping;", "oxccl_os::Mapping", IMPURE),
        ("plan/mod.rs", "fn cost() { println!() }", "println!", IMPURE),
    ] {
        assert_eq!(violations_with(file, code), [format!("{file}: {path} {reason}")], "{code}");
    }
    assert_eq!(violations_with("util.rs", ""), ["util.rs is in no layer"]);
}

#[test]
fn what_keeps_to_the_rules_passes() {
    for (file, code) in [
        ("exec/host.rs", "use crate::{Settings, config::backends::shm, devices, plan}; use super::*;"),
        ("exec/host.rs", "use {oxccl_os::Mapping, std::time}; pub(in crate::exec) struct Executor;"),
        ("plan/mod.rs", "use crate::{Error, MAX_RANKS}; use {half::f16, std::ops::Range};"),
        ("plan/mod.rs", "/// For [`crate::api`].\nconst NAME: &str = \"crate::api\";"),
        ("plan/mod.rs", "#[cfg(test)] mod tests { use {crate::api, std::thread}; }"),
    ] {
        assert_eq!(violations_with(file, code), [""; 0], "{code}");
    }
}
