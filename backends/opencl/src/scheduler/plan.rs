//! Cuts jobs into steps.

use std::collections::VecDeque;

use oxccl_backend::{Conversion, Direction, MemoryKind, Partial, Result};

use super::bounce::Bounce;
use super::job::{Job, Operand, Task};
use super::kernels::{self, Pass, VECTOR_BYTES};
use super::step::{HostReduction, HostStep, Step, Transfer};
use super::{Arithmetic, Driver, Location};

/// Half of it holds a piece of 4 MiB for each of three sources and a destination.
const DEVICE_BOUNCE_BYTES: usize = 32 << 20;
const HOST_BOUNCE_BYTES: usize = 4 << 20;

/// The most that the host touches in one step, which holds up the thread that polls.
const HOST_STEP_BYTES: usize = 2 << 20;

/// The most in one copy that leaves the device, since a driver may block on memory that is not pinned.
const TRANSFER_BYTES: usize = 16 << 20;

/// Below this, another launch costs more than narrow accesses do.
const WORTH_ALIGNING_BYTES: usize = 2 << 20;

pub struct Planner {
    arithmetic: Arithmetic,
    on_device: Bounce,
    /// Only for a device that leaves some arithmetic to the host.
    on_host: Option<Bounce>,
    /// The addresses of the current piece's sources.
    sources: Vec<*const u8>,
}

impl Planner {
    pub fn new(driver: &dyn Driver, arithmetic: Arithmetic) -> Result<Self> {
        let on_device = Bounce::new(driver, MemoryKind::Device, DEVICE_BOUNCE_BYTES)?;
        let on_host = if arithmetic == Arithmetic::EXACT {
            None
        } else {
            Some(Bounce::new(driver, MemoryKind::Host, HOST_BOUNCE_BYTES)?)
        };
        Ok(Self { arithmetic, on_device, on_host, sources: Vec::new() })
    }

    /// Takes the next piece off `job`, and appends its steps.
    pub fn plan(&mut self, job: &mut Job, steps: &mut VecDeque<Step>) {
        let bytes =
            if job.task == Task::Copy { plan_copy(job, steps) } else { self.plan_reduction(job, steps) };
        job.skip(bytes);
    }

    fn plan_reduction(&mut self, job: &Job, steps: &mut VecDeque<Step>) -> usize {
        let is_exact = kernels::are_exact(self.arithmetic, job.data_type, job.op);
        let uses_host = !is_exact || job.operands().all(|operand| operand.location.is_on_host());
        let (bounce, bounce_location) = match &mut self.on_host {
            Some(on_host) if uses_host => (on_host, Location::Pinned),
            _ => (&mut self.on_device, Location::Device),
        };
        let is_reached = if uses_host { Location::is_on_host } else { Location::kernels_reach };

        let (mut slots, mut lengths) = (0, 0);
        for operand in job.operands() {
            slots += if is_reached(operand.location) { 0 } else { operand.growth };
            lengths += operand.growth;
        }
        let is_chained = !uses_host && job.sources.len() > Pass::MAX_SOURCES;
        let partial_slots = if is_chained { Partial::of(job.data_type, job.op).growth } else { 0 };
        let most = if uses_host {
            1 << (HOST_STEP_BYTES / lengths).ilog2()
        } else {
            unaligned_head(job).unwrap_or(Pass::MAX_BYTES)
        };
        let bytes = bounce.reserve(slots + partial_slots, job.bytes().min(most));

        let mut bounce_slot = |operand: &Operand| {
            let address = bounce.take(bytes * operand.growth);
            Operand { address, location: bounce_location, ..*operand }
        };
        self.sources.clear();
        for source in &job.sources {
            if is_reached(source.location) {
                self.sources.push(source.address);
            } else {
                let slot = bounce_slot(source);
                steps.push_back(transfer(source, &slot, bytes * source.growth));
                self.sources.push(slot.address);
            }
        }
        let result_slot = (!is_reached(job.destination.location)).then(|| bounce_slot(&job.destination));
        let destination = result_slot.unwrap_or(job.destination).address;
        let piece = Piece { job, sources: &self.sources, destination, bytes };
        if uses_host {
            steps.push_back(Step::OnHost(piece.on_host()));
        } else {
            piece.launch(bounce.take(bytes * partial_slots), steps);
        }
        if let Some(slot) = result_slot {
            steps.push_back(transfer(&slot, &job.destination, bytes * slot.growth));
        }
        bytes
    }
}

/// The length of a long job's unaligned head, if all of its buffers are aligned after that.
fn unaligned_head(job: &Job) -> Option<usize> {
    let is_aligned_after = |&bytes: &usize| {
        let mut in_reach = job.operands().filter(|operand| operand.location.kernels_reach());
        in_reach.all(|operand| (operand.address.addr() + bytes * operand.growth).is_multiple_of(VECTOR_BYTES))
    };
    if job.bytes() < WORTH_ALIGNING_BYTES {
        return None;
    }
    (0..VECTOR_BYTES).step_by(job.data_type.size()).find(is_aligned_after).filter(|&bytes| bytes > 0)
}

fn plan_copy(job: &Job, steps: &mut VecDeque<Step>) -> usize {
    let (source, destination) = (&job.sources[0], &job.destination);
    let bytes = job.bytes().min(match (source.location, destination.location) {
        (Location::Device, Location::Device) => usize::MAX,
        (from, to) if from.is_on_host() && to.is_on_host() => HOST_STEP_BYTES / 2,
        _ => TRANSFER_BYTES,
    });
    steps.push_back(transfer(source, destination, bytes));
    bytes
}

fn transfer(source: &Operand, destination: &Operand, bytes: usize) -> Step {
    let transfer = Transfer { source: source.address, destination: destination.address, bytes };
    let (from, to) = (source.location, destination.location);
    if from.is_on_host() && to.is_on_host() {
        Step::OnHost(HostStep::Copy(transfer))
    } else {
        Step::Transfer { transfer, from, to }
    }
}

/// The first `bytes` of a job's elements, at addresses that the kernel or the host that reduces them can
/// access.
struct Piece<'a> {
    job: &'a Job,
    sources: &'a [*const u8],
    destination: *mut u8,
    bytes: usize,
}

impl Piece<'_> {
    fn on_host(&self) -> HostStep {
        let Self { job, sources, destination, bytes } = *self;
        let (data_type, op, count) = (job.data_type, job.op, bytes / job.data_type.size());
        if let Task::Convert(direction) = job.task {
            return HostStep::Convert {
                conversion: Conversion { data_type, op, direction, source: sources[0], destination, count },
                read: bytes * job.sources[0].growth,
                written: bytes * job.destination.growth,
            };
        }
        let scales = job.sources.iter().map(|source| source.scale).collect();
        HostStep::Reduce(HostReduction {
            data_type,
            op,
            sources: sources.to_vec(),
            scales,
            destination,
            count,
        })
    }

    /// Appends the launches. If one cannot take all the sources, they pass `partials` along.
    fn launch(&self, partials: *mut u8, steps: &mut VecDeque<Step>) {
        let Self { job, sources, destination, bytes } = *self;
        let (reads_partials, writes_partials, ranks) = match job.task {
            Task::Convert(Direction::Widen { .. }) => (false, true, 1),
            Task::Convert(Direction::Narrow { ranks }) => (true, false, ranks),
            _ => (false, false, sources.len()),
        };
        let mut pass = Pass {
            data_type: job.data_type,
            op: job.op,
            sources: [partials; _],
            scales: [0; _],
            source_count: 0,
            destination: partials,
            count: bytes / job.data_type.size(),
            divisor: 1,
            reads_partials,
            writes_partials: true,
        };
        for (&address, source) in sources.iter().zip(&job.sources) {
            if pass.source_count == Pass::MAX_SOURCES {
                steps.push_back(Step::Launch(pass));
                pass = Pass { sources: [partials; _], source_count: 1, reads_partials: true, ..pass };
            }
            pass.sources[pass.source_count] = address;
            pass.scales[pass.source_count] = source.scale;
            pass.source_count += 1;
        }
        let divisor = if job.op.is_average() { ranks } else { 1 };
        steps.push_back(Step::Launch(Pass { destination, divisor, writes_partials, ..pass }));
    }
}
