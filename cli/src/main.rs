//! The oxccl command.

mod bench;
mod completions;
mod cores;
mod doctor;
mod info;
mod launch;
mod trace;

use std::ffi::OsString;
use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};

use launch::{Job, reaper};

/// Collective communication: start ranks, benchmark and examine them, describe the build.
#[derive(Parser)]
#[command(name = "oxccl", version = oxccl::VERSION)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Start a program as several ranks on this host
    #[command(after_long_help = include_str!("launch/help.txt"))]
    Run(RunOptions),
    /// Time collectives and check their results
    #[command(after_long_help = include_str!("bench/help.txt"))]
    Bench(Box<bench::Options>),
    /// Check the hosts of a job: what they have, where they differ, and how fast their links are
    Doctor(doctor::Options),
    /// Merge the traces that OXCCL_TRACE made, and say who was late
    Trace(trace::Options),
    /// List the version, launcher, backends, instruction set and settings
    Info,
    /// Print the script that makes a shell complete this command
    Completions(completions::Options),
    #[command(name = reaper::COMMAND, hide = true)]
    Reaper,
}

#[derive(Args)]
struct RunOptions {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N")]
    #[arg(value_parser = launch::parse_ranks, allow_negative_numbers = true)]
    ranks: usize,
    /// Pin each rank to one CPU, using every physical core before any second thread
    #[arg(long)]
    pin: bool,
    /// Let the other ranks go on when one fails, for programs that shrink their communicator
    #[arg(short, long)]
    keep_going: bool,
    /// The program and its arguments, which no shell reads
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    #[arg(value_hint = clap::ValueHint::CommandWithArguments)]
    command: Vec<OsString>,
}

fn main() -> ExitCode {
    let outcome: Result<_> = match Cli::parse().command {
        Command::Run(RunOptions { ranks, pin, keep_going, command }) => {
            Job { program: command[0].as_ref(), arguments: &command[1..], ranks, pin, keep_going }.run()
        }
        Command::Bench(options) => bench::main(&options),
        Command::Doctor(options) => doctor::main(&options),
        Command::Trace(options) => trace::main(&options),
        Command::Info => info::main(),
        Command::Completions(options) => completions::main(&options),
        Command::Reaper => Ok(reaper::main()),
    };
    outcome.unwrap_or_else(|error| {
        say(error);
        ExitCode::FAILURE
    })
}

/// Tells the user, with an error's causes. It is one write, so that the lines of ranks do not mix.
fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("oxccl: {message:#}\n").as_bytes());
}

/// Returns false if the reader has gone, as `head` does, which is no error.
fn print(mut stream: impl Write, text: &str) -> io::Result<bool> {
    match stream.write_all(text.as_bytes()).and_then(|()| stream.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(false),
        written => written.map(|()| true),
    }
}

/// Such as `1 rank` or `2 ranks`.
fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
