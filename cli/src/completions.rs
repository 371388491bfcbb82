//! `oxccl completions`.

use std::io;
use std::process::ExitCode;

use anyhow::{Context, Result};
use clap::{Args, Command, CommandFactory};
use clap_complete::Shell;

#[derive(Args)]
pub struct Options {
    /// The shell to write it for
    #[arg(ignore_case = true)]
    shell: Shell,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    // The generator would offer hidden commands too.
    let all = crate::Cli::command();
    let shown = all.get_subcommands().filter(|command| !command.is_hide_set()).cloned();
    let mut command = Command::new("oxccl").version(oxccl::VERSION).subcommands(shown);

    // It panics if it cannot write, so it does not get standard output.
    let mut script = Vec::new();
    clap_complete::generate(options.shell, &mut command, "oxccl", &mut script);
    crate::print(io::stdout(), &String::from_utf8(script)?).context("cannot write to standard output")?;
    Ok(ExitCode::SUCCESS)
}
