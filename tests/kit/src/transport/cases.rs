//! The promises of `oxccl_backend::transport`, one by one.

use std::thread;

use oxccl_backend::transport::Stream::{Collective, PointToPoint, Tagged};
use oxccl_backend::transport::{Fault, MAX_ADDRESS, MAX_TRANSFER, Rest, TAG_MASK, Transfer};

use super::Subject;
use super::rank::{BLANK, MOMENT, Message, Rank, until};

/// More of the longest messages than any transport buffers.
const FLOOD: usize = 24;

/// Opens whatever connection the two ranks need.
fn warm_up(me: &mut Rank) {
    me.exchange(1 - me.rank, Message::new(1_000_000, 1));
    me.meet();
}

/// Posts all of `messages` in both directions with each peer, and only then waits.
fn exchange_all(me: &mut Rank, messages: &[Message]) {
    let rank = me.rank;
    let mut posted = Vec::new();
    for &message in messages {
        for peer in (0..me.size).filter(|&peer| peer != rank) {
            posted.push((me.receive(peer, message), me.send(peer, message), peer, message));
        }
    }
    for (receive, send, peer, message) in posted {
        me.finish(send);
        me.check(receive, peer, message);
    }
}

fn is_blank(buffer: &[u8]) -> bool {
    buffer.iter().all(|&byte| byte == BLANK)
}

pub fn an_endpoint_describes_itself(subject: Subject) {
    subject.run(1, |_| {
        let (endpoint, other) = ((subject.open)(), (subject.open)());
        assert_eq!(endpoint.describe().lines().count(), 1);
        assert!(endpoint.address().len() <= MAX_ADDRESS);
        assert_ne!(endpoint.address(), other.address());
    });
}

pub fn every_size_arrives_at_any_alignment(subject: Subject) {
    // Thresholds lie at powers of two, less a header.
    let near_powers = (7..21).flat_map(|power| [-17, -16, -15, -1, 0, 1].map(|step| (1 << power) + step));
    let sizes: Vec<_> =
        (0..70).chain(near_powers).map(|bytes| bytes as usize).chain([MAX_TRANSFER]).collect();
    subject.run(2, |me| {
        for (number, &bytes) in sizes.iter().enumerate() {
            let message = Message::new(number, bytes);
            if me.rank == 0 {
                me.send_now(1, message);
                me.receive_now(1, message);
            } else {
                me.receive_now(0, message);
                me.send_now(0, message);
            }
        }
    });
}

pub fn a_receive_takes_a_shorter_message(subject: Subject) {
    let sizes = [(0, 8), (5, 6), (100, MAX_TRANSFER), (300_000, 300_001), (70_000, MAX_TRANSFER), (8, 8)];
    subject.run(2, |me| {
        for (number, (bytes, room)) in sizes.into_iter().enumerate() {
            if me.rank == 0 {
                me.send_now(1, Message::new(number, bytes));
            } else {
                let receive = me.receive(0, Message::new(number, room));
                me.check(receive, 0, Message::new(number, bytes));
            }
        }
    });
}

pub fn many_transfers_are_in_flight_both_ways(subject: Subject) {
    let message = |number: usize| {
        let bytes = if number % 200 == 7 { MAX_TRANSFER } else { number * 7919 % (1 << (number % 17)) };
        Message::new(number, bytes).on([Collective, PointToPoint, Collective, Tagged][number % 4])
    };
    let messages: Vec<_> = (0..2000).map(message).collect();
    subject.run(2, |me| exchange_all(me, &messages));
}

pub fn every_rank_reaches_every_other(subject: Subject) {
    subject.run(8, |me| {
        for (number, bytes) in [8, 300_000, 0, 5000].into_iter().enumerate() {
            let message = Message::new(number, bytes);
            exchange_all(me, &[message, message.on(PointToPoint), message.on(Tagged)]);
        }
    });
}

pub fn neither_stream_holds_the_other_up(subject: Subject) {
    for (clogged, free) in [(Collective, PointToPoint), (PointToPoint, Collective)] {
        let flood = || (0..FLOOD).map(|number| Message::new(number, MAX_TRANSFER).on(clogged));
        subject.run(2, |me| {
            let sends: Vec<_> =
                if me.rank == 0 { flood().map(|message| me.send(1, message)).collect() } else { Vec::new() };
            me.exchange(1 - me.rank, Message::new(0, 8).on(free));
            me.exchange(1 - me.rank, Message::new(1, MAX_TRANSFER).on(free));
            if me.rank == 1 {
                flood().for_each(|message| me.receive_now(0, message));
            }
            sends.into_iter().for_each(|send| me.finish(send));
        });
    }
}

pub fn a_small_send_finishes_before_its_receive(subject: Subject) {
    subject.run(2, |me| {
        warm_up(me);
        (0..8).for_each(|number| me.send_now(1 - me.rank, Message::new(number, 64)));
        me.meet();
        (0..8).for_each(|number| me.receive_now(1 - me.rank, Message::new(number, 64)));
    });
}

pub fn a_finished_send_needs_no_more_polls(subject: Subject) {
    subject.run(2, |me| {
        for (number, bytes) in [8, 0, 4096, 100_000, MAX_TRANSFER].into_iter().enumerate() {
            let message = Message::new(number, bytes);
            if me.rank == 0 {
                me.send_now(1, message);
                me.meet_outside();
            } else {
                me.receive_now(0, message);
                me.meet();
            }
        }
    });
}

pub fn finished_sends_outlive_their_transport(subject: Subject) {
    for bytes in [8, 20_000, MAX_TRANSFER] {
        subject.run(2, |me| {
            let messages = (0..4).map(|number| Message::new(number, bytes));
            if me.rank == 0 {
                messages.for_each(|message| me.send_now(1, message));
                me.close();
            } else {
                me.poll_for(MOMENT);
                messages.for_each(|message| me.receive_now(0, message));
            }
        });
    }
}

pub fn a_late_receiver_loses_nothing(subject: Subject) {
    for (count, bytes) in [(FLOOD, MAX_TRANSFER), (5000, 3000)] {
        subject.run(2, |me| {
            let messages = (0..count).map(|number| Message::new(number, bytes));
            if me.rank == 0 {
                let sends: Vec<_> = messages.map(|message| me.send(1, message)).collect();
                sends.into_iter().for_each(|send| me.finish(send));
            } else {
                thread::sleep(2 * MOMENT);
                messages.for_each(|message| me.receive_now(0, message));
            }
        });
    }
}

pub fn a_sleeping_receiver_is_woken(subject: Subject) {
    subject.run(2, |me| {
        // The first message finds no connection.
        for (number, bytes) in [8, 8, MAX_TRANSFER].into_iter().enumerate() {
            if me.rank == 0 {
                thread::sleep(MOMENT);
                me.send_now(1, Message::new(number, bytes));
            } else {
                me.receive_now(0, Message::new(number, bytes));
            }
        }
    });
}

pub fn an_idle_transport_is_quiet(subject: Subject) {
    subject.run(2, |me| {
        warm_up(me);
        // A message that nobody has asked for yet must not keep its receiver awake.
        me.send_now(1 - me.rank, Message::new(0, 8));
        let awaited = Message::new(0, 8).on(PointToPoint);
        let receive = me.receive(1 - me.rank, awaited);
        until("quiet", || !me.poll() && (me.transport().rest() == Rest::Briefly || !me.sleep(MOMENT)));
        me.meet();
        me.send_now(1 - me.rank, awaited);
        me.check(receive, 1 - me.rank, awaited);
        me.receive_now(1 - me.rank, Message::new(0, 8));
    });
}

pub fn another_tag_is_not_delivered(subject: Subject) {
    for bytes in [8, 100_000] {
        subject.run(2, |me| {
            warm_up(me);
            let token = match me.rank {
                0 => me.send(1, Message::new(1, bytes)),
                _ => me.receive(0, Message::new(2, bytes)),
            };
            me.meet();
            me.poll_for(MOMENT);
            me.meet();
            me.transport().abandon();
            me.close();
            if me.rank == 1 {
                assert!(matches!(me.outcome(token), None | Some(Err(_))));
                assert!(is_blank(me.buffer(token)));
            }
        });
    }
}

pub fn a_longer_message_is_a_fault(subject: Subject) {
    for room in [0, 8, 100_000] {
        subject.run(2, |me| {
            if me.rank == 0 {
                me.send(1, Message::new(0, room + 1));
            } else {
                let receive = me.receive(0, Message::new(0, room));
                assert!(matches!(me.wait(receive), Err(Fault::Unexpected)));
                assert!(is_blank(&me.buffer(receive)[room..]));
            }
            me.meet();
            me.transport().abandon();
            me.close();
        });
    }
}

pub fn abandoned_memory_is_left_alone(subject: Subject) {
    subject.run(2, |me| {
        warm_up(me);
        let message = Message::new(0, 64);
        if me.rank == 0 {
            let receive = me.receive(1, message);
            for number in 0..FLOOD {
                me.send(1, Message::new(number, MAX_TRANSFER));
            }
            me.poll();
            // The peer makes no call meanwhile.
            me.transport().abandon();
            me.meet_outside();
            me.meet_outside();
            me.close();
            assert!(is_blank(me.buffer(receive)));
        } else {
            me.meet_outside();
            me.send(0, message);
            me.poll_for(MOMENT);
            me.transport().abandon();
            me.close();
            me.meet_outside();
        }
    });
}

pub fn registered_memory_carries_messages(subject: Subject) {
    const HALF: usize = 1 << 20;
    subject.run(2, |me| {
        let (rank, peer) = (me.rank, 1 - me.rank);
        let pattern = |from| Message::new(0, HALF).filled(from, 1 - from);
        let mut memory = pattern(rank);
        memory.resize(2 * HALF, BLANK);
        let base = memory.as_mut_ptr();
        // SAFETY: the memory outlives the transport.
        unsafe { me.transport().register(base, 2 * HALF).unwrap() };
        for (number, piece) in [0, 3, 5000, HALF].windows(2).enumerate() {
            let transfer = |half: usize, from: usize| Transfer {
                peer,
                stream: Collective,
                tag: TAG_MASK - (2 * number + from) as u64,
                address: base.wrapping_add(half * HALF + piece[0]),
                bytes: piece[1] - piece[0],
                token: (2 * number + half) as u64,
            };
            // SAFETY: the pieces lie apart within the memory, and are left alone until they finish.
            let tokens = unsafe { [me.submit(transfer(1, peer), false), me.submit(transfer(0, rank), true)] };
            tokens.into_iter().for_each(|token| me.wait(token).unwrap());
        }
        me.meet();
        me.close();
        assert!(memory[HALF..] == pattern(peer)[..HALF]);
    });
}
