//! `oxccl bench`: starts ranks that run this same command, or is one of them.
//!
//! Ranks talk only through the communicator, so any launcher can start them. Rank 0 does the output.

mod collective;
mod json;
mod measure;
mod memory;
mod options;
mod pattern;
mod plan;
mod table;
mod trial;

use std::process::ExitCode;
use std::{env, fs, io, thread};

use anyhow::{Context, Result, bail, ensure};
use oxccl::backend::MemoryKind;
use oxccl::{Communicator, DeviceBuffer, Launcher, Op};

use crate::launch::{AS_RANK, Job};
use crate::{cores, say};
use json::{Destination, Setup};
use measure::{Meter, Row};
use memory::Memory;
pub use options::Options;
use plan::Case;
use table::Table;

pub fn main(options: &Options) -> Result<ExitCode> {
    match (Launcher::detect()?, options.ranks.filter(|_| !options.as_rank)) {
        (None, ranks) => return start_ranks(options, ranks.unwrap_or_else(|| cpus().clamp(2, 8))),
        (Some(launcher), Some(_)) => {
            bail!("-n starts ranks, but this is already a rank ({launcher}); the number of calls is --iters")
        }
        (Some(_), None) => {}
    }
    let comm = Communicator::from_env()?;
    be_rank(&comm, options).with_context(|| format!("rank {}", comm.rank()))
}

fn cpus() -> usize {
    thread::available_parallelism().map_or(1, usize::from)
}

fn start_ranks(options: &Options, ranks: usize) -> Result<ExitCode> {
    checked_plan(options, ranks, ranks)?;
    let mut arguments = vec!["bench".into(), AS_RANK.into()];
    arguments.extend(env::args_os().skip(2));
    let pin = !options.no_pin && ranks <= cpus();
    Job { program: &env::current_exe()?, arguments: &arguments, ranks, pin, keep_going: false }.run()
}

/// The cases, and the bytes that each rank needs for them.
fn checked_plan(options: &Options, ranks: usize, ranks_on_host: usize) -> Result<(Vec<Case>, usize)> {
    let cases = plan::cases(options, ranks)?;
    let bytes = cases.iter().map(trial::footprint).max().unwrap_or(0);
    memory::check_room(bytes, ranks_on_host)?;
    Ok((cases, bytes))
}

fn be_rank(comm: &Communicator, options: &Options) -> Result<ExitCode> {
    let (mut setup, leads) = (survey(comm, options)?, comm.rank() == 0);
    let (index_on_host, ranks_on_host) = place_on_host(comm)?;
    let preparation = checked_plan(options, comm.size(), ranks_on_host).and_then(|(cases, bytes)| {
        let json = options.json.as_deref().filter(|_| leads).map(Destination::check).transpose()?;
        let device = options.device.as_ref().map(|choice| memory::open_device(choice, index_on_host));
        let twin = device.transpose()?.map(|device| DeviceBuffer::new(&device, MemoryKind::Device, bytes));
        Ok((cases, bytes, json, twin.transpose()?))
    });
    let Some((cases, bytes, json, mut twin)) = agree(comm, preparation)? else {
        return Ok(ExitCode::FAILURE);
    };
    if let (Some(choice), Some(twin)) = (&options.device, &twin) {
        setup.device = Some(choice.backend);
        setup.backends.insert(choice.backend, twin.device().name().into());
    }
    let mut memory = if options.windows { Memory::registered(comm, bytes) } else { Memory::ordinary(bytes) }?;
    let mut meter = Meter::new(comm, options, memory.bytes(), twin.as_mut());

    if !leads {
        for &case in &cases {
            if !go_on(comm, false)? {
                break;
            }
            meter.row(case)?;
        }
        // Rank 0 gives the verdict. Were this rank to fail, a launcher might stop it as it writes.
        return Ok(ExitCode::SUCCESS);
    }
    let json_has_stdout = matches!(json, Some(Destination::Stdout));
    let mut table = Table::new(if json_has_stdout { Box::new(io::stderr()) } else { Box::new(io::stdout()) });
    table.start(&setup)?;
    let mut rows = Vec::new();
    for &case in &cases {
        if !go_on(comm, table.is_read() || json.is_some())? {
            break;
        }
        table.show_progress(&case, rows.len(), cases.len());
        let row = meter.row(case)?;
        table.add(&row)?;
        rows.push(row);
    }
    conclude(table, json, &setup, &rows).map(|()| ExitCode::SUCCESS)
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
fn go_on(comm: &Communicator, wanted: bool) -> Result<bool> {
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

fn survey(comm: &Communicator, options: &Options) -> Result<Setup> {
    let mut pinned = [u8::from(cores::in_pinning_order()?.len() == 1)];
    comm.all_reduce(&mut pinned, Op::And)?;
    Ok(Setup {
        version: oxccl::VERSION,
        ranks: comm.size(),
        pinned: pinned == [1],
        windows: options.windows,
        device: None,
        backends: oxccl::backends(comm.settings()).into_iter().map(|each| (each.name, each.detail)).collect(),
        settings: comm.settings().describe().into_iter().map(|each| (each.name, each.value)).collect(),
    })
}

/// This rank's index among those that share its kernel, and so its memory, and their number.
fn place_on_host(comm: &Communicator) -> Result<(usize, usize)> {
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
        let figures = |wrong| Figures {
            algorithm: None,
            iterations: 1,
            time_us: 1.0,
            algbw_gb_per_s: 1.0,
            busbw_gb_per_s: 1.0,
            wrong,
        };
        let (out_of_place, in_place) = (figures(0), Some(figures(2)));
        let row = Row {
            collective: "",
            bytes: 8,
            count: 2,
            data_type: None,
            op: None,
            root: None,
            out_of_place,
            in_place,
        };
        let (backends, settings) = Default::default();
        let setup =
            Setup { version: "", ranks: 2, pinned: false, windows: false, device: None, backends, settings };
        let folder = tempfile::tempdir().unwrap();
        let (text, json) = (folder.path().join("table"), folder.path().join("json"));
        let table = Table::new(Box::new(fs::File::create(&text).unwrap()));

        let error = conclude(table, Some(Destination::check(&json).unwrap()), &setup, &[row]).unwrap_err();
        assert_eq!(error.to_string(), "2 elements of the results were wrong");
        assert!(fs::read_to_string(text).unwrap().contains(": 2 FAILED"));
        assert!(fs::read_to_string(json).unwrap().contains("\n  \"wrong\": 2,"));
    }
}
