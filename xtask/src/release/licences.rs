//! Copies the licences of oxccl and of all that is linked into it to a folder.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};

use crate::Command;
use crate::arguments::{self, Arguments};
use crate::crates::{self, Package};
use crate::project::Project;

pub const COMMAND: Command = Command {
    name: "licences",
    summary: "Copies the licences of all that is linked into some packages to a folder.",
    usage: "FOLDER PACKAGE...",
    run,
};

/// How the names of such files start.
const LICENCE_FILES: [&str; 7] =
    ["licence", "license", "unlicence", "unlicense", "copying", "copyright", "notice"];

fn run(project: &Project, mut arguments: Arguments) -> Result<()> {
    let words = arguments.rest()?;
    match &words.iter().filter_map(|word| word.to_str()).collect::<Vec<_>>()[..] {
        [folder, roots @ ..] if !roots.is_empty() => {
            copy(project, roots, "default", &arguments::absolute(folder)?)
        }
        _ => Err(arguments.refuse("a folder and a package are needed")),
    }
}

pub fn copy(project: &Project, roots: &[&str], features: &str, folder: &Path) -> Result<()> {
    let sh = &project.sh;
    sh.copy_file("LICENSE", sh.create_dir(folder)?)?;
    let folder = folder.join("dependencies");

    let rust_docs = Path::new(&project.rustc("sysroot")?).join("share/doc/rust");
    let notices = rust_docs.join("COPYRIGHT-library.html");
    ensure!(notices.exists(), "there is no {}: use a toolchain from rustup", notices.display());
    sh.copy_file(notices, sh.create_dir(folder.join("rust"))?)?;

    let linked = crates::linked(project, roots, features)?;
    let mut index = Vec::new();
    for package in crates::packages(project, &format!("--filter-platform={}", project.rustc("host-tuple")?))?
    {
        let (name, version) = (package.text("name"), package.text("version"));
        if package.text("source").is_empty() || !linked.contains(&(name.into(), version.into())) {
            continue;
        }
        let own = sh.create_dir(folder.join(format!("{name}-{version}")))?;
        for file in licence_files(project, &package, &rust_docs)? {
            // Not a copy, which would keep whatever mode the crate's author gave the file.
            sh.write_file(own.join(file.file_name().unwrap_or_default()), sh.read_binary_file(&file)?)?;
        }
        let facts = [package.text("license")].into_iter().chain(package.authors());
        let facts: Vec<_> = facts.chain([package.text("repository")]).filter(|it| !it.is_empty()).collect();
        index.push(format!("{name}-{version}: {}\n", facts.join("; ")));
    }
    index.sort();
    index.insert(0, "rust (the standard library): MIT OR Apache-2.0\n".into());
    Ok(sh.write_file(folder.join("INDEX"), index.concat())?)
}

/// Its own, or if it was published without any, the standard texts of those that it names.
fn licence_files(project: &Project, package: &Package, rust_docs: &Path) -> Result<Vec<PathBuf>> {
    let mut files = project.sh.read_dir(Path::new(package.text("manifest_path")).with_file_name(""))?;
    files.retain(|file| {
        let name = file.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        file.is_file() && LICENCE_FILES.iter().any(|start| name.starts_with(start))
    });
    if files.is_empty() {
        let words = package.text("license").split([' ', '/', '(', ')', '+']);
        let names = words.filter(|word| !["", "AND", "OR", "WITH"].contains(word));
        files.extend(names.map(|name| rust_docs.join(format!("licenses/{name}.txt"))));
    }
    let are_there = !files.is_empty() && files.iter().all(|file| file.exists());
    ensure!(are_there, "there is no text for the licence of the crate {}", package.text("name"));
    Ok(files)
}
