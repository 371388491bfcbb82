//! Measures what each feature, LTO and stripping do to the library's size.

use anyhow::Result;
use xshell::cmd;

use crate::Command;
use crate::arguments::Arguments;
use crate::crates::{LIBRARY, Package};
use crate::project::Project;
use crate::text::{change, grouped};

pub const COMMAND: Command = Command {
    name: "costs",
    summary: "Prints a table of what each feature, LTO and stripping do to the library's size.",
    usage: "",
    run,
};

fn run(project: &Project, arguments: Arguments) -> Result<()> {
    arguments.end()?;
    let (sh, target) = (&project.sh, &project.target);
    let scratch = sh.create_temp_dir()?;
    let (library, stripped) = (target.join("release/libccl.so"), scratch.path().join("stripped"));
    let stripped_bytes = |options: &[&str]| -> Result<u64> {
        let build = cmd!(sh, "cargo build --quiet --locked --release --target-dir {target} -p {LIBRARY}");
        build.args(options).quiet().run()?;
        cmd!(sh, "strip {library} -o {stripped}").quiet().run()?;
        Ok(stripped.metadata()?.len())
    };

    println!("| Build | Bytes | Change |\n|---|--:|--:|");
    let none = stripped_bytes(&["--no-default-features"])?;
    print_row("No features", none, None);
    for feature in Package::named(project, LIBRARY)?.default_features() {
        let bytes = stripped_bytes(&["--no-default-features", "--features", feature])?;
        print_row(&format!("… with `{feature}` alone"), bytes, Some(none));
    }
    let default = stripped_bytes(&[])?;
    print_row("The default features", default, None);
    print_row("… not stripped", library.metadata()?.len(), Some(default));
    print_row("… without LTO", stripped_bytes(&["--config", "profile.release.lto=false"])?, Some(default));
    Ok(())
}

fn print_row(name: &str, bytes: u64, before: Option<u64>) {
    let change = before.map(|before| change(before, bytes)).unwrap_or_default();
    println!("| {name} | {} | {change} |", grouped(bytes));
}
