//! What holds only where calls run as kernels.

use std::time::Duration;

use oxccl::{DataType, DeviceBuffer, Op, Operation, Scalar};
use oxccl_testkit::reference::reduce;
use oxccl_tests::conformance::case::{Case, Shape, seeded};
use oxccl_tests::conformance::counts::{CHUNK, TIERS, beyond_the_rings, every_shape, in_every_octave};
use oxccl_tests::conformance::runner::{IN_FLIGHT, Mode, Runner};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::A_WHILE;

use crate::caller::{Caller, SUM};
use crate::scenarios::{job, rejoin};

pub fn large_buffers(setup: &Setup) {
    for size in setup.sizes() {
        setup.run(setup.job(size), |rank| {
            let (comm, mut rng) = (rank.join(), seeded(("large", size)));
            let run_all = |comm, cases: Vec<Case>| {
                let runner = Runner::new(comm, setup, &cases, 1);
                for (case, mode) in cases.into_iter().zip(Mode::WITH_A_STREAM.into_iter().cycle()) {
                    runner.run(&[case], mode, Duration::ZERO);
                }
            };
            run_all(&comm, in_every_octave(size, &mut rng));
            // More than the default rings hold, and enough for two hops where ranks take turns.
            let longest = [(Shape::AllReduce, 36 << 20), (Shape::Transfer, 5 << 20)];
            run_all(
                &comm,
                longest.map(|(shape, bytes)| Case::any(shape, size, &mut rng).of_bytes(bytes + 24)).into(),
            );
            let with_small_rings = rejoin(&comm, "OXCCL_CHUNK", &CHUNK.to_string());
            run_all(&with_small_rings, beyond_the_rings(size, &mut rng));
        });
    }
}

pub fn counters_wrap(setup: &Setup) {
    setup.run(job(setup, 3), |rank| {
        // Some counters count calls, and others slots, of which a call takes several.
        for start in [(1 << 32) - 2, (1 << 32) - 21, u64::MAX, u64::MAX - 20] {
            let (comm, mut rng) = (rank.join(), seeded(start));
            oxccl::internal::skip_device_counters(&comm, start);
            let mut cases = every_shape(3, &TIERS, &mut rng);
            for bytes in TIERS.into_iter().cycle().take(IN_FLIGHT) {
                cases.push(
                    Case { root: 0, receiver: 1, ..Case::any(Shape::Transfer, 3, &mut rng) }.of_bytes(bytes),
                );
            }
            rng.shuffle(&mut cases);
            Runner::run_all(&comm, setup, &cases);
        }
    });
}

pub fn every_pair_of_8_bit_floats(setup: &Setup) {
    const PAIRS: usize = 1 << 16;
    setup.run(setup.job(2), |rank| {
        let (caller, comm) = (Caller::new(setup, rank, PAIRS), rank.join());
        let pairs = || (0..=u16::MAX).map(u16::to_le_bytes);
        let (input, scales): (Vec<_>, _) = (pairs().map(|pair| pair[rank.index]).collect(), [0x39, 0xb3]);
        for data_type in [DataType::F8E4M3, DataType::F8E5M2] {
            let scaled = Op::PreMulSum(Scalar::from_bytes(data_type, &[scales[rank.index]]).unwrap());
            for op in [Op::Sum, Op::Product, Op::Min, Op::Max, Op::Average, scaled] {
                caller.memory.write(0, &input);
                let buffers = caller.buffers_of(data_type, 0, PAIRS);
                comm.enqueue_in(caller.stream.stream(), Operation::AllReduce { op }, buffers).unwrap();
                caller.stream.finish(&comm).unwrap();
                for (pair, result) in pairs().zip(caller.memory.read(0, PAIRS)) {
                    let expected = reduce(data_type, op.kind(), &pair.map(u64::from), &scales.map(u64::from));
                    assert_eq!(u64::from(result), expected, "{data_type} {} of {pair:x?}", op.kind());
                }
            }
        }
    });
}

pub fn the_most_ranks_that_run_programs_and_one_more(setup: &Setup) {
    for size in [16, 17] {
        setup.run(job(setup, size), |rank| {
            let (comm, cases) = (rank.join(), every_shape(size, &TIERS, &mut seeded(size)));
            Runner::new(&comm, setup, &cases, cases.len()).run(&cases, Mode::OneByOne, Duration::ZERO);
        });
    }
}

/// PyTorch's ring has every rank send before it receives, and a GPU may run only one of them at a time.
pub fn sends_of_4_mib_complete_without_their_receivers(setup: &Setup) {
    const RANKS: usize = 8;
    const COUNT: usize = 1 << 20;
    setup.run(setup.job(RANKS), |rank| {
        let caller = Caller::new(setup, rank, 2 * 4 * COUNT);
        let (comm, stream) = (rank.join(), caller.stream.stream());
        let message = |from: usize| (0..COUNT).map(|index| (index * RANKS + from) as u32).collect::<Vec<_>>();
        let send =
            |step| caller.enqueue(&comm, Operation::Send { to: (rank.index + step) % RANKS }, COUNT).unwrap();
        let receive = |step| {
            let from = (rank.index + RANKS - step) % RANKS;
            comm.enqueue_in(stream, Operation::Recv { from }, caller.buffers(COUNT, COUNT)).unwrap();
            caller.stream.finish(&comm).unwrap();
            assert!(caller.read(COUNT, COUNT) == message(from), "rank {} from rank {from}", rank.index);
        };
        // First as the communicator's first calls, and then once a collective has set up every pair.
        for _ in 0..2 {
            caller.write(0, &message(rank.index));
            send(1);
            receive(1);
            (1..RANKS).for_each(send);
            caller.stream.finish(&comm).unwrap();
            caller.write(0, &vec![0; COUNT]);
            rank.meet();
            (1..RANKS).for_each(receive);
            caller.assert_works(&comm);
        }
    });
}

/// That collective waits on the host for the peer, which first needs the send.
pub fn the_first_collective_holds_up_no_send_of_another_thread(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 4);
        let buffer = DeviceBuffer::from_slice(&caller.stream.stream().device(), &[1u32; 4]).unwrap();
        let comm = rank.join();
        let transfer =
            |operation| caller.enqueue(&comm, operation, 1).and_then(|()| caller.stream.finish(&comm));
        let sums = std::thread::scope(|scope| {
            if rank.index == 1 {
                rank.wait_for("sent");
                transfer(Operation::Recv { from: 0 }).unwrap();
            }
            let collective = scope.spawn(|| comm.start(SUM, buffer).wait().unwrap());
            if rank.index == 0 {
                std::thread::sleep(A_WHILE);
                transfer(Operation::Send { to: 1 }).unwrap();
                rank.signal("sent");
            }
            collective.join().unwrap()
        });
        assert_eq!(sums.to_vec().unwrap(), [2; 4]);
    });
}
