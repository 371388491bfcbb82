//! Start-ups in the background, and settings for one communicator.

use std::thread;

use oxccl::{Communicator, ErrorKind, Joining, Settings};
use oxccl_tests::Rank;
use oxccl_tests::process::{descriptors, threads};

use crate::{assert_fails, assert_works, run, settle};

fn start(rank: &Rank, size: usize) -> Joining {
    Communicator::start_join(&rank.id(), rank.index, size, &Settings::from_env().unwrap()).unwrap()
}

fn with(name: &str, value: &str) -> Settings {
    let mut settings = Settings::from_env().unwrap();
    settings.set(name, value).unwrap();
    settings
}

#[test]
fn a_start_up_is_polled_until_the_last_rank_comes() {
    run(3, |rank| {
        if rank.index == 2 {
            (0..2).for_each(|early| drop(rank.wait_for(&format!("polled {early}"))));
        }
        let joining = Communicator::start_from_env(&Settings::from_env().unwrap()).unwrap();
        if rank.index < 2 {
            settle();
            assert!(!joining.is_done());
            rank.signal(&format!("polled {}", rank.index));
        }
        while !joining.is_done() {
            settle();
        }
        let comm = joining.wait().unwrap();
        assert_fails(joining.wait(), ErrorKind::InvalidUsage, &["already"]);
        drop(joining);
        assert_works(&comm);
    });
}

#[test]
fn an_abort_ends_the_start_up_on_all_who_have_met_and_leaves_nothing() {
    for quitter in 0..2 {
        run(2, |rank| {
            let before = [threads(), descriptors()];
            rank.meet_at("ready");
            let joining = start(rank, 3);
            thread::scope(|scope| {
                if rank.index == quitter {
                    scope.spawn(|| {
                        // Ample for the two to meet.
                        (0..6).for_each(|_| settle());
                        joining.abort();
                    });
                }
                let words = format!("rank {quitter} aborted the start-up");
                assert_fails(joining.wait(), ErrorKind::Aborted, &[&words]);
            });
            drop(joining);
            settle();
            assert_eq!([threads(), descriptors()], before);
            rank.meet_at("aborted");
            assert_works(&rank.join());
        });
    }
}

#[test]
fn a_rank_that_has_met_nobody_can_abort() {
    run(2, |rank| {
        if rank.index == 1 {
            let joining = start(rank, 2);
            settle();
            joining.abort();
            assert_fails(joining.wait(), ErrorKind::Aborted, &["rank 1 aborted the start-up"]);
        }
    });
}

#[test]
fn dropping_a_start_up_that_has_succeeded_tells_the_peers() {
    run(2, |rank| {
        let joining = start(rank, 2);
        if rank.index == 0 {
            rank.wait_for("joined");
            while !joining.is_done() {
                settle();
            }
            return drop(joining);
        }
        let comm = joining.wait().unwrap();
        rank.signal("joined");
        assert_fails(comm.barrier(), ErrorKind::Aborted, &["rank 0 aborted the start-up"]);
    });
}

#[test]
fn each_communicator_keeps_its_own_settings() {
    run(2, |rank| {
        let parent = Communicator::from_env_with(&with("OXCCL_CHUNK", "64k")).unwrap();
        let child = parent.split_with(Some(0), 0, &with("OXCCL_TIMEOUT", "1s")).unwrap().unwrap();
        assert!(format!("{:?}", parent.settings()).contains("OXCCL_CHUNK=64 KiB"));
        assert_fails(child.recv([0u8], 1 - rank.index), ErrorKind::Timeout, &["after 1 s"]);
        let clash = parent.split_with(Some(0), 0, &with("OXCCL_CHUNK", ["1M", "2M"][rank.index]));
        assert_fails(clash, ErrorKind::Mismatch, &["OXCCL_CHUNK is 1 MiB on rank 0, but 2 MiB on rank 1"]);
        assert_works(&parent);
    });
}
