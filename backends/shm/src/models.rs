//! The protocol's real types under the interleavings and weak-memory outcomes that loom explores.
//!
//! Run them with `RUSTFLAGS="--cfg loom" cargo test -p oxccl-shm --lib`. Loom's atomics cannot lie in
//! a mapping, so each model holds the parts of a segment that it needs, and uses them as
//! [`Segment`](crate::Segment) and the engine do.

use std::time::Duration;

use loom::cell::UnsafeCell;
use loom::thread;
use oxccl_backend::ring::Tier;
use oxccl_backend::{Error, error};

use crate::journal::Line;
use crate::notifier::Watchers;
use crate::poison::{Poison, Report};
use crate::sync::{AtomicU64, Ordering, fence};
use crate::{Counter, Header, Journal, Notifier, Stamp};

/// Explores every execution of `threads` on a new `T`.
fn explore<T: Default + 'static>(threads: &'static [fn(&T)]) {
    explore_up_to(None, threads);
}

/// Leaves out the executions with more `preemptions`, for a model that has too many.
fn explore_up_to<T: Default + 'static>(preemptions: Option<usize>, threads: &'static [fn(&T)]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = preemptions;
    model.check(move || {
        // Loom's threads take turns on one real thread, and its own `Arc` would add orderings.
        let shared = std::rc::Rc::new(T::default());
        let (first, others) = threads.split_first().expect("a model has a thread");
        for body in others {
            let shared = shared.clone();
            thread::spawn(move || body(&shared));
        }
        first(&shared);
    });
}

fn spin_until(is_ready: impl Fn() -> bool) {
    while !is_ready() {
        thread::yield_now();
    }
}

/// One cell or slot of a ring, and the release counter of its reader.
#[derive(Default)]
struct Cell {
    header: Header,
    payload: UnsafeCell<u64>,
    released: Counter,
}

impl Cell {
    /// The messages that use this cell, one after another.
    fn messages(tier: Tier) -> impl Iterator<Item = u64> {
        (0..3).map(move |turn| turn * tier.depth())
    }

    fn stamp(message: u64) -> Stamp {
        Stamp { digest: message + 100, zero_copy: message + 200, note: message + 300 }
    }

    fn write_all(&self, tier: Tier) {
        for message in Self::messages(tier) {
            spin_until(|| self.released.get() >= tier.credit_for(message));
            // SAFETY: loom checks that no other access races with this one.
            self.payload.with_mut(|payload| unsafe { *payload = message + 400 });
            self.header.publish(message, Self::stamp(message));
        }
    }

    fn read_all(&self, tier: Tier) {
        for message in Self::messages(tier) {
            spin_until(|| self.header.holds(message));
            assert_eq!(self.header.stamp(), Self::stamp(message));
            // SAFETY: as for the write.
            assert_eq!(self.payload.with(|payload| unsafe { *payload }), message + 400);
            self.released.set(message + 1);
        }
    }
}

#[test]
fn a_message_is_read_whole_before_its_cell_is_reused() {
    explore::<Cell>(&[|cell| cell.write_all(Tier::Cell), |cell| cell.read_all(Tier::Cell)]);
}

#[test]
fn a_message_is_read_whole_before_its_slot_is_reused() {
    explore::<Cell>(&[|cell| cell.write_all(Tier::Slot), |cell| cell.read_all(Tier::Slot)]);
}

#[test]
fn a_ticket_taken_after_a_notification_shows_what_came_before_it() {
    explore::<(Notifier, Counter)>(&[
        |(notifier, flag)| {
            let ticket = notifier.ticket();
            if flag.get() == 0 {
                notifier.sleep(ticket, Duration::MAX);
            }
        },
        |(notifier, flag)| {
            flag.set(1);
            notifier.notify();
        },
    ]);
}

/// One rank's flags, and the notifiers of two ranks that wait for them.
#[derive(Default)]
struct Signaller {
    headers: [Header; 2],
    released: Counter,
    watchers: Watchers,
    notifiers: [Notifier; 2],
}

impl Signaller {
    fn wake_watchers(&self) {
        if self.watchers.any() {
            self.watchers.take(|rank| self.notifiers[rank].notify());
        }
    }

    /// The fast path, which has no fence.
    fn signal(&self, message: usize) {
        self.headers[message].publish(message as u64, Stamp::default());
        self.wake_watchers();
    }

    /// What the driver does when it stops polling.
    fn stop_polling(&self) {
        fence(Ordering::SeqCst);
        self.wake_watchers();
    }

    fn sleep_until(&self, rank: usize, is_ready: impl Fn() -> bool) {
        loop {
            let ticket = self.notifiers[rank].ticket();
            if is_ready() {
                return;
            }
            self.watchers.add(rank);
            if is_ready() {
                return;
            }
            self.notifiers[rank].sleep(ticket, Duration::MAX);
        }
    }

    fn await_message(&self, rank: usize, message: usize) {
        self.sleep_until(rank, || self.headers[message].holds(message as u64));
    }
}

#[test]
fn a_release_wakes_a_writer_that_sleeps_for_credit() {
    explore::<Signaller>(&[
        |reader| reader.sleep_until(0, || reader.released.get() >= 1),
        |reader| {
            reader.released.set(1);
            reader.wake_watchers();
            reader.stop_polling();
        },
    ]);
}

#[test]
fn a_sleeper_that_an_earlier_message_woke_is_still_woken() {
    explore::<Signaller>(&[
        |writer| writer.await_message(0, 1),
        |writer| {
            writer.signal(0);
            writer.signal(1);
            writer.stop_polling();
        },
    ]);
}

#[test]
fn a_message_wakes_every_sleeper() {
    explore_up_to::<Signaller>(
        Some(3),
        &[
            |writer| {
                writer.signal(0);
                writer.stop_polling();
            },
            |writer| writer.await_message(0, 0),
            |writer| writer.await_message(1, 0),
        ],
    );
}

/// The poison, the reports of two ranks that may fail, and the notifier of a third.
#[derive(Default)]
struct Failures {
    poison: Poison,
    reports: [Report; 2],
    notifier: Notifier,
}

impl Failures {
    fn error_of(rank: usize) -> Error {
        error!(Timeout, "rank {rank} gave up, in more than one word of the report: rank {rank}")
    }

    fn fail(&self, rank: usize) {
        if self.poison.raise(rank, || self.reports[rank].write(&Self::error_of(rank))) {
            self.notifier.notify();
        }
    }

    /// Whether there is an error, which must be whole.
    fn has_failed(&self) -> bool {
        let reporter = self.poison.reporter();
        reporter.inspect(|&rank| assert_eq!(self.reports[rank].read(), Self::error_of(rank))).is_some()
    }

    fn sleep_until_failed(&self) {
        loop {
            let ticket = self.notifier.ticket();
            if self.has_failed() {
                return;
            }
            self.notifier.sleep(ticket, Duration::MAX);
        }
    }
}

#[test]
fn poison_wakes_a_sleeper_with_a_whole_report() {
    explore::<Failures>(&[Failures::sleep_until_failed, |ranks| ranks.fail(0), |ranks| ranks.fail(1)]);
}

#[test]
fn a_rank_that_fails_second_reads_the_first_report() {
    fn fail_and_check(ranks: &Failures, rank: usize) {
        ranks.fail(rank);
        let reporter = ranks.poison.reporter();
        assert!(ranks.has_failed());
        assert_eq!(ranks.poison.reporter(), reporter, "the first error changed");
    }
    explore::<Failures>(&[|ranks| fail_and_check(ranks, 0), |ranks| fail_and_check(ranks, 1)]);
}

/// An input that peers read in place. It is atomic because the race on it is intended: only the reader's
/// check must be right.
#[derive(Default)]
struct ZeroCopyInput {
    input: AtomicU64,
    poison: Poison,
}

impl ZeroCopyInput {
    const REUSED: u64 = 1;

    fn fail_and_reuse(&self) {
        self.poison.raise(0, || ());
        self.input.store(Self::REUSED, Ordering::Relaxed);
    }

    fn read_in_place(&self) {
        let seen = self.input.load(Ordering::Relaxed);
        let is_confirmed = self.poison.reporter_after_reads().is_none();
        assert!(!(is_confirmed && seen == Self::REUSED), "confirmed a read of reused memory");
    }
}

#[test]
fn a_reader_never_confirms_what_the_owner_wrote_after_raising_the_poison() {
    explore::<ZeroCopyInput>(&[ZeroCopyInput::fail_and_reuse, ZeroCopyInput::read_in_place]);
}

#[test]
fn a_reader_never_confirms_what_the_owner_wrote_after_finding_the_poison() {
    explore::<ZeroCopyInput>(&[
        |input| _ = input.poison.raise(1, || ()),
        ZeroCopyInput::fail_and_reuse,
        ZeroCopyInput::read_in_place,
    ]);
}

#[test]
fn a_journal_entry_is_never_torn() {
    const CALLS: [u64; 2] = [1, 1 + Journal::DEPTH];
    fn entry(call: u64) -> [u64; 3] {
        [call + 1000, call + 2000, call + 3000]
    }
    fn write(line: &Line) {
        for call in CALLS {
            line.write(call, entry(call));
        }
        assert_eq!(CALLS.map(|call| line.read(call)), [None, Some(entry(CALLS[1]))]);
    }
    fn read(line: &Line, call: u64) {
        let read = line.read(call);
        assert!(read.is_none_or(|read| read == entry(call)), "call {call} has the entry {read:?}");
    }
    explore::<Line>(&[write, |line| read(line, CALLS[0])]);
    explore::<Line>(&[write, |line| read(line, CALLS[1])]);
}
