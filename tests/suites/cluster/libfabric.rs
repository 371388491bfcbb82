//! When the system's libfabric is loaded, and what the log says of it.

use std::fs;

use oxccl::Communicator;
use oxccl_testkit::hosts::cover;
use oxccl_tests::{Job, Rank};

use crate::{UNEVEN, exercise, job, job_with};

/// Joins on a host that has an RDMA folder in `/dev`, or no device at all.
fn join(rank: &Rank, has_device: bool) -> Communicator {
    cover(c"/dev");
    if has_device {
        fs::create_dir("/dev/infiniband").unwrap();
    }
    rank.join_across()
}

fn is_loaded() -> bool {
    fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric.so")
}

fn with_tcp_provider(job: Job) -> Job {
    job.env("FI_PROVIDER", "tcp").env("OXCCL_LOG", "info")
}

#[test]
#[ignore = "needs root and libfabric"]
fn one_host_loads_it_only_when_asked_to() {
    for transport in ["auto", "tcp", "ofi"] {
        with_tcp_provider(job(&[0, 0])).env("OXCCL_TRANSPORT", transport).run(|rank| {
            exercise(&join(rank, true));
            assert_eq!(is_loaded(), transport == "ofi");
        });
    }
}

#[test]
#[ignore = "needs root and libfabric"]
fn the_log_says_why_it_was_passed_over() {
    for (has_device, reason) in
        [(false, "/dev has no fabric device"), (true, "finds no fast fabric, only tcp")]
    {
        with_tcp_provider(job(&[0, 1])).supervise(
            |rank| {
                exercise(&join(rank, has_device));
                assert_eq!(is_loaded(), has_device);
            },
            |job| {
                job.assert_logged(0, "the ofi transport is of no use: on rank 0, ");
                job.assert_logged(0, reason);
                job.assert_logged(0, &format!("reaches 1 other host by tcp: TCP at {}:", job.hosts().ip(0)));
            },
        );
    }
}

#[test]
#[ignore = "needs root and libfabric"]
fn the_log_names_the_provider_and_the_nic() {
    let job = with_tcp_provider(job_with(&UNEVEN, |plan| plan.decoy_bridge().dead_link()));
    job.env("OXCCL_TRANSPORT", "ofi").env("OXCCL_OFI_FORCE_REGISTRATION", "on").supervise(
        |rank| exercise(&rank.join_across()),
        |job| {
            job.assert_logged(0, "by ofi: libfabric ");
            job.assert_logged(0, ", provider tcp");
            job.assert_logged(0, &format!(" on eth0 ({}), registered memory\n", job.hosts().ip(0)));
        },
    );
}

#[test]
#[ignore = "needs root and libfabric"]
fn a_nic_that_one_rank_lacks_fails_every_rank() {
    let job = with_tcp_provider(job(&[0, 1])).env("OXCCL_TRANSPORT", "ofi");
    job.rank_env(0, "OXCCL_OFI_NICS", "eth*").rank_env(1, "OXCCL_OFI_NICS", "Mlx5_0").run(|rank| {
        let error = rank.try_join_across().unwrap_err().to_string();
        assert!(error.contains("on rank 1, ") && error.contains("no NIC called \"Mlx5_0\""), "{error}");
    });
}
