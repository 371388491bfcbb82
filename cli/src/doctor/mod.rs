//! `oxccl doctor`: checks the hosts of a job before it runs. Any launcher can start its ranks.

mod facts;
mod matrix;
mod probe;

use std::process::ExitCode;
use std::{env, io};

use anyhow::{Context, Result, bail};
use clap::Args;
use oxccl::{Communicator, Launcher};

use crate::launch::{AS_RANK, Job, parse_ranks};
use facts::Facts;
use matrix::Matrix;

/// Up to this many ranks on one host, their links are measured.
const MAX_RANKS_OF_ONE_HOST: usize = 8;

#[derive(Args)]
pub struct Options {
    /// Start N ranks on this host [default: be one rank under a launcher, else 2]
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks, allow_negative_numbers = true)]
    ranks: Option<usize>,
    #[arg(long, hide = true)]
    as_rank: bool,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    match (Launcher::detect()?, options.ranks.filter(|_| !options.as_rank)) {
        (None, ranks) => {
            let (program, arguments) = (&env::current_exe()?, &["doctor".into(), AS_RANK.into()]);
            Job { program, arguments, ranks: ranks.unwrap_or(2), pin: false, keep_going: false }.run()
        }
        (Some(launcher), Some(_)) => bail!("-n starts ranks, but this is already a rank ({launcher})"),
        (Some(_), None) => {
            let comm = Communicator::from_env()?;
            run_rank(&comm).with_context(|| format!("rank {}", comm.rank()))
        }
    }
}

fn run_rank(comm: &Communicator) -> Result<ExitCode> {
    let neighbours = comm.register::<u8>(&[])?.neighbours().to_vec();
    let own = (neighbours[0] == comm.rank()).then(|| Facts::of_this_host(comm, neighbours));
    let hosts = facts::all_gather(comm, own)?;
    let members: Vec<_> = match &hosts[..] {
        [only] => only.ranks.iter().copied().take(MAX_RANKS_OF_ONE_HOST).collect(),
        _ => hosts.iter().map(|host| host.ranks[0]).collect(),
    };
    let is_root = comm.rank() == 0;
    let print = |text: &str| crate::print(io::stdout(), text).context("cannot write to standard output");
    if is_root {
        // Before the probes, which may be what hangs.
        print(&facts::describe(&hosts, comm.size()))?;
    }
    let links = probe::measure(comm, &members)?;
    if !is_root {
        // Only rank 0's status reports the result. If this rank failed, a launcher might kill rank 0 while it
        // writes.
        return Ok(ExitCode::SUCCESS);
    }
    let name = |rank| {
        let host = hosts.iter().find(|host| host.ranks.contains(&rank));
        format!("rank {rank} ({})", host.map_or("", |host| &host.name))
    };
    let matrix = Matrix::new(&members, links);
    let findings = [facts::findings(&hosts), matrix.findings(&name)].concat();
    let mut text = matrix.describe() + "Findings\n";
    text.extend(findings.iter().map(|finding| format!("  {finding}\n")));
    print(&(text + if findings.is_empty() { "  none\n" } else { "" }))?;
    Ok(if findings.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
