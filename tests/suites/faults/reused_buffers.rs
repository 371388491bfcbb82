//! A reader stops in mid-call. The owner of the data times out and overwrites it. The reader resumes.

use oxccl::{ErrorKind, Op, Operation, SharedBuffer};
use oxccl_tests::Rank;
use oxccl_tests::process::{stop, stop_on_touching};

use crate::{LARGE, across_hosts, assert_fails, jobs, join_impatiently};

const READER: usize = 0;
const OWNER: usize = 1;

const OWNED: u32 = 7;
const REUSED: u32 = 0xbad;

/// Few enough `u32` that the owner offers them all without the reader's help, so that nothing but the
/// reader's own check stands between it and success.
const BLOCK: usize = 16 << 10;

/// Where the reader stops, as an index. Some of the owner's data must still be unread.
#[derive(Clone, Copy)]
enum Trap {
    Input(usize),
    Output(usize),
}

struct Case {
    algorithm: &'static str,
    /// By rank.
    operations: [Operation<'static>; 2],
    lengths: [usize; 2],
    trap: Trap,
    /// The reader's input is zeros, so each of its results is 0 or the owner's.
    zeros: usize,
}

fn check(case: Case) {
    for in_window in [true, false] {
        let body = |rank: &Rank| {
            rank.meet_at("started");
            let comm = if rank.index == OWNER { join_impatiently(rank).unwrap() } else { rank.join() };
            let [mut input, mut output] = case.lengths.map(|length| SharedBuffer::new(length).unwrap());
            let _windows = in_window.then(|| [&input, &output].map(|buffer| comm.register(buffer).unwrap()));
            if rank.index == OWNER {
                input.fill(OWNED);
                // If the call needs nothing more from the reader, the barrier is what times out.
                let outcome = comm.run(case.operations[OWNER], (&input, &mut output));
                assert_fails(outcome.and_then(|()| comm.barrier()), ErrorKind::Timeout, &["for rank 0"]);
                input.fill(REUSED);
                output.fill(REUSED);
                rank.signal("overwritten");
                rank.wait_for("read");
                assert!(input.iter().chain(&*output).all(|&word| word == REUSED), "a peer wrote a buffer");
                return;
            }
            match case.trap {
                // The kernel springs no trap when it fills a buffer. The data is still on its way, or unread.
                _ if across_hosts() => stop(),
                Trap::Input(index) => stop_on_touching(&mut input[index]),
                Trap::Output(index) => stop_on_touching(&mut output[index]),
            }
            match comm.run(case.operations[READER], (&input, &mut output)) {
                Ok(()) => assert!(
                    output[case.zeros..].iter().all(|&word| word == OWNED),
                    "success from reused data"
                ),
                failure => assert_fails(failure, ErrorKind::Timeout, &["rank 1 timed out"]),
            }
            rank.signal("read");
        };
        jobs(2, |job| {
            job.env("OXCCL_ALGO", case.algorithm).supervise(body, |job| {
                job.wait_until_stopped(READER);
                job.wait_for("overwritten");
                job.resume(READER);
            })
        });
    }
}

fn collective(algorithm: &'static str, operation: Operation<'static>, trap: Trap) -> Case {
    Case { algorithm, operations: [operation; 2], lengths: [BLOCK; 2], trap, zeros: 0 }
}

#[test]
fn all_reduce_in_one_shot() {
    check(collective("one_shot", Operation::AllReduce { op: Op::Sum }, Trap::Output(0)));
}

#[test]
fn all_reduce_in_two_shots() {
    check(collective("two_shot", Operation::AllReduce { op: Op::Sum }, Trap::Input(0)));
}

#[test]
fn broadcast() {
    check(collective("auto", Operation::Broadcast { root: OWNER }, Trap::Output(0)));
}

#[test]
fn all_gather() {
    let case = collective("auto", Operation::AllGather, Trap::Output(BLOCK));
    check(Case { lengths: [BLOCK, 2 * BLOCK], zeros: BLOCK, ..case });
}

#[test]
fn send() {
    let operations = [Operation::Recv { from: OWNER }, Operation::Send { to: READER }];
    let trap = Trap::Output(LARGE - BLOCK / 2);
    check(Case { algorithm: "auto", operations, lengths: [LARGE; 2], trap, zeros: 0 });
}
