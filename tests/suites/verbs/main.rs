//! What shows only on a real RDMA stack. `tests/run.sh verbs` runs these in the guest of `guest.sh`.

use std::env;
use std::fs;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Input, Op, Result, SharedBuffer};
use oxccl_tests::process::{assert_succeeds, fork};
use oxccl_tests::{Job, Rank};
use rustix::process::{DumpableBehavior, Resource, Rlimit, geteuid, set_dumpable_behavior, setrlimit};

const COUNT: usize = 1 << 18;

/// Each rank is on a host of its own, with one NIC: `roceN` for rank N.
fn job(size: usize) -> Job {
    let on_own_host = |job: Job, rank: usize| {
        job.rank_env(rank, "OXCCL_HOST_ID", rank.to_string()).rank_env(
            rank,
            "OXCCL_OFI_NICS",
            format!("roce{rank}"),
        )
    };
    (0..size).fold(Job::new(size), on_own_host).env("OXCCL_IFACE", "lo")
}

fn assert_works_over(comm: &Communicator, transport: &str) {
    assert!(comm.transport().unwrap().contains(transport), "{:?}", comm.transport());
    let mut shared = SharedBuffer::<u32>::new(COUNT).unwrap();
    let _window = comm.register(&shared).unwrap();
    for data in [&mut vec![0; 3][..], &mut vec![0; COUNT], &mut shared] {
        data.fill(1);
        comm.all_reduce(&mut *data, Op::Sum).unwrap();
        assert!(data.iter().all(|&sum| sum as usize == comm.size()));
    }
}

/// Takes a NIC off the switch until it is dropped. Its link stays up.
struct Cut(String);

impl Cut {
    fn new(nic: usize) -> Self {
        let port = format!("port{nic}");
        ip(&["link", "set", &port, "nomaster"]);
        Self(port)
    }
}

impl Drop for Cut {
    fn drop(&mut self) {
        ip(&["link", "set", &self.0, "master", "switch"]);
        ip(&["neighbour", "flush", "all"]);
    }
}

fn ip(arguments: &[&str]) {
    assert!(Command::new("ip").args(arguments).status().unwrap().success());
}

/// Runs a job whose ranks start once that NIC has been cut off, and checks rank 0's output.
fn with_cut(job: Job, nic: usize, body: impl FnOnce(&Rank), check: impl FnOnce(String)) {
    let body = |rank: &Rank| {
        rank.pause("cut");
        let start = Instant::now();
        body(rank);
        assert!(start.elapsed() < Duration::from_secs(20), "{:?}", start.elapsed());
    };
    job.supervise(body, |job| {
        let _cut = job.at("cut", || Cut::new(nic));
        job.finish();
        check(job.output(0));
    });
}

fn assert_one_warning(output: &str, phrase: &str) {
    let warnings: Vec<_> = output.lines().filter(|line| line.contains(" warn: ")).collect();
    assert!(matches!(warnings[..], [warning] if warning.contains(phrase)), "{output}");
}

fn limit_locked_memory(kib: u64) {
    assert!(!geteuid().is_root(), "root may lock any amount");
    setrlimit(Resource::Memlock, Rlimit { current: Some(kib << 10), maximum: Some(kib << 10) }).unwrap();
}

/// As after a change of user. This kernel then closes `/proc/self/auxv` to the process.
#[test]
#[ignore = "needs the guest"]
fn as_a_user_a_process_that_cannot_be_dumped_works() {
    job(2).run(|rank| {
        set_dumpable_behavior(DumpableBehavior::NotDumpable).unwrap();
        assert_works_over(&rank.join(), "provider verbs");
    });
}

#[test]
#[ignore = "needs the guest"]
fn joined_nics_carry_the_data_whatever_fi_provider_calls_verbs() {
    let sent = || {
        let text = fs::read_to_string("/sys/class/infiniband/roce1/ports/1/hw_counters/sent_pkts").unwrap();
        text.trim().parse::<usize>().unwrap()
    };
    for provider in ["verbs", "verbs;ofi_rxm"] {
        job(2).env("FI_PROVIDER", provider).run(|rank| {
            let before = sent();
            assert_works_over(&rank.join(), &format!("provider verbs on roce{}", rank.index));
            assert!(sent() - before > 4 * COUNT / 4096);
        });
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_nic_that_is_cut_off_is_named_and_auto_falls_back_once() {
    let twice = |rank: &Rank| (0..2).for_each(|_| assert_works_over(&rank.join(), "tcp: TCP"));
    with_cut(job(2), 1, twice, |output| assert_one_warning(&output, "cannot reach rank 1 from NIC roce0"));
    let fails = |rank: &Rank| {
        let error = Communicator::from_env().unwrap_err().to_string();
        assert!(
            error.contains("on rank 0, libfabric cannot reach rank 1 from NIC roce0"),
            "{}: {error}",
            rank.index
        );
    };
    with_cut(job(2).env("OXCCL_TRANSPORT", "ofi"), 1, fails, drop);
}

#[test]
#[ignore = "needs the guest"]
fn spare_nics_are_used_unless_they_are_cut_off() {
    let with_all = || job(2).env("OXCCL_OFI_NICS", "auto");
    with_all().run(|rank| {
        assert_works_over(&rank.join(), ["on roce0 and roce2", "on roce1 and roce3"][rank.index])
    });
    let body = |rank: &Rank| assert_works_over(&rank.join(), &format!("on roce{}, ", rank.index));
    with_cut(with_all(), 3, body, |output| {
        assert_one_warning(&output, "fewer NICs: libfabric cannot reach rank 1 from NIC roce2")
    });
}

#[test]
#[ignore = "needs the guest"]
fn as_a_user_any_limit_on_locked_memory_either_works_or_is_named() {
    for limit in [0, 64, 2048, 4096] {
        let named = format!("`ulimit -l` is {limit} KiB");
        let falls_back = |_: &Rank| {
            limit_locked_memory(limit);
            assert_works_over(&Communicator::from_env().unwrap(), "tcp: TCP");
        };
        job(2).supervise(falls_back, |job| {
            job.finish();
            assert_one_warning(&job.output(0), &named);
        });
    }
    job(2).env("OXCCL_TRANSPORT", "ofi").run(|_| {
        limit_locked_memory(64);
        let error = Communicator::from_env().unwrap_err().to_string();
        assert!(error.contains("`ulimit -l` is 64 KiB") && error.contains("roce0"), "{error}");
    });
    for limit in [4608, 8192, 12_000, 38_000] {
        job(3).run(|_| {
            limit_locked_memory(limit);
            (0..2)
                .map(|_| Communicator::from_env().unwrap())
                .for_each(|comm| assert_works_over(&comm, "provider verbs"));
        });
    }
}

#[test]
#[ignore = "needs the guest"]
fn a_forked_child_falls_back_at_once() {
    job(2).run(|rank| {
        let parent = rank.join();
        assert_succeeds(fork(|| {
            let start = Instant::now();
            assert_works_over(&rank.join_across(), "tcp: TCP");
            assert!(start.elapsed() < Duration::from_secs(6));
        }));
        assert_works_over(&parent, "provider verbs");
    });
}

#[test]
#[ignore = "needs the guest"]
fn a_part_of_a_job_keeps_its_nics() {
    job(4).env("OXCCL_OFI_NICS", "auto").run(|rank| {
        let whole = rank.join();
        let half = whole.split(Some(rank.index as u32 / 2), 0).unwrap().unwrap();
        assert_works_over(&half, &format!("on roce{}, ", rank.index));
    });
}

/// One of the calls that are under way when a rank is killed.
fn call(comm: &Communicator, kind: usize, data: &mut [u32]) -> Result<()> {
    data.fill(1);
    match kind % 4 {
        0 if comm.rank() == 0 => comm.gather(&mut data[..comm.size()], 0),
        0 => comm.gather(Input(&data[..1]), 0),
        1 => comm.reduce(&mut data[..16 << 10], Op::Sum, 0),
        2 => comm.all_reduce(data, Op::Sum),
        _ => comm.all_to_all(&mut data[..comm.size() << 15]),
    }
}

/// A job's ranks are killed one after another, so that each kill meets endpoints that have survived the last.
#[test]
#[ignore = "needs the guest"]
fn survivors_name_a_killed_rank_get_their_buffers_back_and_shrink() {
    const SIZE: usize = 7;
    const KILLS_PER_JOB: usize = 5;
    let kills: usize = env::var("TEST_KILLS").map_or(10, |kills| kills.parse().unwrap());
    for trial in 0..kills.div_ceil(KILLS_PER_JOB) {
        let victim = |kill: usize| (trial + 3 * kill) % SIZE;
        let body = |rank: &Rank| {
            let (mut comm, mut alive) = (rank.join(), Vec::from_iter(0..SIZE));
            let (mut shared, mut plain) = (SharedBuffer::<u32>::new(COUNT).unwrap(), vec![0; COUNT]);
            for kill in 0..KILLS_PER_JOB {
                let _window = comm.register(&shared).unwrap();
                let data = if (trial + kill) % 3 == 0 { &mut plain[..] } else { &mut shared[..] };
                call(&comm, trial + kill, data).unwrap();
                rank.signal(&format!("running {kill} {}", rank.index));
                let error = loop {
                    if let Err(error) = call(&comm, trial + kill, data) {
                        break error;
                    }
                };
                data.fill(7);
                let dead = alive.iter().position(|&rank| rank == victim(kill)).unwrap();
                assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
                assert!(error.to_string().contains(&format!("rank {dead} died")), "{error}");
                alive.remove(dead);
                comm = comm.shrink(Duration::from_secs(30)).unwrap().comm;
                let mut count = [1];
                comm.all_reduce(&mut count, Op::Sum).unwrap();
                assert_eq!(count, [alive.len() as u32]);
                assert!(
                    data.iter().all(|&element| element == 7),
                    "a NIC has written a buffer after its call"
                );
            }
        };
        let job = Job::new(SIZE).env("OXCCL_TRANSPORT", "ofi").env("OXCCL_TIMEOUT", "60s");
        job.deadline(Duration::from_secs(120)).supervise(body, |job| {
            let mut alive = Vec::from_iter(0..SIZE);
            for kill in 0..KILLS_PER_JOB {
                alive.iter().for_each(|rank| drop(job.wait_for(&format!("running {kill} {rank}"))));
                thread::sleep(Duration::from_millis(fastrand::u64(..100)));
                job.kill(victim(kill));
                alive.retain(|&rank| rank != victim(kill));
            }
        });
    }
}
