//! Hosts that fall silent, and ranks that only seem to.

use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Op, Result};
use oxccl_tests::{Job, Rank, Running};

use crate::{UNEVEN, exercise, job};

const HOST_TIMEOUT: Duration = Duration::from_secs(4);

/// The manual's promise.
const LIMIT: Duration = Duration::from_millis(HOST_TIMEOUT.as_millis() as u64 * 11 / 10 + 3000);

fn impatient_job() -> Job {
    job(&UNEVEN).env("OXCCL_HOST_TIMEOUT", format!("{}s", HOST_TIMEOUT.as_secs()))
}

fn ranks_on(host: usize) -> impl Iterator<Item = usize> {
    (0..UNEVEN.len()).filter(move |&rank| UNEVEN[rank] == host)
}

/// What the ranks are doing when the host goes. It ends only in an error.
type Pastime = fn(&Communicator) -> Result<()>;

const PASTIMES: [Pastime; 3] = [
    |comm| comm.all_reduce(vec![0f32; 1 << 20], Op::Sum),
    |comm| comm.recv([0u8], (comm.rank() + 1) % comm.size()),
    |comm| {
        thread::sleep(Duration::from_millis(10));
        comm.status()
    },
];

/// Cuts `host` off, and then does `strike`. Every rank that lives must name one across the cut, in time.
fn lose(host: usize, strike: fn(&mut Running, usize)) {
    for pastime in PASTIMES {
        let body = |rank: &Rank| {
            let comm = rank.join_across();
            comm.barrier().unwrap();
            rank.pause("ready");
            let error = std::iter::repeat_with(|| pastime(&comm)).find_map(Result::err).unwrap();
            rank.signal(&format!("noticed {}", rank.index));
            let is_beyond = |other: &usize| (UNEVEN[*other] == host) != (UNEVEN[rank.index] == host);
            let is_named = |other| error.message().starts_with(&format!("rank {other} "));
            assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
            assert!((0..rank.size).filter(is_beyond).any(is_named), "{error}");
        };
        impatient_job().supervise(body, |job| {
            job.at("ready", || ());
            thread::sleep(Duration::from_millis(300));
            job.hosts().cut(host);
            let cut = Instant::now();
            strike(job, host);
            for rank in (0..job.size()).filter(|&rank| job.status(rank).is_none()) {
                job.wait_for(&format!("noticed {rank}"));
            }
            println!("all noticed after {:.1?}", cut.elapsed());
            // Less would mean that something told them.
            assert!((HOST_TIMEOUT / 2..LIMIT).contains(&cut.elapsed()), "{:?}", cut.elapsed());
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_partition_fails_both_sides() {
    lose(1, |_, _| {});
}

/// It is rank 0's, and no packet tells of its end.
#[test]
#[ignore = "needs root"]
fn a_killed_host_fails_the_rest() {
    lose(0, |job, host| {
        // Or the last would see the first die.
        ranks_on(host).for_each(|rank| job.stop(rank));
        ranks_on(host).for_each(|rank| job.kill(rank));
    });
}

/// The ranks call while `disturb` runs, and must get right answers.
fn survives(job: Job, disturb: impl FnOnce(&Running)) {
    job.supervise(
        |rank| {
            let comm = rank.join_across();
            rank.pause("ready");
            let mut data = vec![1u32; 4 << 20];
            comm.all_reduce(&mut data, Op::Sum).unwrap();
            assert!(data.iter().all(|&sum| sum as usize == rank.size));
            exercise(&comm);
        },
        |job| disturb(job),
    );
}

#[test]
#[ignore = "needs root"]
fn a_stopped_host_has_not_vanished() {
    survives(impatient_job(), |job| {
        job.at("ready", || ranks_on(1).for_each(|rank| job.stop(rank)));
        thread::sleep(LIMIT + HOST_TIMEOUT);
        ranks_on(1).for_each(|rank| job.resume(rank));
    });
}

/// It is long enough for the kernel to give up on finding a neighbour, and comes before any data has flowed.
#[test]
#[ignore = "needs root"]
fn an_outage_within_the_host_timeout_is_ridden_out() {
    survives(job(&UNEVEN), |job| {
        job.at("ready", || job.hosts().cut(1));
        thread::sleep(Duration::from_secs(5));
        job.hosts().mend(1);
    });
}

/// All that was sent to it during the outage is lost, and a closed port would tell it that the rest had died.
#[test]
#[ignore = "needs root"]
fn a_rank_that_was_cut_off_learns_that_the_rest_have_shrunk_twice_without_it() {
    let body = |rank: &Rank| {
        let mut comm = rank.join_across();
        rank.pause("joined");
        for _ in (0..2).filter(|_| rank.index != 0) {
            comm = comm.shrink(HOST_TIMEOUT).unwrap().comm;
            assert_eq!(comm.size(), 2);
        }
        rank.pause("shrunk");
        if rank.index == 0 {
            assert_eq!(comm.shrink(Duration::MAX).unwrap_err().kind(), ErrorKind::Excluded);
        }
        rank.pause("refused");
    };
    job(&[0, 1, 2]).env("OXCCL_HOST_TIMEOUT", "2s").supervise(body, |job| {
        job.at("joined", || job.hosts().cut(0));
        job.at("shrunk", || {
            thread::sleep(HOST_TIMEOUT);
            job.hosts().mend(0);
        });
        job.at("refused", || ());
    });
}

#[test]
#[ignore = "needs root"]
fn a_rank_that_is_cut_off_is_not_called_stopped() {
    job(&[0, 1]).supervise(
        |rank| {
            let comm = rank.join_across();
            comm.barrier().unwrap();
            rank.pause("cut");
            comm.set_timeout(Duration::from_millis(500)).unwrap();
            let error = comm.barrier().unwrap_err();
            let culprit = format!("waiting for rank {} (its host does not answer", 1 - rank.index);
            assert!(error.message().contains(&culprit), "{error}");
        },
        |job| job.at("cut", || job.hosts().cut(1)),
    );
}
