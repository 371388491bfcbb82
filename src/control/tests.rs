//! What callers hear from a rank whose thread has not run yet.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::thread;

use crate::config::backends::shm::Layout;
use oxccl_os::net;

use super::message::{Hello, Message};
use super::*;

const KEY: Key = [7; 16];

/// Ample for bytes to cross the loopback device.
const IN_FLIGHT: Duration = Duration::from_millis(50);

/// Rank 0 of 2, with no thread.
struct Unattended {
    control: Control,
    address: SocketAddr,
}

impl Unattended {
    fn new() -> Self {
        let (listener, address) = net::listen(Ipv4Addr::LOCALHOST.into(), None).unwrap();
        let layout = Layout::new(1, oxccl_backend::ring::Capacity::MIN_SLOT);
        let segment = Segment::open(layout.create_file().unwrap(), layout, 0).unwrap();
        let directory =
            Directory { rank: 0, addresses: vec![address; 2], key: KEY, host_timeout: Duration::MAX };
        Self { control: Control::new(listener, directory, Arc::new(segment)).unwrap(), address }
    }

    /// Calls as rank 1, and says hello if it has a key.
    fn call(&self, key: Option<Key>) -> TcpStream {
        let mut caller = TcpStream::connect(self.address).unwrap();
        caller.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        key.into_iter().for_each(|key| greet(&mut caller, key));
        caller
    }

    /// Fails, does `last_act` and ends, as a process that is killed then would.
    fn fail_and_end(self, last_act: impl FnOnce(&Control)) {
        thread::sleep(IN_FLIGHT);
        self.control.segment.poison(&cause());
        last_act(&self.control);
    }
}

fn greet(caller: &mut TcpStream, key: Key) {
    caller.write_all(&Message::Hello(Hello::new(&key, 1, 0, true)).encode()).unwrap();
}

fn cause() -> Error {
    error!(Aborted, "rank 0 aborted the communicator")
}

#[track_caller]
fn assert_hears(mut caller: TcpStream, expected: &[Message]) {
    let mut heard = Vec::new();
    caller.read_to_end(&mut heard).unwrap();
    assert_eq!(heard, expected.iter().flat_map(Message::encode).collect::<Vec<_>>());
}

#[test]
fn a_neighbour_hears_of_a_failure() {
    let rank = Unattended::new();
    let neighbour = rank.call(Some(KEY));
    rank.fail_and_end(Control::spread);
    assert_hears(neighbour, &[Message::Failure(cause())]);
}

#[test]
fn a_neighbour_hears_the_cause_before_the_goodbye() {
    for absence in [Absence::Left, Absence::Exited] {
        let rank = Unattended::new();
        let admitted = rank.call(Some(KEY));
        let mut accepted = rank.call(None);
        rank.control.catch_up(&mut lock(&rank.control.board));
        greet(&mut accepted, KEY);
        let waiting = rank.call(Some(KEY));
        rank.fail_and_end(|control| control.say_goodbye(absence));
        for neighbour in [admitted, accepted, waiting] {
            assert_hears(neighbour, &[Message::Failure(cause()), Message::Goodbye(absence)]);
        }
    }
}

#[test]
fn a_caller_that_has_proved_nothing_does_not_hear_the_cause() {
    let rank = Unattended::new();
    let [silent, impostor] = [None, Some([8; 16])].map(|key| rank.call(key));
    rank.fail_and_end(|control| {
        control.spread();
        control.say_goodbye(Absence::Exited);
    });
    assert_hears(silent, &[Message::Goodbye(Absence::Exited)]);
    assert_hears(impostor, &[]);
}

#[test]
fn a_crowd_of_later_callers_does_not_push_a_neighbour_out() {
    let rank = Unattended::new();
    let neighbour = rank.call(Some(KEY));
    let _crowd: Vec<_> = (0..=board::MAX_STRANGERS).map(|_| rank.call(None)).collect();
    rank.fail_and_end(Control::spread);
    assert_hears(neighbour, &[Message::Failure(cause())]);
}

#[test]
fn every_caller_of_a_crowd_hears_the_goodbye() {
    let rank = Unattended::new();
    let crowd: Vec<_> = (0..board::MAX_STRANGERS + 2).map(|_| rank.call(None)).collect();
    rank.fail_and_end(|control| control.say_goodbye(Absence::Left));
    crowd.into_iter().for_each(|caller| assert_hears(caller, &[Message::Goodbye(Absence::Left)]));
}
