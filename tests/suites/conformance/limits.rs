//! The most ranks, and counts that do not fit in 32 bits.

use std::slice;
use std::time::Duration;

use oxccl::{Communicator, DataType, MAX_RANKS_PER_HOST, Op, Operation, RawBuffers};
use oxccl_tests::conformance::case::{Case, Shape, seeded};
use oxccl_tests::conformance::counts::every_shape;
use oxccl_tests::conformance::memory::{Pages, host};
use oxccl_tests::conformance::runner::{Mode, Runner, as_threads};
use oxccl_tests::conformance::setup::Setup;
use rustix::fs::{self, MemfdFlags};
use rustix::mm::{self, MapFlags, ProtFlags};

fn every_collective(comm: &Communicator, setup: &Setup) {
    let mut rng = seeded("crowd");
    // In one message, and in more than one.
    let mut cases = every_shape(comm.size(), &[8, 72], &mut rng);
    let long = [Shape::AllReduce, Shape::Reduce, Shape::Broadcast];
    cases.extend(long.map(|shape| Case::any(shape, comm.size(), &mut rng).of_bytes(40_000)));
    Runner::new(comm, setup, &cases, cases.len()).run(&cases, Mode::Blocking, Duration::ZERO);
}

#[test]
fn the_most_ranks_as_processes() {
    let setup = Setup::new(|_, _| host);
    setup
        .job(MAX_RANKS_PER_HOST)
        .env("OXCCL_CHUNK", "16K")
        .run(|rank| every_collective(&rank.join(), &setup));
}

#[test]
fn the_most_ranks_as_threads() {
    let setup = Setup::new(|_, _| host);
    setup.job(1).run(|_| as_threads(MAX_RANKS_PER_HOST, |comm| every_collective(comm, &setup)));
}

/// An odd multiple of any page size, so that an offset that has lost bit 32 lands on other data.
const PERIOD: usize = 257 << 16;
const REPEATS: usize = (1 << 32) / PERIOD;
const COUNT: usize = (1 << 32) + (1 << 20) + 5;
/// The bytes after the last repeat, from somewhat before 2^32.
const TAIL: usize = COUNT - REPEATS * PERIOD;

/// [`COUNT`] bytes in little memory: the same pages over and over, and then a tail of its own.
struct Huge(Pages);

impl Huge {
    fn new(contents: &[u8]) -> Self {
        let (pages, file) = (Pages::new(COUNT), fs::memfd_create("period", MemfdFlags::CLOEXEC).unwrap());
        fs::ftruncate(&file, PERIOD as u64).unwrap();
        let access = ProtFlags::READ | ProtFlags::WRITE;
        let flags = MapFlags::SHARED | MapFlags::FIXED | MapFlags::POPULATE;
        for repeat in 0..REPEATS {
            // SAFETY: it replaces a part of `pages`, which nothing borrows.
            unsafe { mm::mmap(pages.address().add(repeat * PERIOD).cast(), PERIOD, access, flags, &file, 0) }
                .unwrap();
        }
        let mut huge = Self(pages);
        huge.contents().copy_from_slice(contents);
        huge
    }

    /// The last repeat and the tail, which is all the memory that there is.
    fn contents(&mut self) -> &mut [u8] {
        // SAFETY: the range is mapped, and no call is pending.
        unsafe { slice::from_raw_parts_mut(self.0.address().add((REPEATS - 1) * PERIOD), PERIOD + TAIL) }
    }
}

#[test]
fn a_count_beyond_32_bits() {
    Setup::new(|_, _| host).job(2).run(|rank| {
        let [first, second] = [0, 1].map(|rank| {
            let mut bytes = vec![0; PERIOD + TAIL];
            seeded(rank).fill(&mut bytes);
            bytes
        });
        let sums: Vec<_> = first.iter().zip(&second).map(|(a, b)| a.wrapping_add(*b)).collect();
        let (counts, own) = ([COUNT - 100, 100], [&first, &second][rank.index]);
        let gathered = [&first[..first.len() - 100], &second[..100]].concat();
        let transfer = [Operation::Send { to: 1 }, Operation::Recv { from: 0 }][rank.index];

        let (comm, input, mut output) = (rank.join(), Huge::new(own), Huge::new(own));
        for (operation, count, expected) in [
            (Operation::AllReduce { op: Op::Sum }, COUNT, Some(&sums)),
            (
                Operation::GatherV { root: 1, counts: &counts },
                counts[rank.index],
                (rank.index == 1).then_some(&gathered),
            ),
            (transfer, COUNT, (rank.index == 1).then_some(&first)),
        ] {
            output.contents().fill(0);
            // SAFETY: both hold `COUNT` bytes, and the call blocks.
            let buffers =
                unsafe { RawBuffers::new(input.0.address(), output.0.address(), count, DataType::U8) };
            comm.run(operation, buffers).unwrap();
            assert!(expected.is_none_or(|expected| output.contents() == *expected), "{operation:?}");
        }
    });
}
