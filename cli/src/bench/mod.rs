//! `oxccl bench`: starts ranks that run this same command, or is one of them.
//!
//! Ranks talk only through the communicator, so any launcher can start them. Rank 0 does the output.

mod collective;
mod json;
mod limits;
mod measure;
mod memory;
mod options;
mod pattern;
mod plan;
mod probe;
mod sampler;
mod side_channel;
mod signal_latency;
mod table;
mod trial;

use std::collections::BTreeSet;
use std::process::ExitCode;
use std::time::Duration;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use oxccl::backend::MemoryKind;
use oxccl::{Communicator, DeviceBuffer, Launcher, Op, internal};

use crate::launch::{AS_RANK, Job};
use crate::{cores, say};
use json::{Destination, Setup};
use limits::Limits;
use measure::{Meter, Row};
use memory::Memory;
pub use options::Options;
use plan::Case;
use probe::Prober;
use sampler::Sampler;
use side_channel::SideChannel;
use table::Table;

/// How long each of the machine's limits is measured for, unless `--time` is less.
const PROBE_TIME: Duration = Duration::from_millis(3);

pub fn main(options: &Options) -> Result<ExitCode> {
    match (Launcher::detect()?, options.ranks.filter(|_| !options.as_rank)) {
        (None, ranks) => return start_ranks(options, ranks.unwrap_or_else(|| cpus().clamp(2, 8))),
        (Some(launcher), Some(_)) => {
            bail!("-n starts ranks, but this is already a rank ({launcher}); the number of calls is --iters")
        }
        (Some(_), None) => {}
    }
    let comm = Communicator::from_env()?;
    run_rank(&comm, options).with_context(|| format!("rank {}", comm.rank()))
}

fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn start_ranks(options: &Options, ranks: usize) -> Result<ExitCode> {
    let pin = !options.no_pin && ranks <= cpus();
    checked_plan(options, ranks, ranks, pin && wants_limits(options, ranks))?;
    let mut arguments = vec!["bench".into(), AS_RANK.into()];
    arguments.extend(env::args_os().skip(2));
    Job { program: &env::current_exe()?, arguments: &arguments, ranks, pin, keep_going: false }.run()
}

fn wants_limits(options: &Options, ranks: usize) -> bool {
    !options.no_limits && options.device.is_none() && ranks > 1
}

/// The cases, and the bytes that each rank needs for them.
fn checked_plan(
    options: &Options,
    ranks: usize,
    ranks_on_host: usize,
    has_limits: bool,
) -> Result<(Vec<Case>, usize)> {
    let cases = plan::cases(options, ranks)?;
    let bytes = cases.iter().map(trial::footprint).max().unwrap_or(0);
    // The limits need a third buffer, which peers can read.
    memory::check_room(bytes.saturating_add(if has_limits { bytes / 2 } else { 0 }), ranks_on_host)?;
    Ok((cases, bytes))
}

fn run_rank(comm: &Communicator, options: &Options) -> Result<ExitCode> {
    let (mut setup, has_cores) = gather_setup(comm, options)?;
    let has_limits = wants_limits(options, comm.size()) && has_cores && comm.transport().is_none();
    let (index_on_host, ranks_on_host) = local_rank_and_size(comm)?;
    let preparation =
        checked_plan(options, comm.size(), ranks_on_host, has_limits).and_then(|(cases, bytes)| {
            let json =
                options.json.as_deref().filter(|_| comm.rank() == 0).map(Destination::check).transpose()?;
            let device = options.device.as_ref().map(|choice| memory::open_device(choice, index_on_host));
            let device_buffer =
                device.transpose()?.map(|device| DeviceBuffer::new(&device, MemoryKind::Device, bytes));
            Ok((cases, bytes, json, device_buffer.transpose()?))
        });
    let Some((cases, bytes, json, mut device_buffer)) = agree(comm, preparation)? else {
        return Ok(ExitCode::FAILURE);
    };
    if let (Some(choice), Some(device_buffer)) = (&options.device, &device_buffer) {
        setup.device = Some(choice.backend);
        setup.backends.insert(choice.backend, device_buffer.device().name().into());
    }
    let mut memory = if options.windows { Memory::registered(comm, bytes) } else { Memory::ordinary(bytes) }?;
    let needs_side_channel = has_limits || options.per_call() && ranks_on_host == comm.size();
    let side_channel = if needs_side_channel {
        SideChannel::new(comm, if has_limits { bytes / 2 } else { 0 })?
    } else {
        None
    };
    let sampler = Sampler { comm, side_channel: side_channel.as_ref() };
    let prober = Prober::new(sampler, options.time.min(PROBE_TIME)).filter(|_| has_limits);
    setup.round_trip_us = prober.as_ref().map(Prober::round_trip).transpose()?.map(|seconds| seconds * 1e6);
    // SAFETY: half of a footprint holds its case.
    let limits = prober.map(|prober| unsafe { Limits::new(prober, comm.size()) });
    let meter = Meter::new(sampler, limits, options, memory.bytes(), device_buffer.as_mut());
    measure_all(comm, meter, &cases, &setup, json)
}

fn measure_all(
    comm: &Communicator,
    mut meter: Meter,
    cases: &[Case],
    setup: &Setup,
    json: Option<Destination>,
) -> Result<ExitCode> {
    if comm.rank() != 0 {
        for &case in cases {
            if !should_continue(comm, false)? {
                break;
            }
            meter.row(case)?;
        }
        // Only rank 0's status reports the result. If this rank failed, a launcher might kill rank 0 while it
        // writes.
        return Ok(ExitCode::SUCCESS);
    }
    let json_has_stdout = matches!(json, Some(Destination::Stdout));
    let mut table = Table::new(if json_has_stdout { Box::new(io::stderr()) } else { Box::new(io::stdout()) });
    table.start(setup)?;
    let mut rows = Vec::new();
    for &case in cases {
        if !should_continue(comm, table.is_read() || json.is_some())? {
            break;
        }
        table.show_progress(&case, rows.len(), cases.len());
        let row = meter.row(case)?;
        table.add(&row)?;
        rows.push(row);
    }
    conclude(table, json, setup, &rows).map(|()| ExitCode::SUCCESS)
}

/// Fails if a result was wrong, once all has been written.
fn conclude(mut table: Table, json: Option<Destination>, setup: &Setup, rows: &[Row]) -> Result<()> {
    let wrong = rows.iter().flat_map(Row::figures).map(|figures| figures.wrong).sum();
    let finished = table.finish(rows, wrong);
    json.map_or(Ok(()), |json| json.write(setup, rows, wrong)).and(finished)?;
    ensure!(wrong == 0, "{wrong} elements of the results were wrong");
    Ok(())
}

/// Whether rank 0 wants another row.
fn should_continue(comm: &Communicator, wanted: bool) -> Result<bool> {
    let mut wanted = [u8::from(wanted)];
    comm.broadcast(&mut wanted, 0)?;
    Ok(wanted != [0])
}

/// Gives `None` on all ranks if any has an error, which only the lowest of those reports.
fn agree<T>(comm: &Communicator, outcome: Result<T>) -> Result<Option<T>> {
    let mut lowest = [if outcome.is_ok() { u64::MAX } else { comm.rank() as u64 }];
    comm.all_reduce(&mut lowest, Op::Min)?;
    if let Err(error) = &outcome
        && lowest == [comm.rank() as u64]
    {
        say(error);
    }
    // No rank may exit, and have a launcher stop the others, before that is written.
    comm.barrier()?;
    Ok(outcome.ok().filter(|_| lowest == [u64::MAX]))
}

/// The set-up, and whether each rank is pinned to a CPU whose number no other has.
fn gather_setup(comm: &Communicator, options: &Options) -> Result<(Setup, bool)> {
    const SEVERAL: u64 = u64::MAX;
    let own = if let [cpu] = cores::in_pinning_order()?[..] { cpu as u64 } else { SEVERAL };
    let mut cpus = vec![own; comm.size()];
    comm.all_gather(&mut cpus)?;
    let pinned = !cpus.contains(&SEVERAL);
    let setup = Setup {
        version: oxccl::VERSION,
        ranks: comm.size(),
        pinned,
        windows: options.windows,
        device: None,
        method: if options.per_call() { "per-call" } else { "back-to-back" },
        late_us: options.late.map(|late| late.as_nanos() as f64 / 1e3),
        round_trip_us: None,
        backends: internal::backends(comm.settings())
            .into_iter()
            .map(|each| (each.name, each.detail))
            .collect(),
        settings: comm.settings().describe().into_iter().map(|each| (each.name, each.value)).collect(),
    };
    Ok((setup, pinned && BTreeSet::from_iter(cpus).len() == comm.size()))
}

/// This rank's index among those that share its kernel, and so its memory, and their number.
fn local_rank_and_size(comm: &Communicator) -> Result<(usize, usize)> {
    let mut own = fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    own.resize(36, 0);
    let mut all = own.repeat(comm.size());
    comm.all_gather(&mut all)?;
    let count = |ranks| all.chunks(own.len()).take(ranks).filter(|&id| id == own).count();
    Ok((count(comm.rank()), count(comm.size())))
}

#[cfg(test)]
mod tests {
    use super::measure::Figures;
    use super::*;

    #[test]
    fn a_wrong_result_fails_the_run_and_is_still_written() {
        let figures = |wrong| Some(Figures { wrong, ..Figures::default() });
        let row = Row { out_of_place: figures(0), in_place: figures(2), ..Row::default() };
        let setup = Setup::default();
        let folder = tempfile::tempdir().unwrap();
        let (text, json) = (folder.path().join("table"), folder.path().join("json"));
        let table = Table::new(Box::new(fs::File::create(&text).unwrap()));

        let error = conclude(table, Some(Destination::check(&json).unwrap()), &setup, &[row]).unwrap_err();
        assert_eq!(error.to_string(), "2 elements of the results were wrong");
        assert!(fs::read_to_string(text).unwrap().contains(": 2 FAILED"));
        assert!(fs::read_to_string(json).unwrap().contains("\n  \"wrong\": 2,"));
    }
}
