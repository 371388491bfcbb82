//! Submitted copies, reductions and conversions, and how much of each is left.

use oxccl_backend::{Conversion, DataType, Direction, Partial, ReduceOp, Reduction};

use super::{Driver, Location};

/// A buffer of a job.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub address: *mut u8,
    pub location: Location,
    /// How many times longer it is than a buffer of elements.
    pub growth: usize,
    pub scale: u64,
}

impl Operand {
    fn new(driver: &dyn Driver, address: *const u8, growth: usize, scale: u64) -> Self {
        Self { address: address.cast_mut(), location: driver.location_of(address), growth, scale }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Copy,
    Reduce,
    Convert(Direction),
}

/// What is left of a copy, a reduction or a conversion.
#[derive(Debug)]
pub struct Job {
    pub task: Task,
    pub data_type: DataType,
    pub op: ReduceOp,
    pub sources: Vec<Operand>,
    pub destination: Operand,
    pub count: usize,
}

impl Job {
    /// The most sources. More would leave each too little bounce memory.
    pub const MAX_SOURCES: usize = 256;

    /// A copy. As in the other constructors, `list` is an empty vector to reuse for the sources.
    pub fn copy(
        driver: &dyn Driver,
        (source, destination): (*const u8, *mut u8),
        bytes: usize,
        mut list: Vec<Operand>,
    ) -> Self {
        list.push(Operand::new(driver, source, 1, 0));
        let destination = Operand::new(driver, destination, 1, 0);
        let (data_type, op) = (DataType::U8, ReduceOp::Sum);
        Self::new(Task::Copy, (data_type, op), list, destination, bytes)
    }

    pub fn reduce(driver: &dyn Driver, reduction: &Reduction<'_>, mut list: Vec<Operand>) -> Self {
        let Reduction { data_type, op, sources, scales, destination, count, .. } = *reduction;
        for (index, &source) in sources.iter().enumerate() {
            let scale = if op == ReduceOp::PreMulSum { scales[index] } else { 0 };
            list.push(Operand::new(driver, source, 1, scale));
        }
        let destination = Operand::new(driver, destination, 1, 0);
        Self::new(Task::Reduce, (data_type, op), list, destination, count)
    }

    pub fn convert(driver: &dyn Driver, conversion: &Conversion, mut list: Vec<Operand>) -> Self {
        let Conversion { data_type, op, direction, source, destination, count } = *conversion;
        let growth = Partial::of(data_type, op).growth;
        let (from, to, scale) = match direction {
            Direction::Widen { scale } => (1, growth, scale),
            Direction::Narrow { .. } => (growth, 1, 0),
        };
        list.push(Operand::new(driver, source, from, scale));
        let destination = Operand::new(driver, destination, to, 0);
        Self::new(Task::Convert(direction), (data_type, op), list, destination, count)
    }

    fn new(
        task: Task,
        (data_type, op): (DataType, ReduceOp),
        sources: Vec<Operand>,
        destination: Operand,
        count: usize,
    ) -> Self {
        Self { task, data_type, op, sources, destination, count }
    }

    pub fn operands(&self) -> impl Iterator<Item = &Operand> {
        self.sources.iter().chain([&self.destination])
    }

    /// The length of a buffer of the elements that are left.
    pub fn bytes(&self) -> usize {
        self.count * self.data_type.size()
    }

    /// Moves past that many bytes of elements.
    pub fn skip(&mut self, bytes: usize) {
        for operand in self.sources.iter_mut().chain([&mut self.destination]) {
            operand.address = operand.address.wrapping_add(bytes * operand.growth);
        }
        self.count -= bytes / self.data_type.size();
    }
}
