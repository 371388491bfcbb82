//! Communicators that share their processes' connections.

use std::net::SocketAddr;
use std::sync::{Arc, Once};
use std::task::Wake;
use std::thread;
use std::time::Duration;

use oxccl_backend::transport::MAX_TRANSFER;
use oxccl_tcp::{Event, Member, Options};
use oxccl_testkit::transport::rank::{BLANK, MOMENT, Message, Rank, until};

use crate::cost::heap;
use crate::{V4, clog, connect, connections, loss, open_in, process, side_by_side, small};

/// Two processes.
struct Pair([Options; 2]);

impl Pair {
    fn new() -> Self {
        Self([V4; 2].map(process))
    }

    fn communicator(&self, number: u8) -> ([Rank; 2], [SocketAddr; 2]) {
        connect(self.0.each_ref().map(|process| open_in(process, [number; 16])))
    }
}

/// Sends a short and a long message each way. The first short send must finish before anybody receives.
fn assert_works([low, high]: &mut [Rank; 2], round: usize) {
    let (short, long) = (small(2 * round), Message::new(2 * round + 1, MAX_TRANSFER));
    low.send_now(1, short);
    high.receive_now(0, short);
    high.send_now(0, short);
    low.receive_now(1, short);
    side_by_side(|| low.exchange(1, long), || high.exchange(0, long));
}

#[test]
fn many_communicators_have_one_data_connection() {
    let pair = Pair::new();
    let mut all: Vec<_> = (0..40).map(|number| pair.communicator(number)).collect();
    thread::scope(|scope| {
        for (ranks, _) in &mut all {
            scope.spawn(|| (0..2).for_each(|round| assert_works(ranks, round)));
        }
    });
    let listeners = all[0].1;
    assert!(all.iter().all(|(_, theirs)| *theirs == listeners));
    assert_eq!(connections(&listeners), 1);
}

#[test]
fn a_communicator_that_does_not_receive_blocks_no_other_and_loses_nothing() {
    for bytes in [10_000, 300_000] {
        let pair = Pair::new();
        let [mut stalled, mut other] = [0, 1].map(|number| pair.communicator(number).0);
        assert_works(&mut other, 0);
        let (count, stuck) = clog(&mut stalled[0], 1, bytes);
        (1..3).for_each(|round| assert_works(&mut other, round));
        let [sender, receiver] = &mut stalled;
        let receive_all =
            || (0..=count).for_each(|number| receiver.receive_now(0, Message::new(number, bytes)));
        side_by_side(receive_all, || sender.finish(stuck));
    }
}

#[test]
fn what_is_kept_for_a_late_receiver_is_bounded() {
    let pair = Pair::new();
    let [[mut sender, _late], [mut other_sender, mut other_receiver]] =
        [0, 1].map(|number| pair.communicator(number).0);
    sender.send_now(1, small(0));
    let sends: Vec<_> = (1..200).map(|number| sender.send(1, Message::new(number, 100_000))).collect();
    // Only this thread reads, so only its allocations count.
    let mut kept = 0;
    for number in 0..30 {
        let (send, receive) = (other_sender.send(1, small(number)), other_receiver.receive(0, small(number)));
        until("the other's message", || {
            sender.poll();
            other_sender.poll();
            kept += heap(|| _ = other_receiver.poll());
            other_receiver.outcome(receive).is_some()
        });
        other_sender.finish(send);
    }
    assert!(sender.outcome(sends[11]).is_none());
    assert!((100_000..1_200_000).contains(&kept), "{kept} bytes");
}

#[test]
fn a_communicator_that_ends_inside_a_message_corrupts_no_other() {
    for (quitter, closes) in [(0, false), (0, true), (1, false), (1, true)] {
        let pair = Pair::new();
        let [mut failed, mut other] = [0, 1].map(|number| pair.communicator(number).0);
        assert_works(&mut other, 0);
        assert_works(&mut failed, 0);
        let message = Message::new(2, MAX_TRANSFER);
        let (send, receive) = (failed[0].send(1, message), failed[1].receive(0, message));
        failed[1].poll();
        failed[quitter].transport().abandon();
        let before = failed[1].buffer(receive).to_vec();
        assert!(before.contains(&BLANK) && failed[0].outcome(send).is_none());
        if closes {
            failed[quitter].close();
        }
        (1..3).for_each(|round| assert_works(&mut other, round));
        match (quitter, closes) {
            (0, true) => drop(loss(failed[1].wait(receive))),
            (1, _) => assert!(failed[1].buffer(receive) == before),
            _ => {}
        }
    }
}

#[test]
fn a_communicator_drains_behind_another_s_unreceived_data() {
    let pair = Pair::new();
    let [mut stalled, [mut leaver, mut stayer]] = [0, 1].map(|number| pair.communicator(number).0);
    clog(&mut stalled[0], 1, 10_000);
    leaver.send_now(1, small(0));
    let drain = leaver.transport().drain().unwrap();
    drain.shut_down();
    until("the acknowledgements", || drain.unacknowledged().is_empty());
    leaver.close();
    stayer.receive_now(0, small(0));
    let receive = stayer.receive(0, small(1));
    assert!(loss(stayer.wait(receive)).ends_with("it has closed"));
}

#[test]
fn a_sleeper_is_woken_whoever_reads_its_message() {
    let pair = Pair::new();
    let mut all = [0, 1, 2].map(|number| pair.communicator(number).0);
    thread::scope(|scope| {
        for (index, [sender, receiver]) in (0..).zip(&mut all) {
            scope.spawn(move || (0..20).for_each(|number| receiver.receive_now(0, small(number))));
            scope.spawn(move || {
                for number in 0..20 {
                    thread::sleep(MOMENT / (50 + 20 * index));
                    sender.send_now(1, small(number));
                }
            });
        }
    });
}

fn next_event(member: &Member) -> Event {
    let mut event = None;
    until("an event", || {
        event = member.next_event();
        event.is_some()
    });
    event.unwrap()
}

#[test]
fn a_session_gives_no_access_to_another_communicator() {
    let Pair([ours, theirs]) = Pair::new();
    let [own, shared, private] =
        [(&ours, 1), (&theirs, 1), (&theirs, 2)].map(|(at, key)| Member::new(at, [key; 16]).unwrap());
    let channel = own.open(0, (1, shared.address()), 0);
    assert_eq!(next_event(&own), Event::Accepted(channel));
    let intrusion = own.open(0, (1, private.address()), 0);
    assert_eq!(next_event(&own), Event::Closed(intrusion, rustix::io::Errno::CONNREFUSED));
    assert_eq!(private.next_event(), None);
}

#[test]
fn control_messages_come_in_order_and_then_the_orderly_end() {
    let Pair(processes) = Pair::new();
    let [first, second] = processes.each_ref().map(|process| Member::new(process, [1; 16]).unwrap());
    let channel = first.open(3, (1, second.address()), 9);
    assert_eq!(next_event(&first), Event::Accepted(channel));
    // More than the kernel takes at once.
    let message = |number: usize| vec![number as u8; number % (oxccl_tcp::MAX_MESSAGE + 1)];
    (0..5000).for_each(|number| first.send(channel, &message(number)));
    until("the acknowledgement", || first.is_acknowledged(channel));
    drop(first);
    assert_eq!(next_event(&second), Event::Incoming { channel, peer: 3, purpose: 9 });
    (0..5000).for_each(|number| assert_eq!(next_event(&second), Event::Message(channel, message(number))));
    assert_eq!(next_event(&second), Event::Closed(channel, rustix::io::Errno::PIPE));
}

/// The receiver's thread is held in its waker, so it reads nothing, as if its process were stopped.
#[test]
fn a_peer_that_reads_no_control_messages_has_not_vanished() {
    struct Stall;
    impl Wake for Stall {
        fn wake(self: Arc<Self>) {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| thread::sleep(Duration::from_secs(4)));
        }
    }
    let impatient = Options { host_timeout: Duration::from_secs(2), ..process(V4) };
    let [first, second] = [impatient, process(V4)].map(|process| Member::new(&process, [1; 16]).unwrap());
    second.set_waker(Some(Arc::new(Stall).into()));
    let channel = first.open(0, (1, second.address()), 0);
    assert_eq!(next_event(&first), Event::Accepted(channel));
    (0..500).for_each(|_| first.send(channel, &[0; 4000]));
    thread::sleep(MOMENT);
    assert!(!first.is_acknowledged(channel));
    until("the acknowledgement", || first.is_acknowledged(channel));
    assert_eq!(first.next_event(), None);
}
