//! Times a case and checks its result. Every rank does this together, and gets the same figures.

use std::time::{Duration, Instant};

use anyhow::Result;
use oxccl::{Communicator, DeviceBuffer, Op};
use serde::Serialize;

use super::Options;
use super::collective::Collective;
use super::limits::{Copies, Limits};
use super::plan::Case;
use super::sampler::{Budget, Sampler};
use super::trial::{Placement, Trial};

/// Fewer calls than this have no useful median.
const MIN_CALLS: u64 = 5;

/// The fields are those of the JSON document.
#[derive(Default, Serialize)]
pub struct Row {
    pub collective: &'static str,
    pub bytes: usize,
    pub count: usize,
    #[serde(rename = "type")]
    pub data_type: Option<&'static str>,
    pub op: Option<&'static str>,
    pub root: Option<usize>,
    pub out_of_place: Option<Figures>,
    pub in_place: Option<Figures>,
    pub copies: Option<Copies>,
}

#[derive(Default, Serialize)]
pub struct Figures {
    pub algorithm: Option<&'static str>,
    pub iterations: u64,
    pub time_us: f64,
    pub algbw_gb_per_s: f64,
    pub busbw_gb_per_s: f64,
    pub wrong: u64,
    pub limit_us: Option<f64>,
    pub share_of_limit: Option<f64>,
}

impl Row {
    pub fn figures(&self) -> impl Iterator<Item = &Figures> {
        self.out_of_place.iter().chain(&self.in_place)
    }
}

pub struct Meter<'a> {
    sampler: Sampler<'a>,
    limits: Option<Limits<'a>>,
    options: &'a Options,
    memory: &'a mut [u8],
    device_buffer: Option<&'a mut DeviceBuffer<u8>>,
    seed: u64,
}

impl<'a> Meter<'a> {
    pub fn new(
        sampler: Sampler<'a>,
        limits: Option<Limits<'a>>,
        options: &'a Options,
        memory: &'a mut [u8],
        device_buffer: Option<&'a mut DeviceBuffer<u8>>,
    ) -> Self {
        Self { sampler, limits, options, memory, device_buffer, seed: 0 }
    }

    pub fn row(&mut self, case: Case) -> Result<Row> {
        let has_in_place = case.collective.works_in_place() && !self.options.out_of_place;
        let has_out_of_place = !(has_in_place && self.options.in_place);
        let mut figures =
            |is_wanted: bool, placement| is_wanted.then(|| self.figures(case, placement)).transpose();
        let out_of_place = figures(has_out_of_place, Placement::OutOfPlace)?;
        let in_place = figures(has_in_place, Placement::InPlace)?;
        let copies = self.limits.as_mut().map(|limits| limits.copies(&case, self.memory));
        Ok(Row {
            collective: case.collective.name(),
            bytes: case.bytes,
            count: case.count,
            data_type: (case.collective != Collective::Barrier).then(|| case.data_type.name()),
            op: case.op.map(|op| op.name()),
            root: case.root,
            out_of_place,
            in_place,
            copies: copies.transpose()?.flatten(),
        })
    }

    fn figures(&mut self, case: Case, placement: Placement) -> Result<Figures> {
        let comm = self.sampler.comm;
        let limit =
            self.limits.as_mut().map(|limits| limits.least(&case, placement, self.memory)).transpose()?;
        let mut trial = Trial::new(comm, self.memory, case, placement);
        trial.device_buffer = self.device_buffer.as_deref_mut();
        self.seed += 2;
        trial.fill(self.seed);
        trial.upload()?;
        let (iterations, seconds) = match self.options.per_call() {
            true => time_each_call(self.sampler, &mut trial, self.options)?,
            false => time_back_to_back(comm, &mut trial, self.options)?,
        };

        // In-place calls have overwritten their inputs, so the check needs a call of its own.
        trial.fill(self.seed + 1);
        trial.upload()?;
        trial.call(1)?;
        trial.download()?;
        let mut wrong = [trial.count_wrong()];
        comm.all_reduce(&mut wrong, Op::Sum)?;

        let algbw = case.bytes as f64 / seconds / 1e9;
        Ok(Figures {
            algorithm: trial.algorithm()?,
            iterations,
            time_us: seconds * 1e6,
            algbw_gb_per_s: algbw,
            busbw_gb_per_s: algbw * case.collective.bus_factor(comm.size()),
            // Use this rank's own count too, in case the all-reduce of the counts is itself wrong.
            wrong: wrong[0].max(trial.count_wrong()),
            limit_us: limit.map(|limit| limit * 1e6),
            share_of_limit: limit.map(|limit| limit / seconds),
        })
    }
}

/// A number of calls, and the median of the seconds from the last rank's arrival to the last one's return.
fn time_each_call(sampler: Sampler, trial: &mut Trial, options: &Options) -> Result<(u64, f64)> {
    let (min_samples, time) =
        options.iters.map_or((MIN_CALLS, options.time), |calls| (calls.into(), Duration::ZERO));
    let (comm, delay) = (sampler.comm, options.late.unwrap_or_default());
    sampler.median(Budget { warmup: options.warmup, min_samples, time }, |call| {
        let is_late = !delay.is_zero() && call as usize % comm.size() == comm.rank();
        trial.rewrite_input()?;
        let start = sampler.start()?;
        // It computes rather than sleeps, or the time would include its waking.
        while is_late && start.elapsed() < delay {}
        trial.call(1)?;
        Ok(start.elapsed().saturating_sub(delay))
    })
}

/// A number of calls, and the seconds that the slowest rank took for one on average.
fn time_back_to_back(comm: &Communicator, trial: &mut Trial, options: &Options) -> Result<(u64, f64)> {
    trial.call(options.warmup)?;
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
            return Ok((calls, seconds / calls as f64));
        }
        // A short run predicts badly, so the count grows at most a hundredfold at a time.
        calls = (calls as f64 * (target / seconds).min(100.0)) as u64;
    }
}
