//! What a rank uses: descriptors, threads, memory and processor time.

use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Batch, Communicator, Input, Op, Operation, SharedBuffer};
use oxccl_tests::process::{cpu_time, descriptors, limit_descriptors, mappings, shared_memory, threads};
use oxccl_tests::{Job, Rank};
use rustix::process::{Signal, geteuid, set_parent_process_death_signal};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::allocator::HEAP;
use crate::{LARGE, across_hosts, assert_works, heavy_jobs, jobs, measure, run, settle};

const SUM: Operation<'static> = Operation::AllReduce { op: Op::Sum };

/// A split, a window and requests. Every other time the split ends in an error.
fn use_everything(comm: &Communicator, round: usize) {
    let child = comm.split(Some(0), -(comm.rank() as i32)).unwrap().unwrap();
    for comm in [comm, &child] {
        let buffer = SharedBuffer::<u32>::new(10_000).unwrap();
        let _window = comm.register(&buffer).unwrap();
        comm.start(SUM, buffer).wait().unwrap();
    }
    comm.barrier().unwrap();
    if round % 2 == 1 {
        let _pending = child.start(Operation::Recv { from: 0 }, [0u8]);
        child.abort();
    }
}

/// Threads, descriptors and mappings of shared memory.
fn resources_held() -> [usize; 3] {
    // A thread that has been joined is listed a moment longer.
    settle();
    [threads(), descriptors(), mappings("memfd:")]
}

/// A hundred more of `round` leave nothing more behind than the first few did.
fn assert_steady(round: impl Fn(usize)) {
    (0..10).for_each(&round);
    let (held, mapped, heap) = (resources_held(), mappings(""), HEAP.bytes());
    (0..100).for_each(&round);
    assert_eq!(resources_held(), held);
    // The C library keeps a few stacks and arenas for later threads.
    assert!(mappings("") < mapped + 20, "{mapped} mappings became {}", mappings(""));
    // Across hosts, a rank keeps the last journal of each peer that it has had to wait for.
    let allowance = if across_hosts() { 40_000 } else { 800 };
    assert!(HEAP.bytes() < heap + allowance, "{heap} bytes became {}", HEAP.bytes());
}

#[test]
fn communicators_leave_nothing_behind() {
    run(3, |rank| {
        let before = resources_held();
        assert_steady(|round| use_everything(&rank.join(), round));
        assert_eq!(resources_held(), before);
    });
}

#[test]
fn splits_windows_and_requests_leave_nothing_in_a_lasting_communicator() {
    run(3, |rank| {
        let comm = rank.join();
        assert_steady(|round| use_everything(&comm, round));
        // A peer that left sooner would close links that another is still counting.
        rank.meet_at("counted");
    });
}

#[test]
fn a_long_wait_uses_under_5_percent_of_a_core() {
    const WAIT: Duration = Duration::from_millis(1500);
    let body = |rank: &Rank| {
        let comm = rank.join();
        // A transport may connect and allocate on first use, which is no part of a wait.
        assert_works(&comm);
        if rank.index == 1 { comm.send([0u8], 0) } else { comm.recv([0u8], 1) }.unwrap();
        if rank.index == 1 {
            thread::sleep(WAIT);
            comm.send([0u8], 0).unwrap();
            return comm.barrier().unwrap();
        }
        let (start, used) = (Instant::now(), cpu_time());
        let request = comm.start(Operation::Recv { from: 1 }, [0u8]);
        comm.barrier().unwrap();
        request.wait().unwrap();
        let percent = 100.0 * (cpu_time() - used).div_duration_f64(start.elapsed());
        assert!(percent < 5.0, "{percent}%");
        rank.signal_with("figure", &format!("a wait uses {percent:.2}% of a core"));
    };
    jobs(2, |job| measure(job, body));
}

#[test]
fn ranks_that_wait_for_each_other_do_not_keep_each_other_awake() {
    let body = |rank: &Rank| {
        let (comm, peer) = (rank.join(), 1 - rank.index);
        let requests = [peer, rank.index].map(|from| comm.start(Operation::Recv { from }, [0u8]));
        let (start, used) = (Instant::now(), cpu_time());
        thread::sleep(Duration::from_secs(1));
        let percent = 100.0 * (cpu_time() - used).div_duration_f64(start.elapsed());
        [peer, rank.index].into_iter().for_each(|to| comm.send([7u8], to).unwrap());
        assert_eq!(requests.map(|request| request.wait().unwrap()), [[7], [7]]);
        assert!(percent < 5.0, "{percent}%");
    };
    jobs(2, |job| job.run(body));
}

#[test]
fn eight_ranks_on_one_core_sleep_and_do_not_spin() {
    const CALLS: u32 = 500;
    let body = |rank: &Rank| {
        let (allowed, mut one) = (sched_getaffinity(None).unwrap(), CpuSet::new());
        one.set((0..CpuSet::MAX_CPU).find(|&cpu| allowed.is_set(cpu)).unwrap());
        sched_setaffinity(None, &one).unwrap();
        let comm = rank.join();
        assert_works(&comm);
        let (start, used) = (Instant::now(), cpu_time());
        (0..CALLS).for_each(|_| assert_works(&comm));
        let (wall, mut nanoseconds) = (start.elapsed() / CALLS, [(cpu_time() - used).as_nanos() as u64]);
        // Other load stretches the wall time, but not this: what the call would take on an idle core.
        comm.all_reduce(&mut nanoseconds, Op::Sum).unwrap();
        let cpu = Duration::from_nanos(nanoseconds[0]) / CALLS;
        assert!(across_hosts() || cpu < Duration::from_millis(1), "{cpu:?}");

        // Ranks that spun, even politely, would use the core up while rank 0 is away.
        let used = cpu_time();
        if rank.index == 0 {
            thread::sleep(Duration::from_millis(500));
        }
        comm.barrier().unwrap();
        assert!(cpu_time() - used < Duration::from_millis(25), "{:?}", cpu_time() - used);
        rank.signal_with(
            "figure",
            &format!("8 ranks on a core: {wall:?} a call, of which {cpu:?} is theirs"),
        );
    };
    jobs(8, |job| measure(job.env("OXCCL_SPIN", "1s"), body));
}

#[test]
fn the_most_ranks_work_under_the_usual_descriptor_limit() {
    let body = |rank: &Rank| {
        limit_descriptors(1024);
        // Root is excused from the limit on descriptors in flight. A container may have no other user.
        // SAFETY: it touches no memory.
        if geteuid().is_root() && unsafe { libc::setuid(65534) } == 0 {
            set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        }
        let comm = rank.join();
        let mut data = SharedBuffer::<u32>::new(20_000).unwrap();
        let _window = comm.register(&data).unwrap();
        data.fill(1);
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum == 256));
        assert_works(&comm.split(Some(rank.index as u32 % 2), 0).unwrap().unwrap());
    };
    heavy_jobs(256, |job| job.env("OXCCL_TIMEOUT", "3min").deadline(Duration::from_secs(240)).run(body));
}

#[test]
fn a_hundred_live_communicators_work_under_the_usual_descriptor_limit() {
    run(4, |rank| {
        limit_descriptors(1024);
        let mut comms = vec![rank.join()];
        for index in 1..100 {
            comms.push(if index % 2 == 0 {
                rank.join()
            } else {
                comms[index - 1].split(Some(0), 0).unwrap().unwrap()
            });
        }
        let buffer = SharedBuffer::<u32>::new(1).unwrap();
        let _windows: Vec<_> = comms.iter().map(|comm| comm.register(&buffer).unwrap()).collect();
        let requests: Vec<_> =
            comms.iter().zip(0u32..).map(|(comm, index)| comm.start(SUM, [index])).collect();
        requests
            .into_iter()
            .zip(0..)
            .for_each(|(request, index)| assert_eq!(request.wait().unwrap(), [4 * index]));
    });
}

#[test]
fn a_rank_has_under_16_mib_with_large_messages_on_every_channel() {
    let body = |rank: &Rank| {
        let (input, mut output) = (vec![1u32; 2 * LARGE], vec![0u32; 2 * LARGE]);
        let (heap, comm) = (HEAP.bytes(), rank.join());
        comm.all_reduce((&input, &mut output), Op::Sum).unwrap();
        comm.all_to_all((&input, &mut output)).unwrap();
        let mut batch = Batch::new();
        for (peer, block) in output.chunks_mut(input.len() / rank.size).enumerate() {
            batch.add(&comm, Operation::Send { to: peer }, Input(&input[..block.len()])).unwrap();
            batch.add(&comm, Operation::Recv { from: peer }, block).unwrap();
        }
        batch.run().unwrap();
        comm.barrier().unwrap();
        let mut bytes = [(shared_memory() + HEAP.bytes() - heap) as u64];
        comm.all_reduce(&mut bytes, Op::Average).unwrap();
        // The floor shows that the measure sees the buffers at all.
        assert!((256 << 10..16 << 20).contains(&bytes[0]), "{bytes:?}");
        rank.signal_with("figure", &format!("{} KiB a rank; {:?}", bytes[0] >> 10, comm.settings()));
    };
    heavy_jobs(8, |job| measure(job, body));
    heavy_jobs(4, |job| measure(job.env("OXCCL_CHUNK", "2M"), body));
}

/// On one host. Across hosts, a rank that waits exchanges messages with its peer.
#[test]
fn a_warm_blocking_call_allocates_nothing() {
    // Where there are cores to spare, a later call might be the one that starts the helpers.
    Job::new(3).env("OXCCL_THREADS", "1").run(|rank| {
        let comm = rank.join();
        let (mut ordinary, mut registered) = (vec![0u32; 600_000], SharedBuffer::new(600_000).unwrap());
        let _window = comm.register(&registered).unwrap();
        let mut every_call = || {
            for (data, count) in [(0, 1), (0, 200_000), (1, 200_000)] {
                let (data, counts) =
                    (&mut [&mut ordinary[..], &mut registered[..]][data][..3 * count], [count; 3]);
                comm.all_reduce(&mut *data, Op::Sum)?;
                comm.reduce(&mut *data, Op::Average, 1)?;
                comm.reduce_scatter_v(&mut *data, Op::Max, &counts)?;
                comm.all_gather(&mut *data)?;
                comm.broadcast(&mut *data, 2)?;
                comm.all_to_all_v(&mut *data, &counts, &counts)?;
                let rooted = &mut data[..if rank.index == 0 { 3 * count } else { count }];
                comm.gather(&mut *rooted, 0)?;
                comm.scatter_v(rooted, 0, &counts)?;
                match rank.index {
                    0 => comm.send(data, 1)?,
                    1 => comm.recv(data, 0)?,
                    _ => settle(),
                }
            }
            comm.barrier()
        };
        every_call().unwrap();
        let before = HEAP.allocations();
        every_call().unwrap();
        assert_eq!(HEAP.allocations(), before);
    });
}

#[test]
fn warm_batches_requests_and_tagged_calls_allocate_nothing() {
    Job::new(2).env("OXCCL_THREADS", "1").run(|rank| {
        let (comm, peer) = (rank.join(), 1 - rank.index);
        let (input, mut output) = (vec![1u32; 100_000], vec![0u32; 100_000]);
        let mut every_call = || {
            for count in [1, 1000, 100_000] {
                for (send, receive) in [
                    (Operation::Send { to: peer }, Operation::Recv { from: peer }),
                    (
                        Operation::SendTagged { to: peer, tag: 1 },
                        Operation::RecvTagged { from: None, tag: 1 },
                    ),
                ] {
                    let mut batch = Batch::new();
                    batch.add(&comm, receive, &mut output[..count])?;
                    batch.add(&comm, send, Input(&input[..count]))?;
                    batch.add(&comm, Operation::AllGatherV { counts: &[1, 2] }, [0u8; 3])?;
                    batch.run()?;
                    let requests =
                        (comm.start(receive, [0u8]), comm.start(send, Input([1u8])), comm.start(SUM, [1u32]));
                    assert_eq!((requests.0.wait()?, requests.2.wait()?), ([1], [2]));
                    requests.1.wait()?;
                }
            }
            comm.barrier()
        };
        // A queue grows when a call first has to wait in it, and which call does is chance.
        let has_settled = (0..100).any(|_| {
            let before = HEAP.allocations();
            every_call().unwrap();
            let mut allocations = [(HEAP.allocations() - before) as u64];
            comm.all_reduce(&mut allocations, Op::Max).unwrap();
            allocations == [0]
        });
        assert!(has_settled);
    });
}
