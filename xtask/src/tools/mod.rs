//! Installs the tools that stages need: system packages with `apt-get`, and the others in `.tools`.

mod installers;
mod recipes;
mod table;

use std::fmt;

use anyhow::{Context, Result};

pub use self::recipes::oldest_glibc;
use self::table::TOOLS;
use crate::Command;
use crate::arguments::Arguments;
use crate::project::Project;

pub const COMMAND: Command = Command {
    name: "need",
    summary: "Installs those of some tools that are not there, and prints a PATH that has them.",
    usage: "TOOL...",
    run,
};

/// Where a tool comes from.
enum Source {
    /// Debian's package of that name, unless these commands are there.
    Command(&'static [&'static str]),
    /// Debian's package of that name.
    Package,
    /// Rustup's component of that name, which adds this command to Cargo.
    Component(&'static str),
    /// A requirement for pip, or only pip itself.
    Pypi(Option<&'static str>),
    Custom(fn(&Project) -> Result<()>),
}

/// The error for a tool that cannot be had.
#[derive(Debug)]
pub struct Missing(String);

impl fmt::Display for Missing {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "this stage needs {}", self.0)
    }
}

fn run(project: &Project, mut arguments: Arguments) -> Result<()> {
    let mut tools = Vec::new();
    while let Some(word) = arguments.next()? {
        let tool = TOOLS.iter().find(|(name, _)| *name == word);
        tools.push(tool.with_context(|| format!("xtask/src/tools/table.rs has no tool '{word}'"))?);
    }
    // All in one call, since most of `apt-get`'s time is its start.
    installers::apt(project, || {
        let is_absent = |(name, source): &&&(&str, Source)| match source {
            Source::Command(commands) => !commands.iter().all(|command| project.has_command(command)),
            Source::Package => !installers::has_package(project, name),
            _ => false,
        };
        tools.iter().filter(is_absent).map(|(name, _)| *name).collect()
    })?;
    for (name, source) in tools {
        match source {
            Source::Command(_) | Source::Package => {}
            Source::Component(command) => installers::rustup(project, name, command)?,
            Source::Pypi(requirement) => installers::pypi(project, name, *requirement)?,
            Source::Custom(install) => install(project)?,
        }
    }
    println!("{}", project.sh.var("PATH")?);
    Ok(())
}

#[test]
fn the_stages_ask_for_every_tool_and_no_other() {
    use std::collections::BTreeSet;

    let scripts = crate::stages::scripts();
    let commands = scripts.split(['\n', ';']).map(|command| command.trim_start());
    let lists = commands.filter_map(|it| {
        ["need ", "then need ", "else need "].iter().find_map(|start| it.strip_prefix(start))
    });
    let asked: BTreeSet<_> = lists.flat_map(str::split_whitespace).collect();
    assert_eq!(asked, TOOLS.iter().map(|(name, _)| *name).collect());
}
