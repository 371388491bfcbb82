//! Start-ups that go wrong.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};
use std::{fs, thread};

use oxccl::{Communicator, ErrorKind, UniqueId, settings};
use oxccl_tests::process::{descriptors, limit_descriptors};
use oxccl_tests::{Job, Rank};

use crate::{assert_fails, assert_works, jobs, join_impatiently, measure, run, settle};

/// With these variables on rank 1, both of two ranks must be told of the clash.
fn clash(name: &str, value: &str, message: &str) {
    jobs(2, |job| {
        job.rank_env(1, name, value)
            .run(|_| assert_fails(Communicator::from_env(), ErrorKind::Mismatch, &[message]))
    });
}

#[test]
fn ranks_with_different_sizes_or_settings() {
    clash(settings::SIZE, "3", "rank 1 says that there are 3 ranks, but rank 0 says 2");
    clash("OXCCL_ALGO", "two-shot", "OXCCL_ALGO is auto on rank 0, but two_shot on rank 1");
    clash("OXCCL_CHUNK", "1984k", "on rank 0, but 1984 KiB on rank 1");
}

#[test]
fn two_processes_with_one_rank() {
    clash(settings::RANK, "0", "two processes or threads claim to be rank 0");
    jobs(3, |job| {
        job.rank_env(2, settings::RANK, "1")
            .run(|_| assert_fails(Communicator::from_env(), ErrorKind::Mismatch, &["claim to be rank 1"]))
    });
}

#[test]
fn settings_that_may_differ_or_are_only_spelt_differently() {
    jobs(2, |job| {
        let job = job.rank_env(0, "OXCCL_CHUNK", "64k").rank_env(1, "OXCCL_CHUNK", "65536");
        let job = job.rank_env(1, "OXCCL_ISA", "portable").rank_env(1, "OXCCL_SPIN", "off");
        job.run(|rank| assert_works(&rank.join()));
    });
}

#[test]
fn a_timeout_lists_the_missing_ranks_on_every_rank() {
    for impatient in [0, 2] {
        run(4, |rank| {
            rank.meet_at("started");
            let outcome = match rank.index {
                1 | 3 => return,
                index if index == impatient => join_impatiently(rank),
                _ => Communicator::from_env(),
            };
            let message = &crate::with_short_timeout(
                "timed out after TIME (OXCCL_TIMEOUT), waiting for rank 1, rank 3",
            );
            assert_fails(outcome, ErrorKind::Timeout, &[message]);
        });
    }
}

#[test]
fn a_warning_says_who_is_missing_as_early_as_was_asked() {
    for (early, late) in [(0, 1), (1, 0)] {
        let body = |rank: &Rank| {
            if rank.index == late {
                rank.wait_for("warned");
            }
            assert_works(&rank.join());
        };
        Job::new(2).rank_env(early, "OXCCL_WARN_AFTER", "100ms").supervise(body, |job| {
            let warning = format!("start-up has waited 100 ms for rank {late}");
            job.wait_until("the warning", || job.output(early).contains(&warning).then_some(()));
            job.signal("warned");
            job.finish();
            assert_eq!(job.output(early).matches("has waited 100 ms for").count(), 1);
        });
    }
}

#[test]
fn a_timeout_without_rank_0() {
    run(2, |rank| {
        if rank.index == 1 {
            assert_fails(join_impatiently(rank), ErrorKind::Timeout, &["waiting for rank 0"]);
        }
    });
}

#[test]
fn a_death_while_others_are_still_awaited() {
    for victim in [0, 1] {
        let body = |rank: &Rank| {
            if rank.index < 3 {
                assert_fails(
                    Communicator::from_env(),
                    ErrorKind::RankLost,
                    &[&format!("rank {victim} died")],
                );
            }
        };
        jobs(4, |job| {
            job.supervise(body, |job| {
                let sockets = || {
                    let files = fs::read_dir(format!("/proc/{}/fd", job.pid(0).as_raw_pid())).unwrap();
                    let targets = files.flatten().filter_map(|file| fs::read_link(file.path()).ok());
                    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
                };
                job.wait_until("rank 0 has a listener and two callers", || (sockets() >= 3).then_some(()));
                settle();
                job.kill(victim);
                let death = Instant::now();
                job.finish();
                assert!(death.elapsed() < *crate::A_SECOND);
            })
        });
    }
}

#[test]
fn the_wrong_secret_is_turned_away_and_takes_no_ranks_place() {
    run(2, |rank| {
        if rank.index == 1 {
            let id = rank.id().to_string();
            let mut fields: Vec<_> = id.split('-').collect();
            fields[2] = "0123456789abcdef0123456789abcdef";
            let outcome = Communicator::join(&fields.join("-").parse().unwrap(), 1, 2);
            assert_fails(outcome, ErrorKind::InvalidArgument, &["wrong secret"]);
        }
        assert_works(&rank.join());
    });
}

/// It knows the name of the Unix socket, so it is for one host only.
#[test]
fn stray_connections_do_not_disturb_a_start_up() {
    Job::new(2).run(|rank| {
        let mut strays = Vec::new();
        if rank.index == 1 {
            let name = format!("oxccl-{}", rank.id().to_string().split('-').nth(1).unwrap());
            let address = SocketAddr::from_abstract_name(name).unwrap();
            let connect = || loop {
                match UnixStream::connect_addr(&address) {
                    Ok(stream) => break stream,
                    Err(_) => thread::sleep(Duration::from_millis(1)),
                }
            };
            let (unproven, oversized) = ([&[1, 72, 0, 0, 0], &[0; 72][..]].concat(), [1, 255, 255, 255, 255]);
            for garbage in [b"GET / HTTP/1.1\r\n\r\n", &unproven[..], &oversized, &[1, 0, 0, 0, 0], &[0; 999]]
            {
                let mut stream = connect();
                stream.write_all(garbage).unwrap();
                // It returns when rank 0 hangs up.
                let _ = stream.read_to_end(&mut Vec::new());
            }
            drop(connect());
            strays.extend((0..200).map(|_| connect()));
            strays[199].write_all(&unproven[..9]).unwrap();
        }
        assert_works(&rank.join());
    });
}

#[test]
fn an_id_outlives_its_maker_who_is_no_rank_and_can_be_used_again() {
    let body = |rank: &Rank| {
        if rank.index == 2 {
            return rank.signal_with("id", &UniqueId::new().unwrap().to_string());
        }
        rank.wait_for("its maker has gone");
        let id = rank.wait_for("id").parse().unwrap();
        let join = |round| Communicator::join(&id, (rank.index + round) % 2, 2).unwrap();
        (0..20).map(join).collect::<Vec<_>>().iter().for_each(assert_works);
    };
    jobs(3, |job| {
        job.supervise(body, |job| {
            assert!(job.wait(2).success());
            job.signal("its maker has gone");
        })
    });
}

#[test]
fn four_ranks_start_again_and_again() {
    let body = |rank: &Rank| {
        let mut times: [_; 21] = std::array::from_fn(|round| {
            rank.meet_at(&format!("round {round}"));
            let start = Instant::now();
            assert_works(&rank.join());
            start.elapsed()
        });
        times.sort();
        rank.signal_with("figure", &format!("4 ranks start and make a call in {:?}", times[10]));
    };
    jobs(4, |job| measure(job, body));
}

#[test]
fn too_few_descriptors_fail_every_rank_and_leak_none() {
    for poor in 0..2 {
        run(2, |rank| {
            let before = descriptors();
            for spare in 0.. {
                rank.meet_at(&format!("before {spare}"));
                let limit = limit_descriptors((before + if rank.index == poor { spare } else { 100 }) as u64);
                let outcome = join_impatiently(rank);
                limit_descriptors(limit);
                // The first call connects, which takes a descriptor of the peer's too.
                rank.meet_at(&format!("after {spare}"));
                match outcome {
                    Ok(comm) => return assert_works(&comm),
                    Err(_) if rank.index != poor => {}
                    failure => assert_fails(failure, ErrorKind::System, &["Too many open files"]),
                }
                assert!(descriptors() == before && spare < 16);
            }
        });
    }
}

#[test]
fn time_spent_suspended_does_not_count_against_a_start_up() {
    let body = |rank: &Rank| {
        if rank.index == 1 {
            rank.wait_for("resumed");
            settle();
        }
        rank.signal(&format!("joining {}", rank.index));
        assert_works(&rank.join());
    };
    Job::new(2).env("OXCCL_TIMEOUT", "3s").supervise(body, |job| {
        job.wait_for("joining 0");
        settle();
        job.stop(0);
        thread::sleep(Duration::from_millis(3200));
        job.resume(0);
        job.signal("resumed");
    });
}
