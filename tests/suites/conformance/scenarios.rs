//! The tests of what calls give, which every set-up runs.
//!
//! The full product of all dimensions would take days. Each scenario covers a few in full, and draws
//! the others from a fixed seed.

use std::time::Duration;
use std::{fs, thread};

use oxccl::backend::ReduceOp;
use oxccl::{Communicator, DataType, Op, Operation, RawBuffers, UniqueId};
use oxccl_tests::Job;
use oxccl_tests::conformance::case::{Case, InPlace, Shape, seeded, types_and_reductions};
use oxccl_tests::conformance::counts::{CHUNK, TIERS, TRANSFER_RING, around_boundaries, every_shape};
use oxccl_tests::conformance::memory::{Arena, Side};
use oxccl_tests::conformance::model::Role;
use oxccl_tests::conformance::runner::{IN_FLIGHT, Mode, Order, Runner, as_threads};
use oxccl_tests::conformance::setup::{Setup, choices};
use oxccl_tests::conformance::values::Floats;

/// Long enough for the others to get as far as they can, and to fall asleep.
const HEAD_START: Duration = Duration::from_millis(3);

pub fn job(setup: &Setup, size: usize) -> Job {
    setup.job(size).env("OXCCL_CHUNK", CHUNK.to_string())
}

pub fn counts_around_every_boundary(setup: &Setup) {
    for size in setup.sizes() {
        setup.run(job(setup, size), |rank| {
            Runner::run_all(&rank.join(), setup, &around_boundaries(setup, size, &mut seeded(size)));
        });
    }
}

pub fn every_algorithm(setup: &Setup) {
    for size in setup.sizes() {
        setup.run(job(setup, size), |rank| {
            let unforced = rank.join();
            for algorithm in choices("OXCCL_ALGO") {
                let (comm, mut rng) =
                    (rejoin(&unforced, "OXCCL_ALGO", &algorithm), seeded((&algorithm, size)));
                let mut cases = around_boundaries(setup, size, &mut rng);
                // Where the selector makes the same choice, the scenario above has done the work.
                cases.retain(|case| algorithm_for(case, &comm) != algorithm_for(case, &unforced));
                for case in &cases {
                    assert_eq!(algorithm_for(case, &comm), Some(&*algorithm), "{case:?}");
                }
                cases.extend(every_shape(size, &TIERS[1..3], &mut rng));
                Runner::run_all(&comm, setup, &cases);
            }
        });
    }
}

/// The same ranks, with one setting changed. It saves starting processes, and their devices.
pub fn rejoin(comm: &Communicator, name: &str, value: &str) -> Communicator {
    let mut settings = comm.settings().clone();
    settings.set(name, value).unwrap();
    Communicator::join_with(&share_an_id(comm), comm.rank(), comm.size(), &settings).unwrap()
}

fn share_an_id(comm: &Communicator) -> UniqueId {
    let mut text = format!("{:128}", UniqueId::new().unwrap().to_string()).into_bytes();
    comm.broadcast(&mut text, 0).unwrap();
    String::from_utf8(text).unwrap().parse().unwrap()
}

/// The same on every rank. `None` for a transfer, which not all ranks make.
fn algorithm_for(case: &Case, comm: &Communicator) -> Option<&'static str> {
    let role = Role::all(case, comm.rank(), Floats::Exact).pop().filter(|_| case.shape != Shape::Transfer)?;
    // SAFETY: no call is made.
    let buffers =
        unsafe { RawBuffers::new((1usize << 40) as _, (2usize << 40) as _, role.count(), case.data_type) };
    comm.algorithm(role.operation(), buffers).unwrap()
}

pub fn every_type_and_op_on_every_instruction_set(setup: &Setup) {
    let isas = choices("OXCCL_ISA");
    // Each instruction set on its own, and then ranks that differ.
    let alike = isas.iter().map(|isa| vec![isa; 3]).filter(|_| setup.reduces_on_the_host);
    let differing = setup.sizes().into_iter().map(|size| isas.iter().rev().cycle().take(size).collect());
    for isas in alike.chain(differing) {
        let (size, ranks) = (isas.len(), isas.iter().enumerate());
        let job = ranks.fold(job(setup, size), |job, (rank, isa)| job.rank_env(rank, "OXCCL_ISA", isa));
        setup.run(job, |rank| {
            let (mut cases, mut rng) = (Vec::new(), seeded(&isas));
            let (reductions, copies): (Vec<_>, Vec<_>) =
                Shape::ALL.into_iter().partition(|shape| shape.reduces());
            let mut add = |shapes: &[Shape], data_type, op| {
                let any = Case::any(*rng.choice(shapes).unwrap(), size, &mut rng);
                let bytes =
                    if rng.u8(..4) == 0 { rng.usize(CHUNK / 2..2 * CHUNK) } else { rng.usize(200..600) };
                cases.push(Case { data_type, op, ..any }.of_bytes(bytes));
            };
            for (data_type, op) in types_and_reductions() {
                add(&[Shape::AllReduce], data_type, op);
                add(&reductions[1..], data_type, op);
            }
            DataType::ALL.iter().for_each(|&data_type| add(&copies, data_type, ReduceOp::Sum));
            if setup.runs_kernels {
                // Each kernel has its own reductions.
                for (bytes, (data_type, op)) in
                    types_and_reductions().into_iter().flat_map(|pair| [(333, pair), (CHUNK, pair)])
                {
                    cases.push(
                        Case { data_type, op, ..Case::any(Shape::AllReduce, size, &mut rng) }.of_bytes(bytes),
                    );
                }
            }
            Runner::run_all(&rank.join(), setup, &cases);
        });
    }
}

pub fn every_root_in_and_out_of_place(setup: &Setup) {
    for size in setup.sizes() {
        setup.run(job(setup, size), |rank| {
            let (mut cases, mut rng) = (Vec::new(), seeded(("roots", size)));
            for shape in Shape::ALL {
                for (turn, in_place) in InPlace::ALL.into_iter().enumerate() {
                    // Each root meets each placement, and each placement meets each tier.
                    for index in 0..TIERS.len().max(if shape.has_root() { size } else { 0 }) {
                        let case = Case { root: index % size, in_place, ..Case::any(shape, size, &mut rng) };
                        let bytes = TIERS[(index + turn) % TIERS.len()];
                        cases.push(case.of_bytes(if shape.deals() {
                            bytes.div_ceil(size).max(8)
                        } else {
                            bytes
                        }));
                    }
                }
            }
            rng.shuffle(&mut cases);
            Runner::run_all(&rank.join(), setup, &cases);
        });
    }
}

/// Every rank sends to every rank, itself included, a little and more than a channel holds. So any order
/// would deadlock if one call held another up.
pub fn sends_and_receives_in_any_order(setup: &Setup) {
    for size in setup.sizes() {
        setup.run(job(setup, size), |rank| {
            let (comm, mut rng) = (rank.join(), seeded(("transfers", size)));
            let buffered = if setup.runs_kernels { TRANSFER_RING } else { CHUNK };
            for mode in
                Order::ALL.into_iter().flat_map(|order| [Mode::Batched(order), Mode::NonBlocking(order)])
            {
                let mut cases = vec![Case::any(Shape::AllReduce, size, &mut rng)];
                for pair in 0..size * size {
                    for bytes in [buffered + 5000, [0, 8, 160, 1000][rng.usize(..4)]] {
                        let any = Case::any(Shape::Transfer, size, &mut rng);
                        cases.push(Case { root: pair / size, receiver: pair % size, ..any }.of_bytes(bytes));
                    }
                }
                rng.shuffle(&mut cases);
                Runner::new(&comm, setup, &cases, cases.len()).run(&cases, mode, Duration::ZERO);
            }
        });
    }
}

/// A rank that only sends may run ahead, but not round the ring and over what is still unread.
pub fn a_late_rank_is_not_overrun(setup: &Setup) {
    setup.run(job(setup, 3), |rank| {
        let (comm, mut rng) = (rank.join(), seeded("overrun"));
        let runner = Runner::new(&comm, setup, &every_shape(3, &TIERS, &mut rng), IN_FLIGHT);
        // Kernels wait for all ranks in every collective.
        let may_run_ahead =
            |shape: &Shape| if setup.runs_kernels { *shape == Shape::Transfer } else { shape.has_root() };
        let mode = if setup.runs_kernels { Mode::OneByOne } else { Mode::Blocking };
        for shape in Shape::ALL.into_iter().filter(may_run_ahead) {
            let (root, receiver) = if shape.only_root_sends() { (0, 1) } else { (1, 1) };
            let delay = if rank.index == receiver { HEAD_START } else { Duration::ZERO };
            for tiers in [&TIERS[..1], &TIERS[1..2], &TIERS[2..3], &TIERS] {
                let mut case = |_| {
                    let bytes = *rng.choice(tiers).unwrap();
                    Case { root, receiver, ..Case::any(shape, 3, &mut rng) }.of_bytes(bytes)
                };
                runner.run(&[(); IN_FLIGHT].map(&mut case), mode, delay);
            }
        }
    });
}

pub fn a_barrier_waits_for_every_rank(setup: &Setup) {
    for size in setup.sizes() {
        setup.run(job(setup, size), |rank| {
            let comm = rank.join();
            for last in 0..size {
                let arrival = rank.folder().join(format!("{last} has arrived"));
                if rank.index == last {
                    thread::sleep(HEAD_START);
                    fs::write(&arrival, "").unwrap();
                }
                comm.barrier().unwrap();
                assert!(arrival.exists(), "rank {} did not wait for rank {last}", rank.index);
            }
        });
    }
}

pub fn large_buffers_with_default_settings(setup: &Setup) {
    for size in [2, 3] {
        setup.run(setup.job(size), |rank| {
            let (comm, mut rng) = (rank.join(), seeded(("large", size)));
            let settings = comm.settings().describe();
            let chunk = &settings.iter().find(|setting| setting.name == "OXCCL_CHUNK").unwrap().value;
            let chunk = oxccl::internal::parse_size(&chunk.to_lowercase()).unwrap();
            let mut cases = every_shape(size, &[chunk, chunk + 8, 4 * chunk + chunk / 3], &mut rng);
            // An output that is written past the cache.
            let bytes = oxccl_cpu::Caches::detect().share(size);
            let streamed =
                [(Shape::AllReduce, bytes), (Shape::ReduceScatter, bytes), (Shape::AllGather, bytes / size)];
            let streamed = streamed.into_iter().filter(|_| size == 2);
            cases
                .extend(streamed.map(|(shape, bytes)| Case::any(shape, size, &mut rng).of_bytes(bytes + 24)));
            let runner = Runner::new(&comm, setup, &cases, 1);
            for (case, mode) in cases.into_iter().zip(Mode::ALL.into_iter().cycle().skip(size)) {
                runner.run(&[case], mode, Duration::ZERO);
            }
        });
    }
}

pub fn split_communicators(setup: &Setup) {
    // By parent rank: the colour and the key. Equal keys keep the parent's order.
    const CHOICES: [(Option<u32>, i32); 8] = [
        (Some(7), 5),
        (Some(u32::MAX), 0),
        (Some(7), -1),
        (None, 0),
        (Some(7), 5),
        (Some(0), 3),
        (Some(u32::MAX), i32::MIN),
        (Some(7), 2),
    ];
    const GROUPS: [&[usize]; 3] = [&[2, 7, 0, 4], &[6, 1], &[5]];
    let exercise = |comm: &Communicator, seed: &[usize]| {
        Runner::run_all(comm, setup, &every_shape(comm.size(), &TIERS, &mut seeded(seed)));
    };
    let members = |comm: &Communicator, own: usize| {
        let mut all = vec![own as u64; comm.size()];
        comm.all_gather(&mut all).unwrap();
        all.into_iter().map(|member| member as usize).collect::<Vec<_>>()
    };
    setup.run(job(setup, CHOICES.len()), |rank| {
        let (world, (color, key)) = (rank.join(), CHOICES[rank.index]);
        let part = world.split(color, key).unwrap();
        let group = GROUPS.into_iter().find(|group| group.contains(&rank.index));
        assert_eq!(part.as_ref().map(|part| members(part, rank.index)).as_deref(), group);
        // The parent and its parts work side by side.
        thread::scope(|scope| {
            let parent = scope.spawn(|| exercise(&world, &[]));
            if !setup.has_independent_streams {
                parent.join().unwrap();
            }
            part.iter().zip(group).for_each(|(part, group)| exercise(part, group));
        });
        // A part outlives its parent, and splits again.
        drop(world);
        if let Some((part, group)) = part.zip(group) {
            let reversed = part.split(Some(0), -(part.rank() as i32)).unwrap().unwrap();
            assert!(members(&reversed, rank.index).iter().eq(group.iter().rev()));
            exercise(&reversed, group);
        }
    });
}

pub fn ranks_as_threads(setup: &Setup) {
    setup.run(job(setup, 1), |_| {
        let cases = around_boundaries(setup, 3, &mut seeded("threads"));
        as_threads(3, |comm| Runner::run_all(comm, setup, &cases));
    });
}

/// This holds even for a set-up that does not reduce in rank order.
pub fn the_same_bits_on_every_rank_and_in_every_run(setup: &Setup) {
    setup.run(job(setup, 5), |rank| {
        let (comm, mut rng) = (rank.join(), seeded("agreement"));
        let arena = Arena::new(&comm, (setup.memory)(rank.index, Side::Input), 1, TIERS[3]);
        for &data_type in DataType::ALL.iter().filter(|data_type| data_type.is_float()) {
            for bytes in TIERS {
                let case = Case { data_type, ..Case::any(Shape::AllReduce, 5, &mut rng) }.of_bytes(bytes);
                let input = Role::all(&case, rank.index, Floats::OrderSensitive)[0].input().unwrap();
                let [first, second] = [(); 2].map(|()| {
                    let buffer = arena.place(0, &input, case.is_aligned, &mut rng);
                    // SAFETY: it holds `count` elements, and the call blocks.
                    let raw =
                        unsafe { RawBuffers::new(buffer.address(), buffer.address(), case.count, data_type) };
                    let raw = arena.memory.device().into_iter().fold(raw, RawBuffers::on);
                    comm.run(Operation::AllReduce { op: Op::Sum }, raw).unwrap();
                    buffer.reclaim().unwrap()
                });
                let mut of_rank_0 = first.clone();
                comm.broadcast(&mut of_rank_0, 0).unwrap();
                assert!(first != input && first == second && first == of_rank_0, "{case:?}");
            }
        }
    });
}
