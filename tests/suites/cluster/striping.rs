//! Long messages over several connections and interfaces.

use oxccl::{Communicator, ErrorKind, Op, Operation};
use oxccl_testkit::hosts::{Hosts, Plan};
use oxccl_tests::process::{descriptors, limit_descriptors};
use oxccl_tests::{Job, Rank, Running};

use crate::{exercise, job_with};

const INTERFACES: [&str; 2] = ["eth0", "eth1"];

/// More than a trial of connections sends.
const PLENTY: u64 = 12 << 20;

fn on_two_networks() -> Job {
    job_with(&[0, 1], |plan| Plan::second_network(plan).dead_link())
}

/// Makes checked all-reduces until `event` has been signalled.
fn work_until(event: &str, rank: &Rank, comm: &Communicator) {
    for round in 0_u32.. {
        let mut data: Vec<u32> = (round..round + (1 << 19)).collect();
        data[0] = rank.has_heard(event).into();
        comm.all_reduce(&mut data, Op::Sum).unwrap();
        assert!(data.iter().zip(round..).skip(1).all(|(&sum, own)| sum == 2 * own));
        if data[0] > 0 {
            return;
        }
    }
}

fn wait_for_traffic(job: &Running, interface: &str) {
    let received = |hosts: &Hosts| [0, 1].map(|host| hosts.traffic_on(host, interface).received);
    let before = received(job.hosts());
    job.wait_until(&format!("data crosses {interface}"), || {
        let after = received(job.hosts());
        (0..2).all(|host| after[host] - before[host] > PLENTY).then_some(())
    });
}

/// Signals "striped" once both hosts send on both networks.
fn stripe(job: &Running) {
    job.at("joined", || INTERFACES.into_iter().for_each(|interface| job.hosts().limit(interface, 150)));
    INTERFACES.into_iter().for_each(|interface| wait_for_traffic(job, interface));
    job.signal("striped");
}

fn join_and_stripe(rank: &Rank) -> Communicator {
    let comm = rank.join_across();
    rank.pause("joined");
    let before = descriptors();
    work_until("striped", rank, &comm);
    assert!(descriptors() <= before + 20, "{} after {before}", descriptors());
    comm
}

#[test]
#[ignore = "needs root"]
fn every_call_works_over_two_networks_and_one_that_leads_nowhere() {
    on_two_networks().supervise(|rank| exercise(&join_and_stripe(rank)), |job| stripe(job));
}

#[test]
#[ignore = "needs root"]
fn a_job_goes_on_when_either_network_fails() {
    let cuts: [fn(&Hosts, usize); 2] = [Hosts::cut, Hosts::cut_second];
    for (lost, cut) in cuts.into_iter().enumerate() {
        let body = |rank: &Rank| {
            let comm = join_and_stripe(rank);
            work_until("moved", rank, &comm);
            exercise(&comm);
        };
        on_two_networks().env("OXCCL_ENCRYPT", ["off", "on"][lost]).supervise(body, |job| {
            stripe(job);
            cut(job.hosts(), 1);
            wait_for_traffic(job, INTERFACES[1 - lost]);
            job.signal("moved");
            job.finish();
            let warns =
                |rank| job.output(rank).contains(&format!("rank {} has stopped answering at", 1 - rank));
            assert!(warns(0) || warns(1));
        });
    }
}

/// With this many ranks, some have had no connection to each other before.
#[test]
#[ignore = "needs root"]
fn ranks_connect_over_the_second_network_when_the_first_has_failed() {
    let body = |rank: &Rank| {
        let comm = rank.join_across();
        rank.pause("joined");
        let mut blocks = vec![rank.index as u32; rank.size];
        comm.run(Operation::AllToAll, &mut blocks[..]).unwrap();
        assert_eq!(blocks, Vec::from_iter(0..rank.size as u32));
        rank.meet();
    };
    let job = job_with(&[0, 1, 0, 1, 0, 1, 0, 1], Plan::second_network).env("OXCCL_TRANSPORT", "tcp");
    job.env("OXCCL_ALGO", "direct").supervise(body, |job| job.at("joined", || job.hosts().cut(1)));
}

#[test]
#[ignore = "needs root"]
fn a_job_fails_when_both_networks_do() {
    let body = |rank: &Rank| {
        let comm = join_and_stripe(rank);
        let error =
            std::iter::repeat_with(|| comm.all_reduce(vec![0u8; 1 << 20], Op::Sum)).find_map(Result::err);
        let error = error.unwrap();
        assert_eq!(error.kind(), ErrorKind::RankLost, "{error}");
        assert!(error.message().contains(&format!("rank {}", 1 - rank.index)), "{error}");
    };
    on_two_networks().env("OXCCL_HOST_TIMEOUT", "4s").supervise(body, |job| {
        stripe(job);
        wait_for_traffic(job, "eth1");
        job.hosts().cut(1);
        job.hosts().cut_second(1);
    });
}

#[test]
#[ignore = "needs root"]
fn further_connections_take_an_eighth_of_the_descriptors_at_most() {
    let body = |rank: &Rank| {
        let comm = rank.join_across();
        comm.barrier().unwrap();
        rank.pause("joined");
        let before = descriptors();
        limit_descriptors(64);
        work_until("striped", rank, &comm);
        assert!(descriptors() <= before + 64 / 8, "{} after {before}", descriptors());
    };
    job_with(&[0, 1], Plan::second_network).supervise(body, |job| stripe(job));
}

/// The sender's message may come on any connection, and the receiver expects its own on the first.
#[test]
#[ignore = "needs root"]
fn a_striped_message_that_is_too_long_for_its_receive_is_an_error() {
    let body = |rank: &Rank| {
        let comm = join_and_stripe(rank);
        let outcome = if rank.index == 0 { comm.send(vec![0u8; 40_000], 1) } else { comm.recv([0u8; 8], 0) };
        assert_eq!(outcome.and_then(|()| comm.barrier()).unwrap_err().kind(), ErrorKind::Mismatch);
    };
    on_two_networks().supervise(body, |job| stripe(job));
}
