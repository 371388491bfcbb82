//! How connections begin and end.

use oxccl_backend::ErrorKind;
use oxccl_backend::transport::{Delivery, Endpoint, Rest, Stream};
use oxccl_tcp::{Member, Options};
use oxccl_testkit::transport::rank::{KEY, MOMENT, Message, Rank, until};

use crate::{V4, clog, connect, connections, loss, open, open_in, process, ranks, side_by_side, small};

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
fn ranks_that_dial_each_other_at_once_share_one_connection() {
    for _ in 0..50 {
        let ([mut low, mut high], addresses) = ranks();
        side_by_side(|| low.exchange(1, small(0)), || high.exchange(0, small(0)));
        assert_eq!(connections(&addresses), 1);
    }
}

#[test]
fn a_peer_that_has_left_is_heard_to_its_last_message() {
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
fn a_probe_finds_a_message_and_ends_a_sleep() {
    let ([mut me, mut first, mut second], _) = ranks();
    let tagged = |number| small(number).on(Stream::Tagged);
    let probe = |me: &mut Rank| {
        let mut peers = Vec::new();
        assert!(me.transport().probe(&mut peers).unwrap());
        peers
    };
    for number in 0..3 {
        for (peer, sender) in [(1, &mut first), (2, &mut second)] {
            // It lies ahead of the tagged message.
            sender.send_now(0, small(number));
            until("quiet", || probe(&mut me).is_empty() && !me.sleep(MOMENT / 10));
            let wait = || {
                while probe(&mut me) != [peer] {
                    assert!(me.sleep(100 * MOMENT));
                }
            };
            side_by_side(wait, || sender.send_now(0, tagged(number)));
            me.receive_now(peer, tagged(number));
            assert_ne!(me.transport().rest(), Rest::Briefly);
        }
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
fn a_rank_that_drains_need_not_wait_for_the_receives() {
    let ([mut leaver, mut stayer], _) = ranks();
    let (count, _) = clog(&mut leaver, 1, 10_000);
    let drain = leaver.transport().drain().unwrap();
    drain.shut_down();
    stayer.send(0, small(0));
    assert!(matches!(drain.unacknowledged()[..], [(1, 10_000..)]));
    until("the acknowledgements", || drain.unacknowledged().is_empty());
    leaver.close();
    drop(drain);
    (0..count).for_each(|number| stayer.receive_now(0, Message::new(number, 10_000)));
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
    clog(&mut low, 1, 10_000);
    clog(&mut high, 0, 10_000);
    assert_eq!(connections(&addresses), 1);
    drop((low, high));
    until("the connection to close", || connections(&addresses) == 0);
}

#[test]
fn a_send_that_waits_for_room_fails_when_its_peer_leaves() {
    let ([mut sender, mut leaver], _) = ranks();
    let (_, stuck) = clog(&mut sender, 1, 10_000);
    leaver.close();
    assert!(loss(sender.wait(stuck)).starts_with("lost the connection to rank 1"));
}

#[test]
fn a_send_to_a_rank_that_has_gone_names_it_and_its_address() {
    for keeps_its_node in [false, true] {
        let theirs = process(V4);
        let other = Member::new(&theirs, [1; 16]).unwrap();
        let address = other.address().listener();
        let ([mut me, mut gone], _) = connect([open(V4), open_in(&theirs, KEY)]);
        gone.close();
        let _other = keeps_its_node.then_some(other);
        let send = me.send(1, small(0));
        assert!(
            loss(me.wait(send))
                .starts_with(&format!("cannot connect to rank 1 at {address}: Connection refused"))
        );
    }
}

#[test]
fn addresses_that_peers_cannot_use_are_refused() {
    let error = Member::new(&Options { ip: [0; 4].into(), ..process(V4) }, KEY).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidArgument);
    let endpoint = open(V4);
    let mine = endpoint.address();
    let error = endpoint.connect(0, &[&mine, b"short"], KEY).err().unwrap();
    assert_eq!(error.message(), "rank 1 has no TCP address");
}
