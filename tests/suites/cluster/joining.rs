//! Who may join a job, where it listens, and start-ups on unusual networks.

use std::net::{IpAddr, SocketAddr};
use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Result, Settings, UniqueId};
use oxccl_testkit::hosts::{Hosts, PORTS, Plan, hold_back_data};
use oxccl_tests::leaving::LATE;
use oxccl_tests::{Job, Rank, Running};

use crate::{UNEVEN, exercise, exercise_with, job, job_with};

const PORT: u16 = 29400;
const NOBODY: u32 = 65534;

/// Joins by plain variables, at the host that the supervisor [names](name_host).
fn join_at_address(rank: &Rank) -> Result<Communicator> {
    join_at(&rank.wait_for("host"))
}

fn join_at(host: &str) -> Result<Communicator> {
    // SAFETY: the only other thread is the harness's, which waits for this one.
    unsafe {
        std::env::remove_var("OXCCL_ID");
        std::env::set_var("OXCCL_ADDR", format!("{host}:{PORT}"));
    }
    Communicator::from_env()
}

fn name_host(job: &Running) {
    job.signal_with("host", &job.hosts().ip(0).to_string());
}

fn await_listeners(job: &Running, host: usize) -> Vec<SocketAddr> {
    job.wait_until("a listener", || Some(job.hosts().listeners(host)).filter(|all| !all.is_empty()))
}

fn become_nobody() {
    // SAFETY: it touches no memory.
    assert_eq!(unsafe { libc::setuid(NOBODY) }, 0);
}

#[test]
#[ignore = "needs root"]
fn rank_0_listens_only_at_the_address_that_it_was_given() {
    for (given, secret) in [("127.0.0.1", ""), ("localhost", "s"), ("eth0", "s"), ("eth0", "")] {
        let body = |rank: &Rank| {
            if rank.index == 1 {
                rank.wait_for("come");
            }
            join_at_address(rank).unwrap().barrier().unwrap();
        };
        job_with(&[0, 0], Plan::second_network).env("OXCCL_SECRET", secret).supervise(body, |job| {
            let own = job.hosts().ip(0);
            job.signal_with("host", &given.replace("eth0", &own.to_string()));
            let is_given = |ip: IpAddr| if given == "eth0" { ip == own } else { ip.is_loopback() };
            let listeners = await_listeners(job, 0);
            assert!(listeners.iter().all(|at| is_given(at.ip()) && at.port() == PORT), "{listeners:?}");
            job.signal("come");
        });
    }
}

#[test]
#[ignore = "needs root"]
fn a_shrink_listens_only_where_the_job_does() {
    let body = |rank: &Rank| {
        let comm = join_at_address(rank).unwrap();
        if rank.index == 1 {
            // The job has the first two ports, so this holds up only the new start-up.
            hold_back_data(&Vec::from_iter(20002..20010), LATE);
        }
        rank.pause("joined");
        assert_eq!(comm.shrink(Duration::MAX).unwrap().comm.size(), 3);
    };
    job_with(&[0, 1, 2], Plan::second_network).env("OXCCL_PORTS", PORTS).env("OXCCL_SECRET", "s").supervise(
        body,
        |job| {
            name_host(job);
            job.at("joined", || ());
            let (hosts, mut seen) = (job.hosts(), Vec::new());
            job.wait_until("the end of rank 0", || {
                seen.extend(hosts.listeners(0).into_iter().filter(|at| at.port() > 20001));
                job.status(0)
            });
            assert!(!seen.is_empty() && seen.iter().all(|at| at.ip() == hosts.ip(0)), "{seen:?}");
        },
    );
}

#[test]
#[ignore = "needs root"]
fn with_no_secret_a_job_across_hosts_is_refused_on_every_rank() {
    let body = |rank: &Rank| {
        if rank.index == 1 {
            rank.wait_for("come");
        }
        let error = join_at_address(rank).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidUsage, "{error}");
        assert!(
            error.message().contains("the same OXCCL_SECRET") && error.message().contains("OXCCL_OPEN=on")
        );
    };
    job(&[0, 1]).supervise(body, |job| {
        name_host(job);
        await_listeners(job, 0);
        job.signal("come");
    });
    // Even if rank 0 never comes.
    job(&[0, 1]).supervise(
        |rank| {
            if rank.index == 1 {
                body(rank)
            }
        },
        |job| {
            name_host(job);
            job.signal("come");
        },
    );
}

#[test]
#[ignore = "needs root"]
fn encryption_needs_a_secret_even_in_an_open_job() {
    let body = |rank: &Rank| {
        let error = join_at_address(rank).unwrap_err();
        assert!(error.message().contains("OXCCL_ENCRYPT is on, but the job has no secret"), "{error}");
    };
    job(&[0, 1]).env("OXCCL_OPEN", "on").env("OXCCL_ENCRYPT", "on").supervise(body, |job| name_host(job));
}

#[test]
#[ignore = "needs root"]
fn a_secret_or_the_open_setting_lets_other_hosts_and_users_join() {
    for (name, value) in [("OXCCL_SECRET", "s"), ("OXCCL_OPEN", "on")] {
        let body = |rank: &Rank| {
            let host = rank.wait_for("host");
            if rank.index == 1 {
                become_nobody();
            }
            exercise_with(&join_at(&host).unwrap(), &[8]);
        };
        job(&[0, 0, 1]).env(name, value).supervise(body, |job| name_host(job));
    }
}

/// The stranger is the third process. Spelled as rank 0 spells it, the host is reached by a Unix socket.
#[test]
#[ignore = "needs root"]
fn with_no_secret_another_user_can_neither_join_nor_pose_as_rank_0() {
    for spelling in ["127.0.0.1", "localhost"] {
        let body = |rank: &Rank| match rank.index {
            2 => {
                become_nobody();
                let error = join_at(spelling).unwrap_err();
                assert!(error.message().contains("rank 0 belongs to another user"), "{error}");
            }
            index => {
                if index == 1 {
                    rank.wait_for("refused");
                }
                join_at("127.0.0.1").unwrap().barrier().unwrap();
            }
        };
        job(&[0; 3]).env("OXCCL_SIZE", "2").rank_env(2, "OXCCL_RANK", "1").supervise(body, |job| {
            assert!(job.wait(2).success());
            job.signal("refused");
        });

        let body = |rank: &Rank| {
            if rank.index == 0 {
                become_nobody();
            }
            let error = join_at(["127.0.0.1", spelling][rank.index]).unwrap_err();
            assert!(error.message().contains("rank 0 belongs to another user"), "{error}");
        };
        job(&[0; 2]).rank_env(0, "OXCCL_OPEN", "on").supervise(body, |job| {
            assert!(job.wait(1).success());
            job.kill(0);
        });
    }
}

#[test]
#[ignore = "needs root"]
fn an_id_is_of_no_use_on_another_host_without_the_secret() {
    let body = |rank: &Rank| {
        if rank.index == 0 {
            rank.signal_with("id", &UniqueId::new().unwrap().to_string());
        }
        let id = rank.wait_for("id").parse().unwrap();
        if rank.index == 2 {
            let error = Communicator::join(&id, 1, 2).unwrap_err();
            assert!(error.message().contains("OXCCL_SECRET differs"), "{error}");
            return rank.signal("refused");
        } else if rank.index == 1 {
            rank.wait_for("refused");
        }
        Communicator::join(&id, rank.index, 2).unwrap().barrier().unwrap();
    };
    job(&[0, 1, 2]).env("OXCCL_SECRET", "ours").rank_env(2, "OXCCL_SECRET", "").run(body);
}

#[test]
#[ignore = "needs root"]
fn an_address_that_is_not_rank_0s_is_named_at_once() {
    let body = |rank: &Rank| {
        let error = (rank.index == 0).then(|| join_at_address(rank).unwrap_err());
        assert!(
            error.iter().all(|error| error.message().contains("which is no address of its host")),
            "{error:?}"
        );
    };
    job(&[1, 0]).env("OXCCL_SECRET", "s").supervise(body, |job| name_host(job));
}

#[test]
#[ignore = "needs root"]
fn one_host_with_only_ipv6_runs_over_tcp() {
    job_with(&[0, 0], Plan::ipv6_only).env("OXCCL_TRANSPORT", "tcp").run(|rank| {
        let comm = rank.join();
        assert!(comm.transport().unwrap().contains("[::1]"));
        exercise_with(&comm, &[8]);
    });
    job_with(&[0, 0], Plan::ipv6_only).run(|rank| {
        let mut settings = Settings::default();
        settings.set("OXCCL_TRANSPORT", "tcp").unwrap();
        exercise_with(&rank.join().split_with(Some(0), 0, &settings).unwrap().unwrap(), &[8]);
    });
}

#[test]
#[ignore = "needs root"]
fn hosts_with_only_link_local_addresses() {
    job_with(&UNEVEN, |plan| plan.link_local_only().dead_link()).run(|rank| {
        let comm = rank.join_across();
        assert!(comm.transport().unwrap().contains("[fe80:"));
        exercise(&comm);
        exercise_with(&comm.shrink(Duration::MAX).unwrap().comm, &[8]);
    });
}

/// `TEST_START_UPS` sets how many.
#[test]
#[ignore = "needs root"]
fn start_ups_and_last_calls_get_through_a_loss_of_one_packet_in_ten() {
    let count = std::env::var("TEST_START_UPS").map_or(3, |count| count.parse().unwrap());
    let job =
        Job::on_hosts(Hosts::plan(4).lossy(10), &[0, 1, 2, 3]).deadline(Duration::from_secs(60 * count));
    job.env("OXCCL_TIMEOUT", "30s").run(|rank| {
        for round in 0..count {
            rank.signal(&format!("ready {round} {}", rank.index));
            (0..rank.size).for_each(|other| drop(rank.wait_for(&format!("ready {round} {other}"))));
            if rank.index == 1 {
                rank.signal_with(&format!("id {round}"), &UniqueId::new().unwrap().to_string());
            }
            let (id, start) = (rank.wait_for(&format!("id {round}")).parse().unwrap(), Instant::now());
            let comm = Communicator::join(&id, rank.index, rank.size).unwrap();
            let joined = start.elapsed();
            comm.barrier().unwrap();
            println!("joined after {joined:.1?}, and through a barrier after {:.1?}", start.elapsed());
            comm.status().unwrap();
        }
    });
}
