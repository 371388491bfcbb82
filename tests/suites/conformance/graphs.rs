//! Graphs that record calls, and the order of their replays.

use std::thread;
use std::time::Duration;

use oxccl::{Communicator, ErrorKind, Operation};
use oxccl_tests::conformance::case::{Case, Shape, seeded};
use oxccl_tests::conformance::counts::{TIERS, every_shape};
use oxccl_tests::conformance::runner::{IN_FLIGHT, Runner};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::{Replay, UserStream};

use crate::caller::{Caller, SUM, await_error};
use crate::failures::assert_names;
use crate::scenarios::job;

/// Enough elements for the rings, and between hosts for the stages inside a host.
const COUNT: usize = 300_000;

/// The first graph has the communicator's first calls.
pub fn replays_of_graphs_mix_with_direct_calls(setup: &Setup) {
    for size in setup.sizes() {
        setup.run(job(setup, size), |rank| {
            let (comm, mut rng) = (rank.join(), seeded(("graphs", size)));
            let mut cases = every_shape(size, &TIERS, &mut rng);
            for (pair, bytes) in (0..size * size).zip(TIERS.into_iter().cycle()) {
                let any = Case::any(Shape::Transfer, size, &mut rng);
                cases.push(Case { root: pair / size, receiver: pair % size, ..any }.of_bytes(bytes));
            }
            rng.shuffle(&mut cases);
            let runner = Runner::new(&comm, setup, &cases, IN_FLIGHT);
            for (round, cases) in cases.chunks(IN_FLIGHT / 2).enumerate() {
                let (between, recorded) = cases.split_at(cases.len() / 4);
                // In every third round, a rank that replays has peers that make direct calls.
                let records = round % 3 != 2 || rank.index % 2 == 0 || !setup.orders_replays;
                runner.repeat(recorded, round % 2 == 1, records, between);
            }
        });
    }
}

/// How a call is made.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Way {
    Replay,
    /// The graph is recorded only now, with the call before it pending.
    NewReplay,
    InStream,
    WithoutStream,
    OnHost,
}

/// Calls of the same shape on different data, which would give wrong results if one overtook the other.
struct Twins<'a> {
    caller: &'a Caller,
    comm: &'a Communicator,
    streams: [&'a dyn UserStream; 2],
    operation: Operation<'static>,
    count: usize,
}

impl Twins<'_> {
    fn values(&self, call: usize, factor: usize) -> Vec<u32> {
        vec![(factor * (1 + 10 * call)) as u32; self.count]
    }

    fn write_inputs(&self) {
        (0..2).for_each(|call| self.caller.write(call * COUNT, &self.values(call, 1 + self.comm.rank())));
    }

    fn enqueue(&self, call: usize) {
        let buffers = self.caller.buffers(call * COUNT, self.count);
        self.comm.enqueue_in(self.streams[call].stream(), self.operation, buffers).unwrap();
    }

    fn record(&self, call: usize) -> Replay<'_> {
        self.streams[call].record(&mut || self.enqueue(call))
    }
}

/// A sum, and a transfer from rank 0.
fn operations(rank: usize) -> [Operation<'static>; 2] {
    [SUM, [Operation::Send { to: 1 }, Operation::Recv { from: 0 }][rank]]
}

/// On rank 0, slow work delays the first of two calls, which are in different streams.
pub fn replays_keep_their_order_with_calls_in_other_streams(setup: &Setup) {
    use Way::*;
    let after_replay = [Replay, NewReplay, InStream, WithoutStream, OnHost].map(|way| [Replay, way]);
    let before_replay = [InStream, WithoutStream, OnHost].map(|way| [[way, Replay], [way, NewReplay]]);
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 8 * COUNT);
        let (other, comm) = (caller.memory.stream().unwrap(), caller.join_and_warm_up(rank));
        let streams = [&*caller.stream, &*other];
        for (operation, factor) in operations(rank.index).into_iter().zip([3, 1]) {
            let all = after_replay.iter().chain(before_replay.as_flattened());
            for (ways, count) in all.flat_map(|&ways| [(ways, 1), (ways, COUNT)]) {
                let twins = Twins { caller: &caller, comm: &comm, streams, operation, count };
                let mut graphs = [0, 1].map(|call| (ways[call] == Replay).then(|| twins.record(call)));
                let (mut on_device, mut on_host) = (None, [None, None]);
                twins.write_inputs();
                rank.meet();
                match rank.index {
                    // SAFETY: it touches no memory.
                    0 => (0..30).for_each(|_| unsafe { streams[0].copy(&[]) }),
                    _ => thread::sleep(Duration::from_millis(3)),
                }
                for (call, way) in ways.into_iter().enumerate() {
                    match way {
                        Replay | NewReplay => graphs[call].get_or_insert_with(|| twins.record(call))(),
                        InStream => twins.enqueue(call),
                        WithoutStream => {
                            let buffers = caller.buffers(call * COUNT, count).on(other.stream().device());
                            on_device = Some(comm.start(operation, buffers));
                        }
                        OnHost => {
                            on_host[call] = Some(comm.start(operation, twins.values(call, 1 + rank.index)))
                        }
                    }
                }
                streams.iter().for_each(|stream| stream.finish(&comm).unwrap());
                on_device.into_iter().for_each(|request| drop(request.wait().unwrap()));
                for (call, request) in on_host.into_iter().enumerate() {
                    let result =
                        request.map_or_else(|| caller.read(call * COUNT, count), |it| it.wait().unwrap());
                    assert!(
                        result == twins.values(call, factor),
                        "{operation:?} of {count}: {call} of {ways:?}"
                    );
                }
                // To destroy a graph may wait for the device.
                rank.meet();
            }
        }
    });
}

/// Rank 1 makes its calls in the other order, as if its first queue had been held up.
pub fn replays_that_run_out_of_order_are_named(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 8 * COUNT);
        let cases = operations(rank.index).map(|operation| [(operation, false, 1), (operation, true, COUNT)]);
        for &(operation, are_both_recorded, count) in cases.as_flattened() {
            let comm = caller.join_and_warm_up(rank);
            let twins =
                Twins { caller: &caller, comm: &comm, streams: [&*caller.stream; 2], operation, count };
            let graphs = [Some(twins.record(0)), are_both_recorded.then(|| twins.record(1))];
            rank.meet();
            match &graphs[rank.index] {
                Some(replay) => replay(),
                None => twins.enqueue(1),
            }
            assert_names(&await_error(&comm), ErrorKind::Mismatch, &["recorded"]);
            if rank.index == 1 {
                caller.assert_waits("a call out of order");
            }
            comm.abort();
            caller.assert_goes_on("after an abort");
            rank.meet();
        }
    });
}

/// The first call waits for rank 1, which never comes. The streams must not share a hardware queue.
pub fn replays_that_overlap_another_call_are_named(setup: &Setup) {
    use Way::*;
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 8 * COUNT);
        let other = caller.memory.stream().unwrap();
        let all =
            [[Replay, Replay], [Replay, InStream], [InStream, Replay], [Replay, OnHost], [OnHost, Replay]];
        for (ways, count) in all.into_iter().zip([1, COUNT].into_iter().cycle()) {
            let (comm, streams) = (caller.join_and_warm_up(rank), [&*caller.stream, &*other]);
            let twins = Twins { caller: &caller, comm: &comm, streams, operation: SUM, count };
            let graphs = [0, 1].map(|call| twins.record(call));
            rank.meet();
            let mut request = None;
            for (call, way) in ways.into_iter().enumerate().filter(|_| rank.index == 0) {
                match way {
                    Replay => graphs[call](),
                    InStream => twins.enqueue(call),
                    _ => request = Some(comm.start(SUM, twins.values(call, 1))),
                }
                assert!(
                    way == OnHost || !streams[call].finishes_within(Duration::from_millis(300)),
                    "{ways:?}"
                );
            }
            assert_names(&await_error(&comm), ErrorKind::InvalidUsage, &["rank 0 replayed a graph while"]);
            assert!(request.is_none_or(|request| request.wait().is_err()));
            comm.abort();
            assert!(streams.iter().all(|stream| stream.finishes_within(crate::caller::PATIENCE)));
            rank.meet();
        }
    });
}
