//! What an engine or the host does in one go, and the bytes that it touches.

use std::ops::Range;

use oxccl_backend::{Conversion, DataType, Partial, Queue, ReduceOp, Reduction, Result, Reuse};
use oxccl_cpu::Cpu;

use super::kernels::Pass;
use super::{Engine, Location};

pub enum Step {
    Transfer { transfer: Transfer, from: Location, to: Location },
    Launch(Pass),
    OnHost(HostStep),
}

impl Step {
    /// `None` is the host.
    pub fn engine(&self) -> Option<Engine> {
        match *self {
            Self::Transfer { from, .. } if from.is_on_host() => Some(Engine::Upload),
            Self::Transfer { to, .. } if to.is_on_host() => Some(Engine::Download),
            Self::Transfer { .. } | Self::Launch(_) => Some(Engine::Compute),
            Self::OnHost(_) => None,
        }
    }

    /// Whether it cannot even be submitted until a command that it conflicts with has finished.
    ///
    /// A driver may read host memory at submission, whatever the copy was told to wait for. NVIDIA's OpenCL
    /// does the whole copy at submission if both ends turn out to be on the host.
    pub fn waits_on_host_for(&self, earlier: &Footprint) -> bool {
        match *self {
            Self::Launch(_) | Self::Transfer { from: Location::Device, .. } => false,
            Self::Transfer { transfer, to: Location::Device, .. } => {
                overlap(&range(transfer.source, transfer.bytes), &earlier.write)
            }
            Self::Transfer { .. } | Self::OnHost(_) => true,
        }
    }
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub source: *const u8,
    pub destination: *mut u8,
    pub bytes: usize,
}

pub enum HostStep {
    Copy(Transfer),
    Convert { conversion: Conversion, read: usize, written: usize },
    Reduce(HostReduction),
}

pub struct HostReduction {
    pub data_type: DataType,
    pub op: ReduceOp,
    pub sources: Vec<*const u8>,
    pub scales: Vec<u64>,
    pub destination: *mut u8,
    pub count: usize,
}

impl HostStep {
    /// # Safety
    /// The memory is valid, and nothing else touches it.
    pub unsafe fn run(&self, cpu: &Cpu) -> Result<()> {
        let reuse = Reuse::Soon;
        // SAFETY: the caller vouches for the memory.
        unsafe {
            match *self {
                Self::Copy(Transfer { source, destination, bytes }) => {
                    cpu.copy(source, destination, bytes, reuse)
                }
                Self::Convert { ref conversion, .. } => cpu.convert(conversion),
                Self::Reduce(HostReduction {
                    data_type,
                    op,
                    ref sources,
                    ref scales,
                    destination,
                    count,
                }) => cpu.reduce(&Reduction { data_type, op, sources, scales, destination, count, reuse }),
            }
        }
    }
}

/// The bytes that a step reads and writes.
#[derive(Default)]
pub struct Footprint {
    reads: [Range<usize>; Pass::MAX_SOURCES],
    write: Range<usize>,
}

fn range(start: *const u8, bytes: usize) -> Range<usize> {
    start.addr()..start.addr() + bytes
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Footprint {
    pub fn of(step: &Step) -> Self {
        match *step {
            Step::Transfer { transfer, .. } | Step::OnHost(HostStep::Copy(transfer)) => {
                Self::new(&[transfer.source], transfer.bytes, range(transfer.destination, transfer.bytes))
            }
            Step::OnHost(HostStep::Convert { conversion, read, written }) => {
                Self::new(&[conversion.source], read, range(conversion.destination, written))
            }
            Step::OnHost(HostStep::Reduce(ref reduction)) => {
                let bytes = reduction.count * reduction.data_type.size();
                Self::new(&reduction.sources, bytes, range(reduction.destination, bytes))
            }
            Step::Launch(ref pass) => {
                let bytes = pass.count * pass.data_type.size();
                let growth = Partial::of(pass.data_type, pass.op).growth;
                let length = |holds_partials| if holds_partials { bytes * growth } else { bytes };
                let write = range(pass.destination, length(pass.writes_partials));
                let mut footprint = Self::new(&pass.sources[..pass.source_count], bytes, write);
                footprint.reads[0] = range(pass.sources[0], length(pass.reads_partials));
                footprint
            }
        }
    }

    fn new(sources: &[*const u8], bytes: usize, write: Range<usize>) -> Self {
        let mut footprint = Self { write, ..Self::default() };
        if sources.len() > footprint.reads.len() {
            // Too many to list, so it counts as reading everything.
            footprint.reads[0] = 0..usize::MAX;
        } else {
            for (read, &source) in footprint.reads.iter_mut().zip(sources) {
                *read = range(source, bytes);
            }
        }
        footprint
    }

    /// Whether the order of the two steps matters.
    pub fn conflicts_with(&self, other: &Self) -> bool {
        overlap(&self.write, &other.write)
            || self.reads.iter().any(|read| overlap(read, &other.write))
            || other.reads.iter().any(|read| overlap(read, &self.write))
    }
}
