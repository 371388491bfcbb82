//! Ranks that die, exit or leave.

use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use oxccl::{ErrorKind, Input, Op, Operation, SharedBuffer};
use oxccl_tests::process::{Listener, fork, stop_on_touching};
use oxccl_tests::{Rank, Running};

use crate::{A_SECOND, LARGE, SET_UP, across_hosts, assert_fails, assert_works, jobs, run, settle, waits};

/// Kills `victim`, and gives each of the others a second to signal that it has noticed.
fn kill_and_time(job: &mut Running, victim: usize) {
    job.kill(victim);
    let death = Instant::now();
    job.signal("dead");
    for rank in (0..job.size()).filter(|&rank| rank != victim) {
        job.wait_for(&format!("noticed {rank}"));
    }
    println!("noticed after {:?}", death.elapsed());
    assert!(death.elapsed() < *A_SECOND, "it took {:?}", death.elapsed());
}

fn signal_noticed(rank: &Rank) {
    rank.signal(&format!("noticed {}", rank.index));
}

/// The others wait for `victim` in every way: from before its death if `early`, or else from after.
fn kill_an_idle_rank(victim: usize, early: bool, last_act: impl Fn(&Rank)) {
    let body = |rank: &Rank| {
        let stages = waits::prepare(|| rank.join());
        if rank.index == victim {
            last_act(rank);
        }
        rank.meet_at("ready");
        rank.signal("ready");
        if rank.index == victim {
            rank.hang();
        } else if !early {
            rank.wait_for("dead");
        }
        let died = format!("rank {victim} died");
        waits::fail_all(&stages, victim, |error| {
            assert_fails(Err::<(), _>(error), ErrorKind::RankLost, &[&died])
        });
        signal_noticed(rank);
    };
    jobs(3, |job| {
        job.supervise(body, |job| {
            job.wait_for("ready");
            settle();
            kill_and_time(job, victim);
        })
    });
}

#[test]
fn a_death_ends_every_kind_of_wait() {
    (0..3).for_each(|victim| kill_an_idle_rank(victim, true, |_| {}));
}

#[test]
fn an_earlier_death_fails_every_kind_of_call() {
    (0..2).for_each(|victim| kill_an_idle_rank(victim, false, |_| {}));
}

#[test]
fn a_forked_child_does_not_hide_its_parents_death() {
    (0..2).for_each(|victim| kill_an_idle_rank(victim, true, |rank| _ = fork(|| rank.hang())));
}

#[test]
fn a_death_half_way_through_a_transfer() {
    for (victim, in_window) in [(0, false), (0, true), (3, false), (2, true)] {
        let body = |rank: &Rank| {
            let comm = rank.join();
            let mut data = SharedBuffer::<u32>::new(LARGE / 4).unwrap();
            let _window = in_window.then(|| comm.register(&data).unwrap());
            if rank.index == victim {
                stop_on_touching(&mut data[LARGE / 8]);
            }
            // A plain sum could hand the page to the kernel, which springs no trap.
            let outcome = comm.all_reduce(&mut data, Op::PreMulSum(1u32.into()));
            assert_fails(outcome, ErrorKind::RankLost, &[&format!("rank {victim} died"), "all_reduce"]);
            signal_noticed(rank);
        };
        jobs(4, |job| {
            job.supervise(body, |job| {
                job.wait_until_stopped(victim);
                kill_and_time(job, victim);
            })
        });
    }
}

#[test]
fn a_death_while_its_window_is_being_mapped_with_a_forked_child_alive() {
    let body = |rank: &Rank| {
        let comm = rank.join();
        if rank.index == 1 {
            fork(|| rank.hang());
            comm.register(&SharedBuffer::<u8>::new(1).unwrap()).unwrap();
            return;
        }
        // The remark on ordinary memory comes just before the ranks tell each other of their parts.
        let (remarked, remark) = mpsc::channel();
        let (go_on, gate) = mpsc::channel::<()>();
        let gate = Mutex::new(gate);
        let pause = Listener(move |_, _| _ = (remarked.send(()), gate.lock().unwrap().recv()));
        let registering =
            thread::spawn(move || tracing::subscriber::with_default(pause, || comm.register(&[0u8])));
        remark.recv().unwrap();
        rank.signal("paused");
        rank.wait_for("dead");
        drop(go_on);
        assert_fails(registering.join().unwrap(), ErrorKind::RankLost, &["rank 1 died"]);
        signal_noticed(rank);
    };
    jobs(2, |job| {
        job.supervise(body, |job| {
            job.wait_for("paused");
            settle();
            kill_and_time(job, 1);
        })
    });
}

#[test]
fn a_rank_that_exits_or_destroys_its_communicator_too_early_is_named() {
    for (exits, phrase) in [(true, "rank 0 exited"), (false, "rank 0 destroyed its communicator")] {
        run(3, |rank| {
            let stages = waits::prepare(|| rank.join());
            rank.meet_at("ready");
            match rank.index {
                0 if exits => std::process::exit(0),
                0 => drop(stages),
                _ => waits::fail_all(&stages, 0, |error| {
                    assert_fails(Err::<(), _>(error), ErrorKind::RankLost, &[phrase])
                }),
            }
            if !exits {
                rank.meet_at("done");
            }
        });
    }
}

#[test]
fn a_rank_that_has_done_its_part_may_go_in_any_way() {
    let body = |rank: &Rank| {
        let comm = rank.join();
        // The late rank shares the root's host, so no other has to pass its data on.
        if [0, 1, 3].contains(&rank.index) {
            comm.gather(Input([rank.index as u8]), 4).unwrap();
            comm.send([rank.index as u8], 4).unwrap();
            match rank.index {
                0 => rank.signal("finished"),
                1 => std::process::exit(0),
                _ => return,
            }
            rank.hang();
        }
        rank.wait_for("gone");
        if rank.index == 2 {
            // Long enough for the root to look at who is still there.
            settle();
            return comm.gather(Input([2u8]), 4).unwrap();
        }
        let mut all = [4u8; 5];
        comm.gather(&mut all, 4).unwrap();
        assert_eq!(all, [0, 1, 2, 3, 4]);
        for from in [0, 1, 3] {
            comm.recv(&mut all[..1], from).unwrap();
            assert_eq!(all[0] as usize, from);
        }
    };
    jobs(5, |job| {
        job.supervise(body, |job| {
            job.wait_for("finished");
            job.kill(0);
            assert!(job.wait(1).success() && job.wait(3).success());
            job.signal("gone");
        })
    });
}

/// Rank 1 is late, and is first in the order of waits. Rank 2 has died.
#[test]
fn a_late_rank_does_not_hide_a_death() {
    for operation in [Operation::Barrier, Operation::AllGather, Operation::Gather { root: 0 }] {
        let body = |rank: &Rank| {
            let comm = rank.join();
            rank.meet_at("ready");
            rank.signal("ready");
            match rank.index {
                0 => {
                    let outcome = match operation {
                        Operation::Barrier => comm.barrier(),
                        _ => comm.run(operation, [0u8; 4]),
                    };
                    assert_fails(outcome, ErrorKind::RankLost, &["rank 2 died"]);
                }
                2 => rank.hang(),
                _ => drop(rank.wait_for("noticed 0")),
            }
            signal_noticed(rank);
        };
        jobs(4, |job| {
            job.env("OXCCL_ALGO", if across_hosts() { "pairwise" } else { "auto" }).supervise(body, |job| {
                job.wait_for("ready");
                kill_and_time(job, 2);
            })
        });
    }
}

/// Rank 0 waits for a rank that is stopped, and so cannot say whether rank 2 may have done its part.
#[test]
fn a_stopped_rank_does_not_hide_a_death() {
    for dies_first in [true, false] {
        let body = |rank: &Rank| {
            let comm = rank.join();
            rank.meet_at("ready");
            if rank.index != 0 {
                rank.signal(&format!("idle {}", rank.index));
                rank.hang();
            }
            rank.wait_for("stopped");
            while dies_first && comm.status().is_ok() {
                thread::sleep(Duration::from_millis(1));
            }
            assert_fails(comm.barrier(), ErrorKind::RankLost, &["rank 2 died"]);
            signal_noticed(rank);
        };
        jobs(4, |job| {
            job.supervise(body, |job| {
                (1..4).for_each(|rank| drop(job.wait_for(&format!("idle {rank}"))));
                [1, 3].into_iter().for_each(|rank| job.stop(rank));
                job.signal("stopped");
                settle();
                job.kill(2);
                // With no other rank on its host, rank 0 cannot know until the stopped ranks answer.
                if !dies_first && matches!(SET_UP.get(), "tcp" | "ofi") {
                    [1, 3].into_iter().for_each(|rank| job.resume(rank));
                }
                let start = Instant::now();
                job.wait_for("noticed 0");
                assert!(start.elapsed() < *A_SECOND, "it took {:?}", start.elapsed());
                [1, 3].into_iter().for_each(|rank| job.kill(rank));
            })
        });
    }
}

#[test]
fn status_shows_a_death_and_ranks_that_do_not_need_the_dead_go_on() {
    let body = |rank: &Rank| {
        let world = rank.join();
        let pair = world.split((rank.index > 0).then_some(0), 0).unwrap();
        world.status().unwrap();
        rank.meet_at("ready");
        rank.signal("ready");
        let Some(pair) = pair else { rank.hang() };
        while world.status().is_ok() {
            thread::sleep(Duration::from_millis(1));
        }
        signal_noticed(rank);
        assert_works(&pair);
        pair.status().unwrap();
        assert_fails(world.status(), ErrorKind::RankLost, &["rank 0 died"]);
        pair.barrier().unwrap();
    };
    jobs(3, |job| {
        job.supervise(body, |job| {
            job.wait_for("ready");
            kill_and_time(job, 0);
        })
    });
}
