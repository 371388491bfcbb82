//! One rank's part in a case: its buffers, its call, and the check of its result.

use std::ops::Range;
use std::sync::Arc;

use oxccl::{
    Batch, Buffers, Communicator, Compression, DeviceBuffer, Input, Operation, RawBuffers, Result, Untyped,
};

use super::collective::{Collective, Content};
use super::memory::PAGE;
use super::pattern::Pattern;
use super::plan::Case;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    OutOfPlace,
    InPlace,
}

pub struct Trial<'a> {
    comm: &'a Communicator,
    case: Case,
    placement: Placement,
    pattern: Pattern,
    operation: Operation<'static>,
    memory: &'a mut [u8],
    /// If there is one, calls use it, and `memory` is only the host's copy.
    pub device_buffer: Option<&'a mut DeviceBuffer<u8>>,
    input: Side,
    output: Side,
    input_tiles: Vec<(Range<usize>, Vec<u8>)>,
}

/// A shorter input is exact, on any number of hosts.
const SHORTEST_COMPRESSED: usize = 32 << 10;

/// The input or the output.
struct Side {
    bytes: Range<usize>,
    blocks: Vec<Content>,
}

/// The bytes that a trial of `case` needs. It saturates.
pub fn footprint(case: &Case) -> usize {
    case.bytes.checked_next_multiple_of(PAGE).map_or(usize::MAX, |half| half.saturating_mul(2))
}

impl<'a> Trial<'a> {
    pub fn new(comm: &'a Communicator, memory: &'a mut [u8], case: Case, placement: Placement) -> Self {
        let (rank, ranks, root) = (comm.rank(), comm.size(), case.root.unwrap_or(0));
        let pattern = Pattern { data_type: case.data_type, op: case.op, ranks, seed: 0 };
        let op = pattern.op(rank);
        let operation = match case.collective {
            Collective::AllReduce => Operation::AllReduce { op },
            Collective::Reduce => Operation::Reduce { op, root },
            Collective::ReduceScatter => Operation::ReduceScatter { op },
            Collective::AllGather => Operation::AllGather,
            Collective::Broadcast => Operation::Broadcast { root },
            Collective::Gather => Operation::Gather { root },
            Collective::Scatter => Operation::Scatter { root },
            Collective::AllToAll => Operation::AllToAll,
            Collective::SendRecv => Operation::Send { to: (rank + 1) % ranks },
            Collective::Barrier => Operation::Barrier,
        };

        let block = case.count * case.data_type.size();
        let (input, output) =
            (case.collective.input(rank, root, ranks), case.collective.output(rank, root, ranks));
        let (input_start, output_start) = match (placement, input.len(), output.len()) {
            (Placement::OutOfPlace, ..) => (0, footprint(&case) / 2),
            (Placement::InPlace, 1, 2..) => (rank * block, 0),
            (Placement::InPlace, 2.., 1) => (0, rank * block),
            (Placement::InPlace, ..) => (0, 0),
        };
        let side = |start, blocks: Vec<_>| Side { bytes: start..start + blocks.len() * block, blocks };
        let (input, output) = (side(input_start, input), side(output_start, output));
        Self {
            comm,
            case,
            placement,
            pattern,
            operation,
            memory,
            device_buffer: None,
            input,
            output,
            input_tiles: Vec::new(),
        }
    }

    /// Writes inputs that depend on `seed`, and an output in which every element is wrong.
    pub fn fill(&mut self, seed: u64) {
        self.pattern.seed = seed;
        for (bytes, mut tile) in self.output.tiles(&self.pattern, self.case.count) {
            tile.iter_mut().for_each(|byte| *byte = !*byte);
            repeat(&tile, &mut self.memory[bytes]);
        }
        self.input_tiles = self.input.tiles(&self.pattern, self.case.count).collect();
        self.write_input();
    }

    /// Writes the same input again, so that it is in the caches where an application would have left it.
    pub fn rewrite_input(&mut self) -> Result<()> {
        self.write_input();
        let bytes = self.input.bytes.clone();
        self.device_buffer
            .as_mut()
            .map_or(Ok(()), |device_buffer| device_buffer.write(bytes.start, &self.memory[bytes]))
    }

    fn write_input(&mut self) {
        for (bytes, tile) in &self.input_tiles {
            repeat(tile, &mut self.memory[bytes.clone()]);
        }
    }

    pub fn upload(&mut self) -> Result<()> {
        let Some(device_buffer) = &mut self.device_buffer else { return Ok(()) };
        [&self.input, &self.output]
            .iter()
            .try_for_each(|side| device_buffer.write(side.bytes.start, &self.memory[side.bytes.clone()]))
    }

    pub fn download(&mut self) -> Result<()> {
        let bytes = self.output.bytes.clone();
        self.device_buffer
            .as_ref()
            .map_or(Ok(()), |device_buffer| device_buffer.read(bytes.start, &mut self.memory[bytes]))
    }

    /// The elements of the output that differ in any bit from what one call after `fill` must give, or by more than
    /// compression explains.
    pub fn count_wrong(&self) -> u64 {
        let width = self.case.data_type.size();
        let is_exact = self.comm.is_on_one_host() || self.input.bytes.len() < SHORTEST_COMPRESSED;
        let compression = if is_exact { Compression::Off } else { self.comm.settings().compression() };
        let is_wrong =
            |&(got, want): &(&[u8], &[u8])| got != want && !self.pattern.is_close(compression, got, want);
        let mut wrong = 0;
        for (bytes, tile) in self.output.tiles(&self.pattern, self.case.count) {
            for chunk in self.memory[bytes].chunks(tile.len()).filter(|chunk| !tile.starts_with(chunk)) {
                wrong += chunk.chunks(width).zip(tile.chunks(width)).filter(is_wrong).count();
            }
        }
        wrong as u64
    }

    pub fn call(&mut self, times: u64) -> Result<()> {
        let (comm, operation) = (self.comm, self.operation);
        if let Some(device_buffer) = &self.device_buffer {
            let [input, output] = [&self.input, &self.output].map(|side| match side.bytes.is_empty() {
                true => std::ptr::null_mut(),
                false => device_buffer.as_raw().wrapping_add(side.bytes.start),
            });
            // SAFETY: the device buffer is as long as `memory`, and is borrowed until the calls have
            // returned.
            let buffers = unsafe { RawBuffers::new(input, output, self.case.count, self.case.data_type) };
            let buffers = buffers.on(Arc::clone(device_buffer.device()));
            return (0..times).try_for_each(|_| match operation {
                Operation::Send { .. } => shift(comm, operation, buffers.clone(), buffers.clone()),
                _ => comm.run(operation, buffers.clone()),
            });
        }
        if self.placement == Placement::InPlace {
            let Untyped(buffer, data_type) = self.single_buffer();
            return (0..times).try_for_each(|_| comm.run(operation, Untyped(&mut *buffer, data_type)));
        }
        let (input, mut output) = self.two_buffers();
        let Operation::Send { .. } = operation else {
            return (0..times).try_for_each(|_| comm.run(operation, (input, &mut output)));
        };
        (0..times).try_for_each(|_| shift(comm, operation, Input(input), &mut output))
    }

    pub fn algorithm(&mut self) -> Result<Option<&'static str>> {
        let (comm, operation) = (self.comm, self.operation);
        match self.placement {
            // It depends on whether the ranks can map each other's memory.
            _ if self.device_buffer.is_some() => Ok(None),
            Placement::InPlace => comm.algorithm(operation, self.single_buffer()),
            Placement::OutOfPlace => comm.algorithm(operation, self.two_buffers()),
        }
    }

    fn single_buffer(&mut self) -> Untyped<&mut [u8]> {
        Untyped(&mut self.memory[..self.input.bytes.end.max(self.output.bytes.end)], self.case.data_type)
    }

    fn two_buffers(&mut self) -> (Untyped<&[u8]>, Untyped<&mut [u8]>) {
        let (input, output) = self.memory[..self.output.bytes.end].split_at_mut(self.output.bytes.start);
        (Untyped(&input[self.input.bytes.clone()], self.case.data_type), Untyped(output, self.case.data_type))
    }
}

/// Short copies leave the memory in the cache, as an application's own stores would.
pub fn repeat(tile: &[u8], memory: &mut [u8]) {
    for chunk in memory.chunks_mut(tile.len()) {
        chunk.copy_from_slice(&tile[..chunk.len()]);
    }
}

/// Sends to the next rank, and receives from the one before.
fn shift(comm: &Communicator, send: Operation<'_>, input: impl Buffers, output: impl Buffers) -> Result<()> {
    let mut batch = Batch::new();
    batch.add(comm, send, input)?;
    batch.add(comm, Operation::Recv { from: (comm.rank() + comm.size() - 1) % comm.size() }, output)?;
    batch.run()
}

impl Side {
    /// Where each block lies, and the bytes that repeat through it. Empty blocks are left out.
    fn tiles(&self, pattern: &Pattern, count: usize) -> impl Iterator<Item = (Range<usize>, Vec<u8>)> {
        let length = count * pattern.data_type.size();
        let starts = self.bytes.clone().step_by(length.max(1));
        starts
            .zip(&self.blocks)
            .map(move |(start, &content)| (start..start + length, pattern.tile(content, count)))
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use oxccl::backend::ReduceOp;
    use oxccl::{DataType, Op};

    use super::super::pattern::PERIOD;
    use super::*;

    const RANKS: usize = 3;
    const COUNT: usize = 2 * PERIOD + 5;

    fn on_each_rank(collective: Collective, placement: Placement, test: impl Fn(&mut Trial) + Sync) {
        let case = Case {
            collective,
            data_type: DataType::F32,
            op: collective.reduces().then_some(ReduceOp::Sum),
            root: collective.has_root().then_some(1),
            count: COUNT,
            bytes: 4 * COUNT * collective.blocks(RANKS),
        };
        thread::scope(|scope| {
            for comm in Communicator::local(RANKS).unwrap() {
                let test = &test;
                scope.spawn(move || {
                    test(&mut Trial::new(&comm, &mut vec![0; footprint(&case)], case, placement))
                });
            }
        });
    }

    #[test]
    fn a_call_that_does_nothing_is_wrong_in_every_element() {
        for &collective in Collective::ALL {
            on_each_rank(collective, Placement::OutOfPlace, |trial| {
                trial.fill(1);
                assert_eq!(trial.count_wrong() as usize, trial.output.blocks.len() * COUNT, "{collective:?}");
            });
        }
    }

    #[test]
    fn a_rewritten_input_undoes_a_call_in_place() {
        on_each_rank(Collective::AllReduce, Placement::InPlace, |trial| {
            trial.fill(1);
            trial.call(1).unwrap();
            trial.rewrite_input().unwrap();
            trial.call(1).unwrap();
            assert_eq!(trial.count_wrong(), 0);
        });
    }

    #[test]
    fn one_wrong_bit_is_one_wrong_element() {
        for placement in [Placement::OutOfPlace, Placement::InPlace] {
            for collective in [Collective::AllReduce, Collective::ReduceScatter, Collective::AllToAll] {
                on_each_rank(collective, placement, |trial| {
                    trial.fill(1);
                    trial.call(1).unwrap();
                    assert_eq!(trial.count_wrong(), 0);
                    trial.memory[trial.output.bytes.start] ^= 1;
                    assert_eq!(trial.count_wrong(), 1);
                    trial.memory[trial.output.bytes.end - 1] ^= 0x80;
                    assert_eq!(trial.count_wrong(), 2);
                });
            }
        }
    }

    #[test]
    fn compression_excuses_only_an_error_within_its_bound() {
        let sum = Pattern { data_type: DataType::F32, op: Some(ReduceOp::Sum), ranks: 2, seed: 0 };
        let is_close = |pattern: Pattern, compression, got: f32| {
            pattern.is_close(compression, &got.to_le_bytes(), &3f32.to_le_bytes())
        };
        assert_eq!(
            [3.25, 3.26, f32::NAN].map(|got| is_close(sum, Compression::Int8, got)),
            [true, false, false]
        );
        assert!(!is_close(sum, Compression::Off, 3.01) && !is_close(sum, Compression::Bf16, 3.01));
        assert!(!is_close(Pattern { op: Some(ReduceOp::Max), ..sum }, Compression::Int8, 3.01));
    }

    #[test]
    fn another_op_stale_data_and_misplaced_data_are_wrong() {
        let mistakes: [fn(&mut Trial); 3] = [
            |trial| {
                trial.operation = Operation::AllReduce { op: Op::Max };
                trial.fill(1);
                trial.call(1).unwrap();
            },
            |trial| trial.pattern.seed = 2,
            |trial| trial.memory[trial.output.bytes.clone()].rotate_left(4096),
        ];
        for mistake in mistakes {
            on_each_rank(Collective::AllReduce, Placement::InPlace, |trial| {
                trial.fill(1);
                trial.call(1).unwrap();
                mistake(trial);
                assert!(trial.count_wrong() as usize > COUNT / 2);
            });
        }
    }
}
