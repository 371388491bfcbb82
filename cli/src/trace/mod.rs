//! `oxccl trace`: merges the ranks' traces into one timeline, and says who was late.

mod clocks;
mod lateness;
mod timeline;

use std::fs::{self, File};
use std::io::{self, BufWriter, Read};
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use clap::Args;
use oxccl::trace::{EXTENSION, MAX_BYTES, Recording};

use crate::say;

#[derive(Args)]
pub struct Options {
    /// The folder that OXCCL_TRACE named; or several, or their files, if hosts each wrote their own
    #[arg(value_name = "DIR", required = true)]
    sources: Vec<PathBuf>,
    /// Where the timeline for ui.perfetto.dev goes [default: trace.json in the first folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn main(options: &Options) -> Result<ExitCode> {
    let mut recordings = read_all(&options.sources)?;
    let clocks = clocks::align(&mut recordings);
    let mut text: String =
        recordings.chunk_by(|a, b| a.communicator == b.communicator).map(lateness::report).collect();
    text += &clocks;

    let first = &options.sources[0];
    let folder = if first.is_dir() { first } else { first.parent().unwrap_or(first) };
    let output = options.output.clone().unwrap_or_else(|| folder.join("trace.json"));
    let written = write_timeline(&output, &recordings).with_context(|| format!("cannot write {output:?}"));
    if written.is_ok() {
        text += &format!("Open {output:?} at ui.perfetto.dev for the timeline.\n");
    }
    crate::print(io::stdout(), &text).context("cannot write to standard output")?;
    written.map(|()| ExitCode::SUCCESS)
}

fn is_trace(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == EXTENSION)
}

fn write_timeline(path: &Path, recordings: &[Recording]) -> Result<()> {
    ensure!(!is_trace(path), "that is the name of a rank's trace");
    Ok(timeline::write(BufWriter::new(File::create(path)?), recordings)?)
}

/// By communicator, the oldest first, and then by rank. A file that cannot be read is reported and left out.
fn read_all(sources: &[PathBuf]) -> Result<Vec<Recording>> {
    let mut paths = Vec::new();
    for source in sources {
        let context = || format!("cannot read {source:?}");
        if fs::metadata(source).with_context(context)?.is_dir() {
            for entry in fs::read_dir(source).with_context(context)? {
                paths.extend(Some(entry.with_context(context)?.path()).filter(|path| is_trace(path)));
            }
        } else {
            paths.push(source.clone());
        }
    }
    ensure!(
        !paths.is_empty(),
        "{:?} has no .{EXTENSION} file; run the job with OXCCL_TRACE set to it",
        sources[0]
    );
    paths.sort();
    let read = |path: &PathBuf| {
        read(path).inspect_err(|error| say(format_args!("{path:?} is left out: {error}"))).ok()
    };
    let mut recordings: Vec<_> = paths.iter().filter_map(read).collect();
    ensure!(!recordings.is_empty(), "no trace could be read");

    recordings.sort_by_key(|recording| (recording.communicator, recording.size, recording.rank));
    recordings.dedup_by_key(|recording| (recording.communicator, recording.rank));
    let mut communicators: Vec<_> = recordings.chunk_by(|a, b| a.communicator == b.communicator).collect();
    communicators.sort_by_key(|ranks| ranks.iter().filter_map(|rank| Some(rank.calls.first()?.start)).min());
    let order: Vec<_> = communicators.iter().map(|ranks| ranks[0].communicator).collect();
    recordings.sort_by_cached_key(|recording| order.iter().position(|&each| each == recording.communicator));
    Ok(recordings)
}

fn read(path: &Path) -> Result<Recording> {
    let metadata = fs::metadata(path)?;
    ensure!(metadata.is_file(), "it is not a file");
    ensure!(metadata.len() <= MAX_BYTES as u64, "a trace has at most {} GiB", MAX_BYTES >> 30);
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES as u64).read_to_end(&mut bytes)?;
    Ok(Recording::parse(&bytes)?)
}

/// A duration, with about three significant digits.
fn pretty(nanoseconds: i64) -> String {
    let units = [(1e9, "s"), (1e6, "ms"), (1e3, "us")];
    let value = nanoseconds as f64;
    let (scale, unit) = units.into_iter().find(|&(scale, _)| value.abs() >= scale).unwrap_or(units[2]);
    let decimals = if value.abs() >= 100.0 * scale { 0 } else { 1 };
    format!("{:.decimals$} {unit}", value / scale)
}
