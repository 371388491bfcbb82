//! A long all-reduce between two hosts of two ranks, whose stages inside each host kernels do.

use std::time::Duration;

use oxccl::backend::ReduceOp;
use oxccl::internal::mirrored_bytes;
use oxccl::{Communicator, Compression, DataType, ErrorKind, Op, Operation};
use oxccl_tests::conformance::case::{Case, InPlace, Shape, seeded};
use oxccl_tests::conformance::runner::{Mode, Runner};
use oxccl_tests::conformance::setup::Setup;

use crate::caller::{Caller, SUM, await_error};
use crate::failures::assert_names;

/// Ranks 0 and 2 share a host, and so do 1 and 3.
const RANKS: usize = 4;
const COUNT: usize = 1 << 20;
const CALL: &str = "all_reduce(count=1048576, type=u32, op=sum)";

/// Makes a sum with `make`, and returns how much of it the proxy has copied from and to the device.
fn mirrored_by(caller: &Caller, comm: &Communicator, make: &dyn Fn()) -> usize {
    let values = |factor: usize| (0..COUNT).map(|index| (index * factor) as u32).collect::<Vec<_>>();
    caller.write(0, &values(1 + comm.rank()));
    let before = mirrored_bytes(comm);
    make();
    caller.stream.finish(comm).unwrap();
    assert!(caller.read(0, COUNT) == values(10), "rank {}", comm.rank());
    mirrored_bytes(comm) - before
}

pub fn only_a_rank_s_own_slice_leaves_its_device(setup: &Setup) {
    setup.run(setup.job(RANKS), |rank| {
        let (caller, comm) = (Caller::new(setup, rank, 4 * COUNT), rank.join());
        let (whole, enqueue) = (2 * 4 * COUNT, || caller.enqueue(&comm, SUM, COUNT).unwrap());
        let is_half = |bytes: usize| bytes.abs_diff(whole / 2) < whole / 100;
        // It has the communicator's first call.
        let graph = caller.stream.record(&mut || enqueue());
        for make in [&*graph, &enqueue, &*graph] {
            let bytes = mirrored_by(&caller, &comm, make);
            assert!(is_half(bytes), "{bytes} of {whole} bytes");
        }

        // One rank with no stream leaves the stages to the CPU, on its own host and for that call alone.
        let buffers = || caller.buffers(0, COUNT).on(caller.stream.stream().device());
        let bytes = mirrored_by(&caller, &comm, &|| {
            if rank.index == 2 { comm.run(SUM, buffers()).unwrap() } else { enqueue() }
        });
        assert_eq!(is_half(bytes), rank.index % 2 == 1, "{bytes} bytes");
        assert!(is_half(mirrored_by(&caller, &comm, &enqueue)));

        // The proxy compresses only its slice too. A third is no level beside a 1000.
        let average = Operation::AllReduce { op: Op::CompressedAverage(Compression::Int8) };
        let buffers = || caller.buffers_of(DataType::F32, 0, COUNT);
        let enqueue = || comm.enqueue_in(caller.stream.stream(), average, buffers()).unwrap();
        let graph = caller.stream.record(&mut || enqueue());
        for make in [&*graph, &enqueue] {
            let before = mirrored_bytes(&comm);
            caller
                .write(0, &[1.0 / 3.0, 400.0 * (1 + rank.index) as f32].map(f32::to_bits).repeat(COUNT / 2));
            make();
            caller.stream.finish(&comm).unwrap();
            assert!(caller.read(0, COUNT) == [0.0, 1000.0].map(f32::to_bits).repeat(COUNT / 2));
            assert!(is_half(mirrored_bytes(&comm) - before));
        }
        rank.meet();
    });
}

pub fn long_all_reduces_of_any_type_and_length(setup: &Setup) {
    setup.run(setup.job(RANKS), |rank| {
        let (comm, mut rng) = (rank.join(), seeded("host stages"));
        let usual = [
            (DataType::F32, ReduceOp::Average),
            (DataType::Bf16, ReduceOp::Sum),
            (DataType::I8, ReduceOp::Max),
        ];
        let mut cases = Vec::new();
        for index in 0..12 {
            let any = Case::any(Shape::AllReduce, RANKS, &mut rng);
            let (data_type, op) = usual.get(index / 3).copied().unwrap_or((any.data_type, any.op));
            let case = Case { data_type, op, in_place: InPlace::ALL[index % 3], ..any };
            cases.push(case.of_bytes(rng.usize(256 << 10..2 << 20)));
        }
        cases.insert(4, Case::any(Shape::AllGather, RANKS, &mut rng));
        let runner = Runner::new(&comm, setup, &cases, cases.len());
        for mode in [Mode::OneByOne, Mode::ALL[1]] {
            runner.run(&cases, mode, Duration::ZERO);
        }
        runner.repeat(&cases[..5], true, true, &cases[5..7]);
    });
}

pub fn a_neighbour_that_disagrees_or_is_late_is_named(setup: &Setup) {
    let max = Operation::AllReduce { op: Op::Max };
    let cases = [
        (Some((SUM, 1)), ErrorKind::Mismatch, "count=1,"),
        (Some((SUM, COUNT - 1)), ErrorKind::Mismatch, "count=1048575,"),
        (Some((max, COUNT)), ErrorKind::Mismatch, "op=max"),
        (None, ErrorKind::Timeout, "waiting for rank 2"),
    ];
    setup.run(setup.job(RANKS), |rank| {
        let caller = Caller::new(setup, rank, 4 * COUNT);
        for (odd_call, kind, phrase) in cases {
            let comm = caller.join_and_warm_up(rank);
            if odd_call.is_none() && rank.index == 0 {
                comm.set_timeout(Duration::from_millis(500)).unwrap();
            }
            caller.write(0, &[7]);
            // It is refused if the others have already disagreed.
            let call = if rank.index == 2 { odd_call } else { Some((SUM, COUNT)) };
            call.inspect(|&(operation, count)| _ = caller.enqueue(&comm, operation, count));
            assert_names(&await_error(&comm), kind, &[CALL, phrase]);
            call.inspect(|_| caller.assert_waits(phrase));
            comm.abort();
            caller.assert_goes_on(phrase);
            // The kernels behind the failure have done nothing.
            assert!(rank.index != 0 || caller.read(0, 1) == [7]);
            rank.meet();
        }
    });
}

/// The death may come in any stage.
pub fn a_neighbour_s_death_is_named(setup: &Setup) {
    setup.job(RANKS).supervise(
        |rank| {
            let caller = Caller::new(setup, rank, 4 * COUNT);
            let comm = caller.join_and_warm_up(rank);
            for _ in 0..2 {
                caller.enqueue(&comm, SUM, COUNT).and_then(|()| caller.stream.finish(&comm)).unwrap();
            }
            rank.meet();
            rank.signal("warm");
            while comm.status_of_calls().is_ok() {
                if caller.stream.finishes_within(Duration::from_millis(10)) {
                    _ = caller.enqueue(&comm, SUM, COUNT);
                }
            }
            assert_names(&await_error(&comm), ErrorKind::RankLost, &["rank 2 ", "died"]);
            comm.abort();
            caller.assert_goes_on("after an abort");
        },
        |job| {
            job.wait_for("warm");
            std::thread::sleep(Duration::from_millis(30));
            job.kill(2);
        },
    );
}
