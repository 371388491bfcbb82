//! How connections begin and end.

use std::fs;
use std::net::{SocketAddr, TcpListener};

use oxccl_backend::ErrorKind;
use oxccl_backend::transport::{Delivery, Endpoint, Fault, MAX_TRANSFER};
use oxccl_tcp::TcpEndpoint;
use oxccl_testkit::transport::rank::{KEY, MOMENT, Message, Rank, Token, until};

use crate::{V4, join, open, ranks};

fn small(number: usize) -> Message {
    Message::new(number, 8)
}

/// The established connections to these IPv4 listeners.
fn connections(listeners: &[SocketAddr]) -> usize {
    let table = fs::read_to_string("/proc/net/tcp").unwrap();
    let mut found: Vec<_> =
        table.lines().map(|line| line.split_whitespace().skip(1).take(3).collect::<Vec<_>>()).collect();
    found.retain(|row| {
        row[2] == "01" && listeners.iter().any(|at| row[0] == format!("0100007F:{:04X}", at.port()))
    });
    found.sort();
    found.dedup();
    found.len()
}

/// Sends until the kernel takes no more. Returns how many sends finished, and the one that did not.
fn clog(me: &mut Rank, peer: usize, bytes: usize) -> (usize, Token) {
    let mut sends = (0..).map(|number| {
        let send = me.send(peer, Message::new(number, bytes));
        if me.outcome(send).is_none() {
            me.poll_for(MOMENT);
        }
        me.outcome(send).is_none().then_some((number, send))
    });
    sends.find_map(|stuck| stuck).unwrap()
}

fn loss(outcome: Result<(), Fault>) -> String {
    let Err(Fault::Lost(error)) = outcome else { panic!("{outcome:?} is no loss") };
    assert_eq!(error.kind(), ErrorKind::RankLost);
    error.to_string()
}

#[test]
fn peers_connect_on_first_use_and_reply_on_that_connection() {
    for (from, to) in [(0, 1), (1, 0)] {
        let (mut ranks, addresses) = ranks::<3>();
        assert_eq!(connections(&addresses), 0);
        // The receiver has made no call yet.
        ranks[from].send_now(to, small(0));
        ranks[to].receive_now(from, small(0));
        ranks[to].send_now(from, small(1));
        ranks[from].receive_now(to, small(1));
        until("one connection", || connections(&addresses) == 1);
    }
}

#[test]
fn ranks_that_dial_each_other_keep_order_and_end_with_one_connection() {
    // Every order of four sends and their receives, in which no receive comes before its send.
    'orders: for order in 0..1 << 8 {
        let (mut ranks, addresses) = ranks::<2>();
        let (mut sent, mut received) = ([0; 2], [0; 2]);
        for step in 0..4 {
            let (me, sends) = (order >> (2 * step) & 1, order >> (2 * step) & 2 == 0);
            if sends {
                ranks[me].send_now(1 - me, small(sent[me]));
                sent[me] += 1;
            } else if received[me] < sent[1 - me] {
                ranks[me].receive_now(1 - me, small(received[me]));
                received[me] += 1;
            } else {
                continue 'orders;
            }
        }
        for me in [0, 1, 0, 1, 0] {
            ranks[me].send_now(1 - me, small(sent[me]));
            sent[me] += 1;
            (received[1 - me]..sent[me]).for_each(|number| ranks[1 - me].receive_now(me, small(number)));
            received[1 - me] = sent[me];
        }
        until("one connection", || connections(&addresses) == 1);
    }
}

#[test]
fn a_message_is_not_split_between_two_connections() {
    let ([mut low, mut high], _) = ranks();
    low.send_now(1, small(0));
    let (count, stuck) = clog(&mut high, 0, 100_000);
    high.receive_now(0, small(0));
    let last = high.send(0, small(count + 1));
    let messages = (0..=count).map(|number| Message::new(number, 100_000)).chain([small(count + 1)]);
    std::thread::scope(|scope| {
        scope.spawn(|| messages.for_each(|message| low.receive_now(1, message)));
        high.finish(stuck);
        high.finish(last);
    });
}

#[test]
fn a_peer_that_dialed_and_left_is_heard_although_our_own_dial_was_reset() {
    for (gone, left) in [(0, 1), (1, 0)] {
        let (mut ranks, _) = ranks::<2>();
        ranks[left].send_now(gone, small(0));
        ranks[gone].send_now(left, small(0));
        ranks[gone].close();
        ranks[left].receive_now(gone, small(0));
        let receive = ranks[left].receive(gone, small(1));
        assert!(loss(ranks[left].wait(receive)).contains(&format!("rank {gone} at 127.0.0.1:")));
    }
}

#[test]
fn closing_over_unread_messages_loses_no_finished_send() {
    let ([mut leaver, mut stayer], _) = ranks();
    stayer.send_now(0, small(0));
    leaver.receive_now(1, small(0));
    stayer.send_now(0, small(1));
    let (count, stuck) = clog(&mut leaver, 1, 10_000);
    leaver.transport().abandon();
    leaver.close();
    assert!(leaver.outcome(stuck).is_none());
    (0..count).for_each(|number| stayer.receive_now(0, Message::new(number, 10_000)));
    let receive = stayer.receive(0, Message::new(count, 10_000));
    loss(stayer.wait(receive));
}

#[test]
fn a_message_to_a_rank_that_drains_loses_none_of_its_finished_sends() {
    let ([mut leaver, mut stayer], _) = ranks();
    let (count, _) = clog(&mut leaver, 1, 10_000);
    let drain = leaver.transport().drain().unwrap();
    drain.shut_down();
    stayer.receive_now(0, Message::new(0, 10_000));
    stayer.send(0, small(0));
    assert!(matches!(drain.unacknowledged()[..], [(1, 10_000..)]));
    std::thread::scope(|scope| {
        scope.spawn(move || {
            until("the acknowledgements", || drain.unacknowledged().is_empty());
            leaver.close();
        });
        (1..count).for_each(|number| stayer.receive_now(0, Message::new(number, 10_000)));
    });
}

#[test]
fn a_receive_may_finish_until_its_connection_has_ended() {
    let ([mut leaver, mut stayer, _], _) = ranks();
    leaver.send_now(1, small(0));
    let receives = [(0, 0), (0, 1), (2, 0)].map(|(peer, number)| stayer.receive(peer, small(number)));
    let delivery = |me: &mut Rank, peer| me.transport().delivery(peer, small(0).stream).unwrap();
    assert_eq!([0, 2].map(|peer| delivery(&mut stayer, peer)), [Delivery::InFlight, Delivery::Ended]);
    leaver.transport().drain().unwrap().shut_down();
    loss(stayer.wait(receives[1]));
    assert_eq!(delivery(&mut stayer, 0), Delivery::Ended);
}

#[test]
fn ranks_that_both_leave_with_unsent_bytes_let_go_of_their_connections() {
    let ([mut low, mut high], addresses) = ranks();
    low.send_now(1, small(0));
    high.receive_now(0, small(0));
    clog(&mut low, 1, 10_000);
    clog(&mut high, 0, 10_000);
    assert_eq!(connections(&addresses), 1);
    drop((low, high));
    until("the connection to close", || connections(&addresses) == 0);
}

#[test]
fn a_send_that_waits_for_room_fails_when_its_peer_leaves() {
    let ([mut sender, mut leaver], _) = ranks();
    let (_, stuck) = clog(&mut sender, 1, MAX_TRANSFER);
    leaver.close();
    assert!(loss(sender.wait(stuck)).starts_with("lost the connection to rank 1"));
}

#[test]
fn a_refused_dial_names_the_rank_and_its_address() {
    // A port of our own where nobody listens: the near end of a connection.
    let listener = TcpListener::bind((V4, 0)).unwrap();
    let holder = std::net::TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let closed = holder.local_addr().unwrap();
    let mut me = join(open(V4), 0, &[closed, closed], KEY);
    let send = me.send(1, small(0));
    assert!(
        loss(me.wait(send)).starts_with(&format!("cannot connect to rank 1 at {closed}: Connection refused"))
    );
}

#[test]
fn addresses_that_peers_cannot_use_are_refused() {
    let error = TcpEndpoint::open([0; 4].into(), None).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    let endpoint = open(V4);
    let mine = endpoint.address();
    let error = endpoint.connect(0, &[&mine, b"short"], KEY).err().unwrap();
    assert_eq!(error.message(), "rank 1 has no TCP address");
}
