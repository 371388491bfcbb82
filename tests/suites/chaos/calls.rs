//! Random calls, and what their buffers must hold after a success and after an error.

use fastrand::Rng;
use oxccl::{Batch, Communicator, Input, Op, Operation, Result, SharedBuffer};

/// Elements for each rank: in a flag, in a cell, in a slot, in several, and enough for the kernel to copy.
const COUNTS: [usize; 8] = [1, 1, 200, 200, 3000, 3000, 20_000, 90_000];

/// What a rank writes over its buffers as soon as a call has failed.
const SCRIBBLE: u32 = 0xdead_beef;

pub struct Buffers {
    pub input: SharedBuffer<u32>,
    output: Vec<u32>,
    /// How much of each the last call was given.
    used: usize,
}

impl Buffers {
    pub fn new(ranks: usize) -> Self {
        let most = ranks * COUNTS[COUNTS.len() - 1];
        Self { input: SharedBuffer::new(most).unwrap(), output: vec![0; most], used: 0 }
    }

    /// Makes the call that `rng` chooses, which must be in the same state on all ranks.
    pub fn call(&mut self, comm: &Communicator, rng: &mut Rng) -> Result<()> {
        let (rank, size, count) = (comm.rank(), comm.size(), COUNTS[rng.usize(..COUNTS.len())]);
        let (salt, root, op) = (rng.u32(..), rng.usize(..size), Op::Sum);
        let value = |rank: usize, at: usize| (salt ^ at as u32).wrapping_mul(2 * rank as u32 + 3);
        let sum = |at| (0..size).map(|rank| value(rank, at)).fold(0, u32::wrapping_add);
        let (all, previous) = (size * count, (rank + size - 1) % size);
        let (operation, sent, received, expected): (_, _, _, &dyn Fn(usize) -> u32) = match rng.u32(..6) {
            0 => (Operation::AllReduce { op }, all, all, &sum),
            1 => (Operation::ReduceScatter { op }, all, count, &|at| sum(rank * count + at)),
            2 => (Operation::AllGather, count, all, &|at| value(at / count, at % count)),
            3 => (Operation::AllToAll, all, all, &|at| value(at / count, rank * count + at % count)),
            4 => (Operation::Broadcast { root }, all, all, &|at| value(root, at)),
            _ => (Operation::Recv { from: previous }, all, all, &|at| value(previous, at)),
        };
        let (input, output) = (&mut self.input[..sent], &mut self.output[..received]);
        input.iter_mut().enumerate().for_each(|(at, element)| *element = value(rank, at));
        let outcome = match operation {
            Operation::Recv { .. } => {
                let mut batch = Batch::new();
                batch.add(comm, Operation::Send { to: (rank + 1) % size }, Input(&*input))?;
                batch.add(comm, operation, &mut *output)?;
                batch.run()
            }
            _ => comm.run(operation, (&*input, &mut *output)),
        };
        let is_intact = input.iter().enumerate().all(|(at, &element)| element == value(rank, at));
        assert!(is_intact, "{operation:?} has changed its input");
        if outcome.is_ok() {
            let wrong = output.iter().enumerate().position(|(at, &element)| element != expected(at));
            assert_eq!(wrong, None, "{operation:?} of {count} has succeeded with a wrong element");
        }
        self.used = all;
        outcome
    }

    /// After an error. A peer that reads this must not succeed.
    pub fn scribble(&mut self) {
        self.input[..self.used].fill(SCRIBBLE);
        self.output[..self.used].fill(SCRIBBLE);
    }

    pub fn assert_still_scribbled(&self) {
        let mut both = self.input[..self.used].iter().chain(&self.output[..self.used]);
        assert!(both.all(|&element| element == SCRIBBLE), "a buffer was written after its call had failed");
    }
}
