//! Times a case and checks its result. Every rank does this together, and gets the same figures.

use std::time::Instant;

use oxccl::{Communicator, DeviceBuffer, Op, Result};
use serde::Serialize;

use super::Options;
use super::collective::Collective;
use super::plan::Case;
use super::trial::{Placement, Trial};

/// The fields are those of the JSON document.
#[derive(Serialize)]
pub struct Row {
    pub collective: &'static str,
    pub bytes: usize,
    pub count: usize,
    #[serde(rename = "type")]
    pub data_type: Option<&'static str>,
    pub op: Option<&'static str>,
    pub root: Option<usize>,
    pub out_of_place: Figures,
    pub in_place: Option<Figures>,
}

#[derive(Serialize)]
pub struct Figures {
    pub algorithm: Option<&'static str>,
    pub iterations: u64,
    pub time_us: f64,
    pub algbw_gb_per_s: f64,
    pub busbw_gb_per_s: f64,
    pub wrong: u64,
}

impl Row {
    pub fn figures(&self) -> impl Iterator<Item = &Figures> {
        [&self.out_of_place].into_iter().chain(&self.in_place)
    }
}

pub struct Meter<'a> {
    comm: &'a Communicator,
    options: &'a Options,
    memory: &'a mut [u8],
    twin: Option<&'a mut DeviceBuffer<u8>>,
    seed: u64,
}

impl<'a> Meter<'a> {
    pub fn new(
        comm: &'a Communicator,
        options: &'a Options,
        memory: &'a mut [u8],
        twin: Option<&'a mut DeviceBuffer<u8>>,
    ) -> Self {
        Self { comm, options, memory, twin, seed: 0 }
    }

    pub fn row(&mut self, case: Case) -> Result<Row> {
        let out_of_place = self.figures(case, Placement::OutOfPlace)?;
        let in_place = case.collective.works_in_place().then(|| self.figures(case, Placement::InPlace));
        Ok(Row {
            collective: case.collective.name(),
            bytes: case.bytes,
            count: case.count,
            data_type: (case.collective != Collective::Barrier).then(|| case.data_type.name()),
            op: case.fold.map(|fold| fold.name()),
            root: case.root,
            out_of_place,
            in_place: in_place.transpose()?,
        })
    }

    fn figures(&mut self, case: Case, placement: Placement) -> Result<Figures> {
        let mut trial = Trial::new(self.comm, self.memory, case, placement);
        trial.twin = self.twin.as_deref_mut();
        self.seed += 2;
        trial.fill(self.seed);
        trial.upload()?;
        trial.call(self.options.warmup)?;
        let (iterations, seconds) = time(self.comm, &mut trial, self.options)?;

        // Calls in place have fed on their own results, so the check needs a call of its own.
        trial.fill(self.seed + 1);
        trial.upload()?;
        trial.call(1)?;
        trial.download()?;
        let mut wrong = [trial.count_wrong()];
        self.comm.all_reduce(&mut wrong, Op::Sum)?;

        let seconds = seconds / iterations as f64;
        let algbw = case.bytes as f64 / seconds / 1e9;
        Ok(Figures {
            algorithm: trial.algorithm()?,
            iterations,
            time_us: seconds * 1e6,
            algbw_gb_per_s: algbw,
            busbw_gb_per_s: algbw * case.collective.bus_factor(self.comm.size()),
            // This rank's own count stands even if the sum is what went wrong.
            wrong: wrong[0].max(trial.count_wrong()),
        })
    }
}

/// A number of calls, and the seconds that the slowest rank took for them.
fn time(comm: &Communicator, trial: &mut Trial, options: &Options) -> Result<(u64, f64)> {
    let target = options.time.as_secs_f64();
    let mut calls = options.iters.map_or(3, u64::from);
    loop {
        comm.barrier()?;
        let start = Instant::now();
        trial.call(calls)?;
        let mut slowest = [start.elapsed().as_secs_f64().max(1e-9)];
        comm.all_reduce(&mut slowest, Op::Max)?;
        let [seconds] = slowest;
        if options.iters.is_some() || seconds >= target / 2.0 {
            return Ok((calls, seconds));
        }
        // A short run predicts badly, so no step goes far.
        calls = (calls as f64 * (target / seconds).min(100.0)) as u64;
    }
}
