//! When one rank works for all that share its chip, and what the others then wait for.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use oxccl::backend::{Device, Stream};
use oxccl::{Communicator, DeviceBuffer, ErrorKind, Op, Operation, Turn};

use crate::memory::{LateDevice, LateStream, Sharing};
use crate::support::{Job, Rank};

const SUM: Operation<'_> = Operation::AllReduce { op: Op::Sum };

/// After one call, which tells every rank that there are devices.
fn set_up(rank: &Rank, chip: u64) -> (Communicator, Arc<LateDevice>, DeviceBuffer<u32>) {
    let (comm, late) = (rank.join(), Arc::new(LateDevice { chip, ..LateDevice::new(Sharing::Full) }));
    let mut buffer = DeviceBuffer::from_slice(&(Arc::clone(&late) as Arc<dyn Device>), &[1; 1000]).unwrap();
    comm.all_reduce(&mut buffer, Op::Max).unwrap();
    (comm, late, buffer)
}

#[test]
fn only_rank_0_maps_unless_a_rank_is_elsewhere_or_declines() {
    for (last_chip, sharing, imports) in [(7, "auto", [2, 0, 0]), (8, "auto", [2; 3]), (7, "off", [2; 3])] {
        Job::new(3).rank_env(2, "OXCCL_DEVICE_SHARING", sharing).run(|rank| {
            let (comm, late, mut buffer) = set_up(rank, [7, 7, last_chip][rank.index]);
            comm.all_reduce(&mut buffer, Op::Sum).unwrap();
            assert_eq!(buffer.to_vec().unwrap(), [3; 1000]);
            assert_eq!(late.tally.imports.load(Relaxed), imports[rank.index]);
        });
    }
}

#[test]
fn a_failed_call_keeps_its_buffer_while_rank_0_may_write_it_and_says_so() {
    for dies in [false, true] {
        Job::new(2).supervise(
            |rank| {
                let (comm, late, buffer) = set_up(rank, 1);
                let hold = (rank.index == 0).then(|| late.queue.hold());
                let request = comm.start(SUM, buffer);
                if rank.index == 0 {
                    while late.queue.is_idle() {
                        thread::yield_now();
                    }
                    comm.abort();
                    rank.wait_for("go on");
                    drop(hold);
                }
                assert_eq!(request.wait().unwrap_err().error.kind(), ErrorKind::Aborted);
            },
            |job| {
                let complaint = "until rank 0, which was writing its output on their GPU, goes on or dies";
                job.wait_until("a complaint", || job.output(1).contains(complaint).then_some(()));
                assert_eq!(job.status(1), None);
                if dies { job.kill(0) } else { job.signal("go on") }
            },
        );
    }
}

#[test]
fn rank_0_writes_nothing_after_a_call_has_failed_without_it() {
    Job::new(2).run(|rank| {
        let (comm, late, buffer) = set_up(rank, 1);
        let stream = LateStream::new(late);
        let kernel = (rank.index == 0).then(|| stream.hold().unwrap());
        let request = comm.start_in(&Turn::take(&stream, &[&comm]).unwrap(), SUM, buffer);
        if rank.index == 0 {
            rank.wait_for("returned");
            drop(kernel);
            request.wait().unwrap_err();
            return rank.signal("ended");
        }
        thread::sleep(Duration::from_millis(20));
        comm.abort();
        let buffer = request.wait().unwrap_err().buffers;
        rank.signal("returned");
        rank.wait_for("ended");
        assert_eq!(buffer.to_vec().unwrap(), [1; 1000]);
    });
}

#[test]
fn threads_wait_for_their_turns_only_if_they_share_a_chip() {
    for chips in [[1, 1], [1, 2]] {
        Job::new(2).run_as_threads(|rank| {
            let (comm, late, buffer) = set_up(rank, chips[rank.index]);
            let (stream, share) = (LateStream::new(late), chips[0] == chips[1]);
            let take_turn = || Turn::take(&stream, &[&comm]).unwrap();
            let buffer = comm.start_in(&take_turn(), SUM, buffer).wait().unwrap();
            if rank.index == 1 {
                if share {
                    thread::sleep(Duration::from_millis(50))
                } else {
                    drop(rank.wait_for("returned"))
                }
                rank.signal("came");
            }
            let request = comm.start_in(&take_turn(), SUM, buffer);
            if rank.index == 0 {
                assert_eq!(rank.has_heard("came"), share);
                rank.signal("returned");
            }
            assert_eq!(request.wait().unwrap().to_vec().unwrap(), [4; 1000]);
        });
    }
}
