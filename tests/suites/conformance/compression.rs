//! Sums and averages that are compressed between hosts, held to what `docs/numerics.md` promises.

use std::hash::{DefaultHasher, Hash, Hasher};

use oxccl::half::{bf16, f16};
use oxccl::{Communicator, Compression, DataType, ErrorKind, Op, Operation, RawBuffers, Scalar};
use oxccl_tests::conformance::memory::{Memory, Side};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::UserStream;

const RANKS: usize = 5;
const ROOT: usize = 1;
/// Several chunks, where `OXCCL_CHUNK` is small. It fills no block.
const COUNT: usize = 150_001;
const SHARES: [usize; RANKS] = [40_001, 0, 70_000, 3, 39_997];

const FORMS: [(Compression, DataType); 4] = [
    (Compression::Bf16, DataType::F32),
    (Compression::Int8, DataType::F32),
    (Compression::Int8, DataType::Bf16),
    (Compression::Int8, DataType::F16),
];

fn bytes_of(data_type: DataType, values: &[f32]) -> Vec<u8> {
    match data_type {
        DataType::Bf16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
        DataType::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
        _ => bytemuck::cast_slice(values).into(),
    }
}

fn values_of(data_type: DataType, bytes: &[u8]) -> Vec<f32> {
    let halves = || bytes.as_chunks::<2>().0.iter().copied();
    match data_type {
        DataType::Bf16 => halves().map(|half| bf16::from_le_bytes(half).to_f32()).collect(),
        DataType::F16 => halves().map(|half| f16::from_le_bytes(half).to_f32()).collect(),
        _ => bytemuck::pod_collect_to_vec(bytes),
    }
}

/// Magnitudes differ a thousandfold from one stretch to the next. Some elements of each rank are not finite, and some
/// of those meet another rank's.
fn input_of(rank: usize, data_type: DataType) -> Vec<f32> {
    let mut rng = fastrand::Rng::with_seed(rank as u64);
    let value = |index: usize| match (index % 997, rank) {
        (0, 0) | (1, 1) | (2, 2..) | (5, 3) => f32::INFINITY,
        (0, 1) | (3, 4) => f32::NEG_INFINITY,
        (place, _) if place == 10 + rank => f32::NAN,
        _ => (rng.f32() - 0.5) * [0.5, 500.0][index / 640 % 2],
    };
    values_of(data_type, &bytes_of(data_type, &(0..COUNT).map(value).collect::<Vec<_>>()))
}

/// A rank's buffers, and the stream in which it makes its calls if it has one.
struct Caller {
    stream: Option<Box<dyn UserStream>>,
    memory: [Box<dyn Memory>; 2],
}

impl Caller {
    fn new(setup: &Setup, rank: usize) -> Self {
        let memory = [Side::Input, Side::Output].map(|side| (setup.memory)(rank, side)(4 * COUNT));
        Self { stream: memory[0].stream(), memory }
    }

    /// Gives `count` elements of the output, which if the call is in place start at that element of the input.
    fn call(
        &self,
        comm: &Communicator,
        operation: Operation<'_>,
        (data_type, input): (DataType, &[f32]),
        (count, in_place_at): (usize, Option<usize>),
    ) -> oxccl::Result<Vec<u8>> {
        let (memory, width) = (&self.memory[usize::from(in_place_at.is_none())], data_type.size());
        let offset = in_place_at.unwrap_or(0) * width;
        self.memory[0].write(0, &bytes_of(data_type, input));
        // SAFETY: both have room for the longest call, which has finished when this returns.
        let buffers = unsafe {
            RawBuffers::new(self.memory[0].address(), memory.address().add(offset), count, data_type)
        };
        match &self.stream {
            Some(stream) => {
                comm.enqueue_in(stream.stream(), operation, buffers).and_then(|()| stream.finish(comm))?
            }
            None => comm.run(operation, buffers)?,
        }
        Ok(memory.read(offset, count * width))
    }
}

/// Checks `result` against `terms`, and gives its worst error as a part of the bound.
fn worst_error(
    (compression, data_type): (Compression, DataType),
    passes: f64,
    terms: &[Vec<f64>],
    result: &[f32],
) -> f64 {
    let rounding = match data_type {
        DataType::Bf16 => 3.0 / 256.0,
        DataType::F16 => 3.0 / 2048.0,
        _ => RANKS as f64 / f64::from(1 << 24),
    };
    let (reach, part) = if compression == Compression::Int8 {
        (Compression::BLOCK, passes / 250.0)
    } else {
        (1, passes / 254.0)
    };
    let mut worst = 0.0;
    for (number, block) in result.chunks(reach).enumerate() {
        let greatest = |term: &Vec<f64>| {
            let finite = term[number * reach..][..block.len()].iter().filter(|value| value.is_finite());
            finite.fold(0.0, |most, value| value.abs().max(most))
        };
        let bound = terms.iter().map(greatest).sum::<f64>() * (part + rounding);
        for (index, &found) in (number * reach..).zip(block) {
            let (exact, found) = (terms.iter().map(|term| term[index]).sum::<f64>(), f64::from(found));
            let error =
                if found == exact || found.is_nan() && exact.is_nan() { 0.0 } else { (found - exact).abs() };
            assert!(
                error <= bound,
                "{compression} of {data_type}: element {index} is {found}, not {exact} ± {bound}"
            );
            worst = f64::max(worst, error / bound);
        }
    }
    worst
}

fn assert_same_on_all_ranks(comm: &Communicator, bytes: &[u8]) {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    let mut hashes = [0; RANKS];
    comm.all_gather((&[hasher.finish()], &mut hashes)).unwrap();
    assert_eq!(hashes, [hashes[0]; RANKS]);
}

pub fn compressed_results_keep_their_bound_and_are_the_same_on_every_rank(setup: &Setup) {
    // Only the setting can compress a pre-multiplied sum.
    setup.run(setup.job(RANKS).env("OXCCL_COMPRESSION", "INT8").env("OXCCL_CHUNK", "32K"), |rank| {
        let (caller, comm, own) = (Caller::new(setup, rank.index), rank.join(), rank.index);
        let _windows = caller.memory.each_ref().map(|memory| {
            let bytes = if memory.is_window() { 4 * COUNT } else { 0 };
            comm.register_on(None, memory.address(), bytes).unwrap()
        });
        let mut calls = 0;
        for form @ (compression, data_type) in FORMS {
            let inputs: Vec<_> = (0..RANKS).map(|rank| input_of(rank, data_type)).collect();
            let scaled = Scalar::from_bytes(data_type, &bytes_of(data_type, &[2.0])).unwrap();
            let ops = [
                (Op::CompressedSum(compression), 1.0),
                (Op::CompressedAverage(compression), 1.0 / RANKS as f64),
                (Op::PreMulSum(scaled), 2.0),
            ];
            for &(op, factor) in &ops[..if compression == Compression::Int8 { 3 } else { 2 }] {
                for (operation, start, count) in [
                    (Operation::AllReduce { op }, 0, COUNT),
                    (Operation::Reduce { op, root: ROOT }, 0, COUNT),
                    (Operation::ReduceScatter { op }, own * (COUNT / RANKS), COUNT / RANKS),
                    (
                        Operation::ReduceScatterV { op, counts: &SHARES },
                        SHARES[..own].iter().sum(),
                        SHARES[own],
                    ),
                ] {
                    calls += 1;
                    let output = (count, (calls % 3 == 0).then_some(start));
                    let bytes = caller.call(&comm, operation, (data_type, &inputs[own]), output).unwrap();
                    let passes = match operation {
                        Operation::AllReduce { .. } => {
                            assert_same_on_all_ranks(&comm, &bytes);
                            2.0
                        }
                        Operation::Reduce { .. } => 2.0,
                        _ => 1.0,
                    };
                    // One rank is enough to check a result that all have.
                    if passes == 1.0 || own == ROOT {
                        let term = |input: &Vec<f32>| {
                            input[start..][..count].iter().map(|&value| factor * f64::from(value)).collect()
                        };
                        let terms: Vec<_> = inputs.iter().map(term).collect();
                        let worst = worst_error(form, passes, &terms, &values_of(data_type, &bytes));
                        assert!(worst > 0.1 || count < 1000, "{operation:?} was not compressed: {worst}");
                    }
                }
            }
        }
        rank.meet();
    });
}

/// Integers of 12 bits, whose sums are exact in any order, but not once they have been compressed.
fn is_exact(caller: &Caller, comm: &Communicator, op: Op, count: usize) -> bool {
    let times = |factor: usize| (0..count).map(|index| (index % 4093 * factor) as f32).collect::<Vec<_>>();
    let sum = caller.call(comm, Operation::AllReduce { op }, (DataType::F32, &times(1)), (count, None));
    values_of(DataType::F32, &sum.unwrap()) == times(comm.size())
}

pub fn only_long_calls_that_ask_are_compressed(setup: &Setup) {
    let [off, int8] = [Compression::Off, Compression::Int8].map(Op::CompressedSum);
    setup.run(setup.job(2), |rank| {
        let (caller, comm) = (Caller::new(setup, rank.index), rank.join());
        let with = |names: &[(&str, &str)]| {
            let mut settings = comm.settings().clone();
            names.iter().for_each(|(name, value)| settings.set(name, value).unwrap());
            comm.split_with(Some(0), 0, &settings).unwrap().unwrap()
        };
        let compressing = with(&[("OXCCL_COMPRESSION", "bf16")]);
        let reproducible = with(&[("OXCCL_COMPRESSION", "bf16"), ("OXCCL_REPRODUCIBLE", "on")]);
        for (comm, expected) in
            [(&comm, [true, true, false]), (&compressing, [false, true, false]), (&reproducible, [true; 3])]
        {
            assert_eq!([Op::Sum, off, int8].map(|op| is_exact(&caller, comm, op, 8192)), expected);
            assert!(is_exact(&caller, comm, int8, 8191));
        }
        rank.meet();
    });
}

pub fn ranks_that_disagree_about_compression_are_named(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        for (other, phrase) in
            [(Op::Sum, "op=sum)"), (Op::CompressedSum(Compression::Bf16), "compression=bf16)")]
        {
            let op = if rank.index == 0 { Op::CompressedSum(Compression::Int8) } else { other };
            let error = rank.join().all_reduce(&mut vec![1f32; COUNT], op).unwrap_err();
            crate::failures::assert_names(
                &error,
                ErrorKind::Mismatch,
                &["op=sum, compression=int8)", phrase],
            );
            rank.meet();
        }
    });
    setup.run(setup.job(2).rank_env(1, "OXCCL_COMPRESSION", "bfloat16"), |_| {
        let error = Communicator::from_env().unwrap_err();
        let message = "OXCCL_COMPRESSION is off on rank 0, but bf16 on rank 1";
        assert_eq!((error.kind(), error.message()), (ErrorKind::Mismatch, message));
    });
}
