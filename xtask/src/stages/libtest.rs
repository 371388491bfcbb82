//! For stages that run programs of Rust tests.

use std::io::{self, BufRead, BufReader, Write};
use std::process::{self, Stdio};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use xshell::cmd;

use crate::Command;
use crate::arguments::Arguments;
use crate::project::Project;

pub const PASSES: Command = Command {
    name: "passes",
    summary: "Runs a command, and fails unless it succeeds and at least one Rust test runs in it.",
    usage: "COMMAND...",
    run: |_, arguments| passes(arguments),
};

pub const PROGRAM: Command = Command {
    name: "test-program",
    summary: "Builds a suite of tests, and prints the path of its program.",
    usage: "SUITE [CARGO-OPTION...]",
    run: print_program,
};

/// A filter that matches no test is a success to Cargo.
fn passes(mut arguments: Arguments) -> Result<()> {
    let words = arguments.rest()?;
    let (program, rest) = words.split_first().ok_or_else(|| arguments.refuse("there is no COMMAND"))?;
    let command = words.join(" ".as_ref());
    let child = process::Command::new(program).args(rest).stdout(Stdio::piped()).spawn();
    let mut child = child.with_context(|| format!("cannot run {}", program.display()))?;
    let mut has_run = false;
    for line in BufReader::new(child.stdout.take().context("there is no pipe")?).split(b'\n') {
        let mut line = line?;
        has_run |= line.starts_with(b"test result: ok. ") && !line.starts_with(b"test result: ok. 0 ");
        line.push(b'\n');
        io::stdout().write_all(&line)?;
    }
    let status = child.wait()?;
    ensure!(status.success(), "this failed with {status}: {}", command.display());
    ensure!(has_run, "no test ran in: {}", command.display());
    Ok(())
}

fn print_program(project: &Project, mut arguments: Arguments) -> Result<()> {
    let suite = arguments.next()?.ok_or_else(|| arguments.refuse("there is no SUITE"))?;
    let options = arguments.rest()?;
    let build = cmd!(project.sh, "cargo test --locked --no-run --test {suite} {options...}");
    let messages = build.arg("--message-format=json-render-diagnostics").read()?;
    let mut messages = messages.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let built = messages.find(|it| it["target"]["name"] == suite && it["target"]["kind"][0] == "test");
    let program = built.as_ref().and_then(|built| built["executable"].as_str());
    println!("{}", program.with_context(|| format!("Cargo has built no program for {suite}"))?);
    Ok(())
}
