//! Runs the stages of the tests. A stage is a function of `tests/stages` that lists some commands.

pub mod chaos;
pub mod features;
mod lanes;
pub mod libtest;

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::process::{self, Stdio};
use std::sync::OnceLock;
use std::time::Instant;
use std::{env, thread};

use anyhow::{Result, bail, ensure};

use self::lanes::{LANES, WAITS_FOR};
use crate::Command;
use crate::arguments::Arguments;
use crate::project::Project;

pub const COMMAND: Command = Command {
    name: "test",
    summary: "Runs every stage of the tests, or those named. tests/run.sh runs it.",
    usage: "[--list] [STAGE...]

A stage installs the tools that it needs. If one cannot be had, the stage is skipped, or fails if CI=true.",
    run,
};

/// The status of a stage that lacks a tool.
pub const SKIPPED: u8 = 77;
const RUN_STAGE: &str = r#"for file in tests/stages/*.sh; do source "$file"; done; "stage_$1""#;

#[derive(Clone, Copy, PartialEq)]
enum Outcome {
    Passed,
    Skipped,
    Failed,
}

struct Stage {
    name: &'static str,
    /// Its index in `LANES`.
    lane: usize,
    /// With the seconds that it took.
    result: OnceLock<(Outcome, u64)>,
}

struct Run<'a> {
    root: &'a Path,
    main_target: &'a Path,
    variables: [(&'static str, PathBuf); 3],
    stages: Vec<Stage>,
}

fn run(project: &Project, mut arguments: Arguments) -> Result<()> {
    let stage = |name, lane| Stage { name, lane, result: OnceLock::new() };
    let mut stages = Vec::new();
    while let Some(word) = arguments.next()? {
        if word == "--list" {
            lanes::in_lanes().for_each(|name| println!("{name}"));
            return Ok(());
        }
        let Some(name) = lanes::all().find(|name| *name == word) else {
            bail!("there is no stage '{word}'; there are: {}", Vec::from_iter(lanes::all()).join(" "));
        };
        stages.push(stage(name, 0));
    }
    if stages.is_empty() {
        for (index, lane) in LANES.iter().enumerate() {
            stages.extend(lane.stages.iter().map(|name| stage(name, index)));
        }
    }
    let variables = project.variables()?;
    let run = Run { root: &project.root, main_target: &project.target, variables, stages };
    run.lanes()?;
    run.summarise()
}

impl Run<'_> {
    fn lanes(&self) -> Result<()> {
        let mut logs = Vec::new();
        for (index, lane) in LANES.iter().enumerate().skip(1) {
            if self.stages.iter().any(|stage| stage.lane == index) {
                let path = self.main_target.join(format!("{}-lane.log", lane.name));
                println!("Meanwhile, in {}: {}", path.display(), lane.stages.join(" "));
                logs.push((index, File::create(&path)?, path));
            }
        }
        thread::scope(|scope| {
            for (index, log, _) in &logs {
                scope.spawn(|| self.lane(*index, Some(log)));
            }
            self.lane(0, None);
        });
        logs.iter().try_for_each(|(.., path)| Ok(io::stdout().write_all(&fs::read(path)?)?))
    }

    fn lane(&self, lane: usize, log: Option<&File>) {
        for (index, stage) in self.stages.iter().enumerate().filter(|(_, stage)| stage.lane == lane) {
            let before = self.wait_for_what_it_needs(index);
            let started = Instant::now();
            let outcome = match before {
                Outcome::Passed => self.stage(stage, log).unwrap_or_else(|error| {
                    eprintln!("xtask: cannot run the stage {}: {error}", stage.name);
                    Outcome::Failed
                }),
                _ => before,
            };
            stage.result.get_or_init(|| (outcome, started.elapsed().as_secs()));
        }
    }

    fn wait_for_what_it_needs(&self, index: usize) -> Outcome {
        let is_needed = |earlier: &&Stage| WAITS_FOR.contains(&(self.stages[index].name, earlier.name));
        self.stages[..index].iter().rfind(is_needed).map_or(Outcome::Passed, |stage| stage.result.wait().0)
    }

    fn stage(&self, stage: &Stage, log: Option<&File>) -> io::Result<Outcome> {
        let lane = &LANES[stage.lane];
        let target = if stage.lane == 0 { self.main_target.into() } else { self.main_target.join(lane.name) };
        fs::create_dir_all(&target)?;
        let mut bash = process::Command::new("nice");
        bash.args(["-n", &lane.niceness.to_string(), "bash", "-euo", "pipefail", "-c", RUN_STAGE]);
        bash.args(["tests/run.sh", stage.name]).current_dir(self.root).envs(self.variables.iter().cloned());
        bash.envs([("CARGO_TARGET_DIR", &*target), ("MAIN_TARGET", self.main_target)]);
        if let Some(mut log) = log {
            writeln!(log, "== {}", stage.name)?;
            bash.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log.try_clone()?);
        } else {
            writeln!(io::stdout(), "== {}", stage.name)?;
        }
        Ok(outcome(bash.status()?.code(), env::var_os("CI").is_some_and(|value| value == "true")))
    }

    fn summarise(&self) -> Result<()> {
        let mut failed = Vec::new();
        println!("== summary");
        for stage in &self.stages {
            let (outcome, seconds) = *stage.result.wait();
            let words = match outcome {
                Outcome::Passed => "ok",
                Outcome::Skipped => "SKIPPED: a tool is missing",
                Outcome::Failed => "FAILED",
            };
            println!("{:<12} {seconds:>4} s  {words}", stage.name);
            failed.extend((outcome == Outcome::Failed).then_some(stage.name));
        }
        ensure!(failed.is_empty(), "these stages failed: {}", failed.join(" "));
        Ok(())
    }
}

/// There is no `status` if a signal has ended the stage.
fn outcome(status: Option<i32>, is_ci: bool) -> Outcome {
    match status {
        Some(0) => Outcome::Passed,
        Some(status) if status == i32::from(SKIPPED) && !is_ci => Outcome::Skipped,
        _ => Outcome::Failed,
    }
}

/// The text of all of `tests/stages`.
#[cfg(test)]
pub fn scripts() -> String {
    let files = fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/stages")).unwrap();
    files.map(|file| fs::read_to_string(file.unwrap().path()).unwrap()).collect()
}
