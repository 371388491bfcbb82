//! Start-ups that fail, and what each rank is told.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::Barrier;

use super::super::handshake::{Hello, RELEASE, release_name};
use super::*;
use crate::bootstrap::rendezvous::proof::Purpose;

/// Time for the other ranks of a test to come.
const SETTLE: Duration = Duration::from_millis(500);

#[test]
fn a_misfit_is_named_on_all_who_came() {
    for (rank, size, words) in [
        (1, 4, "two processes or threads claim to be rank 1"),
        (2, 5, "rank 2 says that there are 5 ranks, but rank 0 says 4"),
        (0, 4, "two processes or threads claim to be rank 0"),
    ] {
        let port = free_port();
        let outcomes = threads(3, |index| {
            thread::sleep(SETTLE * u32::from(index == 2));
            let (rank, size) = [(0, 4), (1, 4), (rank, size)][index];
            meet(&over_loopback(port, rank, ""), rank, size, PATIENT)
        });
        outcomes.iter().for_each(|outcome| assert_fails(outcome, ErrorKind::Mismatch, words));
    }
}

#[test]
fn another_release_is_named() {
    assert_eq!(release_name(RELEASE), crate::VERSION);
    let port = free_port();
    let id = over_loopback(port, 0, "");
    let words = format!("rank 1 runs oxccl 300.2.1, but rank 0 runs {}", crate::VERSION);
    thread::scope(|scope| {
        let root = scope.spawn(|| meet(&id, 0, 2, PATIENT));
        thread::sleep(SETTLE);
        let mut stream = TcpStream::connect((LOOPBACK, port)).unwrap();
        let mut challenge = [0; 21];
        stream.read_exact(&mut challenge).unwrap();
        let hello =
            Hello { release: 300 << 32 | 2 << 16 | 1, rank: 1, size: 2, name: 0, callee: 0, nonce: [7; 16] };
        let proof = hello.proof(id.secret, Purpose::Caller, &challenge[5..]).bytes();
        stream
            .write_all(&[&[1, 88, 0, 0, 0], bytemuck::bytes_of(&hello), &proof, &[1, 0, 0, 0, 0]].concat())
            .unwrap();
        assert_fails(&root.join().unwrap(), ErrorKind::Mismatch, &words);
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).unwrap();
        assert!(answer.ends_with(words.as_bytes()));
    });
}

#[test]
fn the_wrong_secret_is_turned_away_and_harms_nobody() {
    let port = free_port();
    job(2, |rank| {
        if rank == 1 {
            let stranger = meet(&over_loopback(port, 1, "guess"), 1, 2, PATIENT);
            assert_fails(&stranger, ErrorKind::InvalidArgument, "the wrong secret");
            let rival = meet(&over_loopback(port, 0, "another job"), 0, 2, PATIENT);
            assert_fails(&rival, ErrorKind::System, &format!("port {port}: it is in use"));
        }
        start_up(&over_loopback(port, rank, "secret"), rank, 2)
    });
}

#[test]
fn a_listener_whose_proof_was_wrong_is_never_heard_again() {
    use super::super::connector::Connector;
    use super::super::{Participant, network};
    let (id, settings) = (&UniqueId::local().unwrap(), &Settings::default());
    let participant = Participant::new(id, 1, 2, settings, Deadline::after(PATIENT));
    let name = network::socket_name(id, 0);
    let listener = network::listen_locally(&name).unwrap().unwrap();
    let mut connector = Connector::new(participant, 0, name, Vec::new());
    assert!(connector.poll().unwrap().is_none());
    let impostor = oxccl_os::net::accept(&listener).unwrap().unwrap();
    // A challenge, a proof and an answer, all empty.
    (&impostor).write_all(&[1, 0, 0, 0, 0].repeat(3)).unwrap();
    assert!(connector.poll().unwrap().is_none());
    assert_fails(&connector.poll(), ErrorKind::Mismatch, "does not hold the id's secret");
    assert!(connector.poll().unwrap().is_none());
}

#[test]
fn a_port_that_another_program_holds_is_named_on_both_sides() {
    let other = TcpListener::bind((LOOPBACK, 0)).unwrap();
    let port = other.local_addr().unwrap().port();
    let join = |rank| meet(&over_loopback(port, rank, ""), rank, 2, SETTLE);
    assert_fails(&join(0), ErrorKind::System, &format!("rank 0 cannot listen on port {port}: it is in use"));
    assert_fails(&join(1), ErrorKind::Timeout, &format!("(127.0.0.1:{port}: no answer); OXCCL_IFACE"));
}

#[test]
fn a_timeout_anywhere_lists_those_who_never_came() {
    for (size, timeout) in [(6, 2 * SETTLE), (300, 8 * SETTLE)] {
        // The last to come is deep in the tree.
        for impatient in [0, 5] {
            let id = UniqueId::local().unwrap();
            let outcomes = threads(size, |rank| {
                thread::sleep(timeout / 8 * u32::from(rank == 5));
                let timeout = if rank == impatient { timeout } else { PATIENT };
                (rank != 2 && rank != 4).then(|| meet(&id, rank, size, timeout))
            });
            for outcome in outcomes.iter().flatten() {
                assert_fails(outcome, ErrorKind::Timeout, "waiting for rank 2, rank 4");
            }
        }
    }
}

#[test]
fn a_death_between_exchanges_is_named_on_all() {
    for (size, victim) in [(4, 0), (4, 2), (300, 0), (300, 1), (300, 299)] {
        let (id, all_have_met) = (UniqueId::local().unwrap(), Barrier::new(size));
        let outcomes = threads(size, |rank| {
            let rendezvous = meet(&id, rank, size, PATIENT);
            all_have_met.wait();
            (rank != victim).then(|| exchange(rendezvous.unwrap(), rank, size))
        });
        for outcome in outcomes.iter().flatten() {
            assert_fails(outcome, ErrorKind::RankLost, &format!("rank {victim} died"));
        }
    }
}

#[test]
fn a_rank_that_stalls_deep_in_the_tree_is_named_on_all() {
    let (id, size, all_have_ended) = (UniqueId::local().unwrap(), 300, Barrier::new(300));
    let outcomes = threads(size, |rank| {
        thread::sleep(SETTLE * u32::from(rank == 7));
        let mut rendezvous = meet(&id, rank, size, 8 * SETTLE);
        let outcome =
            (rank != 7).then(|| rendezvous.as_mut().map_err(|error| error.clone())?.all_gather(&[1]));
        all_have_ended.wait();
        outcome
    });
    outcomes
        .iter()
        .flatten()
        .for_each(|outcome| assert_fails(outcome, ErrorKind::Timeout, "waiting for rank 7"));
}

#[test]
fn a_part_of_another_length_is_an_error() {
    let id = UniqueId::local().unwrap();
    for outcome in threads(3, |rank| meet(&id, rank, 3, PATIENT)?.all_gather(&vec![0; 4 + rank / 2])) {
        assert_fails(&outcome, ErrorKind::Mismatch, "rank 2 sent something unexpected");
    }
}
