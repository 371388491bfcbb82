//! Jobs that need no settings, however their hosts are made.

use std::net::SocketAddr;

use oxccl_testkit::hosts::{Plan, cover};

use crate::{UNEVEN, exercise, exercise_with, job, job_with, neighbours, sharers};

/// Ranks share memory inside a host, and listen on the interface that connects. Where there is another real one,
/// each rank has its data port there too.
fn works_on(other_interfaces: usize, equip: fn(Plan) -> Plan) {
    job_with(&UNEVEN, equip).supervise(
        |rank| {
            let comm = rank.join_across();
            assert_eq!(sharers(&comm), neighbours(&UNEVEN, rank.index));
            exercise(&comm);
            rank.pause("done");
        },
        |job| {
            job.at("done", || {
                for host in 0..job.hosts().count() {
                    let (hosts, ranks) = (job.hosts(), UNEVEN.iter().filter(|&&at| at == host).count());
                    let mut expected = [hosts.ip(host); 2].repeat(ranks);
                    expected.extend([hosts.dead_ip(host)].repeat(ranks * other_interfaces));
                    let mut found: Vec<_> = hosts.listeners(host).iter().map(SocketAddr::ip).collect();
                    found.sort();
                    assert_eq!(found, expected);
                }
            })
        },
    );
}

#[test]
#[ignore = "needs root"]
fn uneven_hosts_with_interleaved_ranks() {
    works_on(0, |plan| plan);
}

#[test]
#[ignore = "needs root"]
fn a_decoy_bridge_and_a_dead_link() {
    works_on(1, |plan| plan.decoy_bridge().dead_link());
}

#[test]
#[ignore = "needs root"]
fn ipv6_only() {
    works_on(1, |plan| plan.ipv6_only().decoy_bridge().dead_link());
}

#[test]
#[ignore = "needs root"]
fn splits_within_and_across_hosts() {
    job_with(&UNEVEN, |plan| plan.decoy_bridge().dead_link()).run(|rank| {
        let world = rank.join_across();
        let on_host = world.split(Some(UNEVEN[rank.index] as u32), 0).unwrap().unwrap();
        assert_eq!(sharers(&on_host).len(), on_host.size());
        exercise(&on_host);

        // Each half is led by another rank than 0, and outlives its parent.
        let half = world.split(Some(rank.index as u32 / 3), -(rank.index as i32)).unwrap().unwrap();
        drop(world);
        let layout: Vec<_> = UNEVEN[rank.index / 3 * 3..][..3].iter().rev().copied().collect();
        assert_eq!(sharers(&half), neighbours(&layout, 2 - rank.index % 3));
        exercise(&half);
    });
}

#[test]
#[ignore = "needs root"]
fn sixty_four_ranks_on_eight_hosts() {
    let layout: Vec<_> = (0..64).map(|rank| rank * 3 % 8).collect();
    job(&layout).run(|rank| {
        let comm = rank.join_across();
        assert_eq!(sharers(&comm), neighbours(&layout, rank.index));
        exercise_with(&comm, &[8, 5000]);
    });
}

/// With no `/proc`, nothing tells the namespaces apart until rank 0's memory turns out to be out of reach.
#[test]
#[ignore = "needs root"]
fn ranks_that_only_seem_to_share_a_host_fall_back_to_the_network() {
    job(&[0, 1, 0]).env("OXCCL_LOG", "info").supervise(
        |rank| {
            cover(c"/proc");
            let comm = rank.join_across();
            assert_eq!(sharers(&comm), neighbours(&[0, 1, 0], rank.index));
            exercise(&comm);
        },
        |job| job.assert_logged(1, "rank 1 will use the network on its own host"),
    );
}
