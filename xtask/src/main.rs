//! What builds, audits and tests oxccl, apart from Cargo itself. `cargo xtask` lists the commands.

mod arguments;
mod audit;
mod crates;
mod project;
mod release;
mod stages;
mod text;
mod tools;

use std::process::ExitCode;

use anyhow::{Result, bail};

use crate::arguments::Arguments;
use crate::project::Project;

struct Command {
    name: &'static str,
    summary: &'static str,
    usage: &'static str,
    run: fn(&Project, Arguments) -> Result<()>,
}

const COMMANDS: [Command; 10] = [
    stages::COMMAND,
    release::COMMAND,
    audit::COMMAND,
    release::costs::COMMAND,
    release::licences::COMMAND,
    tools::COMMAND,
    stages::chaos::COMMAND,
    stages::features::COMMAND,
    stages::libtest::PASSES,
    stages::libtest::PROGRAM,
];

fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("xtask: {error:#}");
    if error.is::<tools::Missing>() { ExitCode::from(stages::SKIPPED) } else { ExitCode::FAILURE }
}

fn run() -> Result<()> {
    let words: Vec<_> = std::env::args_os().skip(1).collect();
    let word = |index: usize| words.get(index).map(|word| word.to_string_lossy());
    let asks_for_help = |index| matches!(word(index).as_deref(), Some("-h" | "--help"));
    let Some(name) = word(0).filter(|_| !asks_for_help(0)) else {
        println!("{}", usage());
        return Ok(());
    };
    let Some(command) = COMMANDS.iter().find(|command| command.name == name) else {
        bail!("there is no command '{name}'\n{}", usage());
    };
    let usage = format!("usage: cargo xtask {name} {}", command.usage);
    if asks_for_help(1) {
        println!("{}\n\n{usage}", command.summary);
        return Ok(());
    }
    (command.run)(&Project::find()?, Arguments::new(&words[1..], usage))
}

fn usage() -> String {
    let rows = COMMANDS.map(|command| format!("\n  {:<14}{}", command.name, command.summary));
    format!("usage: cargo xtask COMMAND [--help]\n{}", rows.concat())
}
