//! What neighbours hear from a rank whose events the node's thread has not handled.

use std::net::Ipv4Addr;
use std::thread;
use std::time::Instant;

use oxccl_backend::Error;
use oxccl_backend::ring::Capacity;

use super::message::Message;
use super::peers::Role;
use super::*;
use crate::config::backends::shm::Layout;
use crate::config::backends::tcp::{ChannelId, Event, Options};

fn member() -> Member {
    let options = Options {
        ip: Ipv4Addr::LOCALHOST.into(),
        other_ips: Vec::new(),
        ports: None,
        encrypts: false,
        host_timeout: Duration::MAX,
    };
    Member::new(&options, [7; 16]).unwrap()
}

/// Rank 0 of 3, which has no waker.
fn unattended() -> Control {
    let (member, layout) = (member(), Layout::new(1, Capacity::MIN_SLOT));
    let segment = Segment::open(layout.create_file().unwrap(), layout, 0).unwrap();
    let directory = Directory { rank: 0, addresses: vec![member.address(); 3], host_timeout: Duration::MAX };
    Control::new(member, directory, Arc::new(segment))
}

fn next_event(member: &Member) -> Event {
    let start = Instant::now();
    loop {
        assert!(start.elapsed() < Duration::from_secs(30));
        match member.next_event() {
            Some(event) => return event,
            None => thread::sleep(Duration::from_millis(1)),
        }
    }
}

fn neighbour(control: &Control, rank: usize) -> (Member, ChannelId) {
    let member = member();
    let channel = member.open(rank, (0, control.member.address()), Role::Neighbour as u32);
    assert_eq!(next_event(&member), Event::Accepted(channel));
    (member, channel)
}

fn cause() -> Error {
    error!(Aborted, "rank 0 aborted the communicator")
}

/// A message that is repeated counts once.
#[track_caller]
fn assert_hears(member: &Member, expected: &[Message]) {
    let message = || if let Event::Message(_, bytes) = next_event(member) { Some(bytes) } else { None };
    let mut heard: Vec<_> = std::iter::from_fn(message).collect();
    heard.dedup();
    assert_eq!(heard, expected.iter().map(Message::encode).collect::<Vec<_>>());
}

#[test]
fn a_neighbour_hears_of_a_failure() {
    let control = unattended();
    let (member, _) = neighbour(&control, 1);
    control.segment.poison(&cause());
    control.spread();
    drop(control);
    assert_hears(&member, &[Message::Failure(cause())]);
}

#[test]
fn a_neighbour_hears_the_cause_before_the_goodbye() {
    for absence in [Absence::Left, Absence::Exited] {
        let control = unattended();
        let (known, _) = neighbour(&control, 1);
        drop(control.peers());
        let (new, _) = neighbour(&control, 2);
        control.segment.poison(&cause());
        control.close(absence);
        drop(control);
        for member in [known, new] {
            assert_hears(&member, &[Message::Failure(cause()), Message::Goodbye(absence)]);
        }
    }
}

#[test]
fn a_death_is_told_to_all_but_the_dead() {
    let control = unattended();
    let [(dead, _), (witness, channel)] = [1, 2].map(|rank| neighbour(&control, rank));
    witness.send(channel, &Message::Died(1).encode());
    while control.peers().dead.is_none() {
        thread::yield_now();
    }
    drop(control);
    assert_hears(&dead, &[]);
    assert_hears(&witness, &[Message::Died(1)]);
}
