//! Runs chaos trials in batches, all at once, since a trial mostly waits.

use std::fs::File;
use std::process;

use anyhow::{Context, Result, ensure};

use crate::Command;
use crate::arguments::{self, Arguments};
use crate::project::Project;

pub const COMMAND: Command = Command {
    name: "chaos",
    summary: "Runs chaos trials, half on loopback and half in network namespaces.",
    usage: "PROGRAM-OF-THE-SUITE TRIALS",
    run,
};

const BATCHES: u64 = 10;
const LINES_OF_A_FAILURE: usize = 80;

fn run(project: &Project, mut arguments: Arguments) -> Result<()> {
    let Some((program, trials)) = arguments.next()?.zip(arguments.next()?) else {
        return Err(arguments.refuse("a program and a number are needed"));
    };
    arguments.end()?;
    let trials: u64 = trials.parse().with_context(|| format!("'{trials}' is not a number of trials"))?;
    let (sh, logs) = (&project.sh, project.target.join("chaos"));
    sh.remove_path(&logs)?;
    sh.create_dir(&logs)?;

    let mut batches = Vec::new();
    for batch in 0..BATCHES {
        let path = logs.join(batch.to_string());
        let log = File::create(&path)?;
        let test = if batch < BATCHES / 2 { "on_loopback" } else { "in_namespaces" };
        let seeds = format!("{}..{}", trials * batch / BATCHES, trials * (batch + 1) / BATCHES);
        let mut suite = process::Command::new(arguments::absolute(&program)?);
        suite.args([test, "--include-ignored", "--nocapture"]).env("TEST_CHAOS_SEEDS", seeds);
        batches.push((suite.stdout(log.try_clone()?).stderr(log).spawn()?, path));
    }

    let (mut totals, mut failures) = (Totals::default(), 0);
    for (mut batch, path) in batches {
        let status = batch.wait()?;
        let log = String::from_utf8_lossy(&sh.read_binary_file(path)?).into_owned();
        let lines = Vec::from_iter(log.lines());
        if !status.success() {
            println!("{}", lines[lines.len().saturating_sub(LINES_OF_A_FAILURE)..].join("\n"));
            failures += 1;
        }
        lines.iter().for_each(|line| totals.add(line));
    }
    let Totals { trials, faults, shrinks, last_calls, lossy } = totals;
    println!(
        "{trials} trials, {faults} faults, {shrinks} shrinks, {last_calls} last calls, {lossy} with packet loss"
    );
    ensure!(failures == 0, "{failures} of {BATCHES} batches failed: their logs are in {}", logs.display());
    ensure!(shrinks > 0 && last_calls > 0 && lossy > 0, "the trials have left out a kind of event");
    Ok(())
}

#[derive(Default)]
struct Totals {
    trials: u64,
    faults: u64,
    shrinks: u64,
    last_calls: u64,
    lossy: u64,
}

impl Totals {
    /// The suite prints a line for each trial.
    fn add(&mut self, line: &str) {
        if line.starts_with("trial") {
            let number =
                |index| line.split_whitespace().nth(index).and_then(|it| it.parse().ok()).unwrap_or(0);
            self.trials += 1;
            self.faults += number(4);
            self.shrinks += number(6);
            self.last_calls += number(8);
            self.lossy += u64::from(number(10) > 0);
        }
    }
}
