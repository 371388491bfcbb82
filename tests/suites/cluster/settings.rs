//! Settings that steer a job across hosts.

use std::net::SocketAddr;

use oxccl::ErrorKind;
use oxccl_testkit::hosts::Plan;
use oxccl_tests::{Job, Running};

use crate::{UNEVEN, exercise, job, job_with};

/// Gives `check` each host's listeners: while the last rank is awaited, and once all have worked.
fn watch_listeners(job: Job, check: impl Fn(&Running, usize, &[SocketAddr])) {
    let look = |job: &Running| {
        (0..job.hosts().count()).for_each(|host| check(job, host, &job.hosts().listeners(host)));
    };
    job.supervise(
        |rank| {
            if rank.index == rank.size - 1 {
                rank.wait_for("come");
            }
            let comm = rank.join_across();
            exercise(&comm);
            rank.pause("done");
        },
        |job| {
            job.wait_until("the id's maker and rank 0 listen", || {
                (job.hosts().listeners(0).len() >= 2).then_some(())
            });
            look(job);
            job.signal("come");
            job.at("done", || look(job));
        },
    );
}

/// Three ports for each rank of a host, and one for the id's maker, are as many as the manual asks for.
#[test]
#[ignore = "needs root"]
fn every_listener_is_within_the_ports() {
    watch_listeners(job(&UNEVEN).env("OXCCL_PORTS", "20000-20009"), |_, _, listeners| {
        assert!(listeners.iter().all(|at| (20000..=20009).contains(&at.port())), "{listeners:?}");
    });
}

#[test]
#[ignore = "needs root"]
fn too_few_ports_fail_every_rank() {
    job(&[0, 1]).rank_env(1, "OXCCL_PORTS", "20000").run(|rank| {
        let error = rank.try_join_across().unwrap_err().to_string();
        assert!(error.contains("rank 1") && error.contains("widen OXCCL_PORTS"), "{error}");
    });
}

#[test]
#[ignore = "needs root"]
fn only_the_named_interface_is_used() {
    watch_listeners(
        job_with(&UNEVEN, Plan::second_network).env("OXCCL_IFACE", "eth1"),
        |job, host, listeners| {
            assert!(listeners.iter().all(|at| at.ip() == job.hosts().second_ip(host)), "{listeners:?}");
            // The kernel announces an interface with a few packets.
            assert!(job.hosts().traffic(host).sent < 3000, "{:?}", job.hosts().traffic(host));
        },
    );
}

#[test]
#[ignore = "needs root"]
fn a_named_interface_that_leads_nowhere_fails_every_rank() {
    let job = job_with(&[0, 1, 2], Plan::dead_link).env("OXCCL_HOST_TIMEOUT", "3s");
    job.rank_env(1, "OXCCL_IFACE", "dead0").run(|rank| {
        let error = rank.try_join_across().unwrap_err().to_string();
        assert!(error.contains("cannot reach rank 1") && error.contains("OXCCL_IFACE"), "{error}");
    });
}

#[test]
#[ignore = "needs root"]
fn clashing_settings_are_named_on_every_rank() {
    for (name, value, message) in [
        ("OXCCL_TRANSPORT", "TCP", "OXCCL_TRANSPORT is auto on rank 0, but tcp on rank 3"),
        ("OXCCL_REPRODUCIBLE", "1", "OXCCL_REPRODUCIBLE is off on rank 0, but on on rank 3"),
    ] {
        job(&UNEVEN).rank_env(3, name, value).run(|rank| {
            let error = rank.try_join_across().unwrap_err();
            assert_eq!((error.kind(), error.message()), (ErrorKind::Mismatch, message));
        });
    }
}
