//! The host's puts, gets and signals, on one host and between pretend hosts.

use std::sync::Barrier;
use std::thread;
use std::time::{Duration, Instant};

use oxccl::{Communicator, ErrorKind, Result, SharedBuffer, UniqueId};

use crate::{assert_refused, eventually, on_ranks, patient_settings};

/// Gives each rank a thread, and the host that `hosts` has for it.
fn on_hosts(hosts: &[u8], body: impl Fn(Communicator) -> Result<()> + Sync) {
    let mut settings = patient_settings();
    settings.set("OXCCL_IFACE", "lo").unwrap();
    let id = UniqueId::new_with(&settings).unwrap();
    thread::scope(|scope| {
        for (rank, host) in hosts.iter().enumerate() {
            let (id, body, mut settings) = (&id, &body, settings.clone());
            settings.set("OXCCL_HOST_ID", &host.to_string()).unwrap();
            scope.spawn(move || {
                body(Communicator::join_with(id, rank, hosts.len(), &settings).unwrap()).unwrap()
            });
        }
    });
}

const PAIRS: [[u8; 2]; 2] = [[0, 0], [0, 1]];

#[test]
fn every_rank_puts_to_and_gets_from_every_other() {
    // Longer than two messages between hosts.
    const LONG: usize = 150_001;
    let block = |from: usize, to: usize, len| (0..len).map(move |i| (i * 9 + from * 3 + to) as u32);
    on_hosts(&[0, 1, 0], |comm| {
        let (rank, window) = (comm.rank(), comm.allocate_window::<u32>(3 * LONG + comm.rank())?);
        assert_eq!([2, 3].map(|rank| window.len_of(rank)), [Some(3 * LONG + 2), None]);
        for (index, len) in [0, 1, 1000, LONG].into_iter().enumerate() {
            for peer in 0..3 {
                comm.put(&block(rank, peer, len).collect::<Vec<_>>(), peer, &window, rank * LONG)?;
                comm.signal(peer, index)?;
            }
            let mut seen = vec![0; len];
            for peer in 0..3 {
                comm.wait_signal(peer, index, 1)?;
                comm.get(&mut seen, rank, &window, peer * LONG)?;
                assert!(seen.iter().copied().eq(block(peer, rank, len)));
                comm.get(&mut seen, peer, &window, rank * LONG)?;
                assert!(seen.iter().copied().eq(block(rank, peer, len)));
            }
            comm.barrier()?;
        }
        Ok(())
    });
}

#[test]
fn the_target_makes_no_call_and_a_flush_waits_for_it() {
    const LEN: usize = 1 << 20;
    for hosts in PAIRS {
        let done = Barrier::new(2);
        on_hosts(&hosts, |comm| {
            let (window, mut last) = (comm.allocate_window::<u64>(LEN * comm.rank())?, [0]);
            if comm.rank() == 0 {
                // Far more than any ring holds.
                (0..5000).try_for_each(|_| comm.signal(1, 3))?;
                comm.put(&vec![7; LEN], 1, &window, 0)?;
                comm.flush_puts()?;
            }
            done.wait();
            if comm.rank() == 1 {
                comm.get(&mut last, 1, &window, LEN - 1)?;
                assert_eq!(last, [7]);
                comm.wait_signal(0, 3, 5000)?;
            }
            Ok(())
        });
    }
}

#[test]
fn a_rank_may_leave_once_it_has_its_signal() {
    let has_left = Barrier::new(2);
    on_hosts(&[0, 1], |comm| {
        let window = comm.allocate_window::<u8>(1)?;
        if comm.rank() == 1 {
            let outcome = comm.wait_signal(0, 0, 1);
            drop((window, comm));
            has_left.wait();
            return outcome;
        }
        let outcome = comm.put(&[1], 1, &window, 0).and_then(|()| comm.signal(1, 0));
        has_left.wait();
        outcome.and_then(|()| comm.flush_puts())?;
        let error = comm.wait_signal(1, 0, 1).unwrap_err();
        assert_eq!(
            error.message(),
            "rank 0 needs rank 1 for a wait for a signal, but every other rank has left"
        );
        Ok(())
    });
}

#[test]
fn a_rank_can_leave_while_a_peer_keeps_asking() {
    on_hosts(&[0, 1], |comm| {
        let (window, start) = (comm.allocate_window::<u8>(1)?, Instant::now());
        if comm.rank() == 1 {
            comm.wait_signal(0, 0, 1)?;
            // Before the window, so that every get is valid.
            drop(comm);
            return Ok(());
        }
        let mut outcome = comm.signal(1, 0);
        while outcome.is_ok() && start.elapsed() < Duration::from_secs(60) {
            outcome = comm.get(&mut [0], 1, &window, 0);
        }
        assert_eq!(outcome.map_err(|error| error.kind()), Err(ErrorKind::RankLost));
        Ok(())
    });
}

#[test]
fn a_put_to_a_dropped_window_changes_no_other_memory() {
    for hosts in PAIRS {
        let step = Barrier::new(2);
        on_hosts(&hosts, |comm| {
            let window = comm.allocate_window::<u8>(4096)?;
            if comm.rank() == 0 {
                step.wait();
                let outcome = comm.put(&[1; 4096], 1, &window, 0).and_then(|()| comm.flush_puts());
                step.wait();
                let cause = outcome
                    .err()
                    .map(|error| error.message().contains("a window that rank 1 has deregistered"));
                assert_eq!(cause, (hosts[1] == 1).then_some(true));
            } else {
                drop(window);
                let later: Vec<_> = (0..8).map(|_| SharedBuffer::<u8>::new(4096).unwrap()).collect();
                step.wait();
                step.wait();
                assert!(later.iter().all(|buffer| buffer.iter().all(|&byte| byte == 0)));
            }
            Ok(())
        });
    }
}

#[test]
fn a_borrowed_buffer_cannot_become_a_target() {
    on_ranks::<2>(|comm| {
        let buffer = SharedBuffer::<u8>::new(8)?;
        let outcome = if comm.rank() == 0 {
            comm.allocate_window::<u8>(8).map(drop)
        } else {
            comm.register(&buffer).map(drop)
        };
        let error = outcome.unwrap_err();
        assert_eq!(
            error.message(),
            "rank 0 and rank 1 disagree about whether a window takes one-sided calls"
        );
        Ok(())
    });
}

#[test]
fn bad_arguments_are_refused_and_the_communicator_goes_on() {
    on_hosts(&[0, 1], |comm| {
        let (window, other) = (comm.allocate_window::<u16>(4)?, comm.split(Some(0), 0)?.unwrap());
        assert_refused(
            comm.put(&[0; 2], 1, &window, 3),
            "4 bytes at offset 6 are outside the 8 bytes that rank 1 registered",
        );
        assert_refused(comm.get(&mut [0], 2, &window, 0), "peer 2 is not among the 2 ranks");
        assert_refused(
            comm.get(&mut [0], 0, &window, 1 << 63),
            "element 9223372036854775808 is outside the window",
        );
        assert_refused(other.put(&[0], 0, &window, 0), "the window belongs to another communicator");
        assert_refused(comm.wait_signal(0, oxccl::SIGNALS, 1), "there is no signal 32: the host has 32");
        assert_eq!(other.signal(0, 0).unwrap_err().kind(), ErrorKind::InvalidUsage);
        comm.barrier()
    });
}

#[test]
fn a_wait_ends_on_a_timeout_that_names_the_peer_or_on_an_abort() {
    for (hosts, aborts) in PAIRS.into_iter().flat_map(|hosts| [(hosts, false), (hosts, true)]) {
        // Neither rank fails the communicator while the other is in a collective, or leaves before it has seen why.
        let step = Barrier::new(2);
        on_hosts(&hosts, |comm| {
            let _window = comm.allocate_window::<u8>(0)?;
            step.wait();
            if comm.rank() == 1 {
                if aborts {
                    // So that rank 0 is mostly waiting by then. It gets the same error if it is not.
                    thread::sleep(Duration::from_millis(20));
                    comm.abort();
                }
                step.wait();
                eventually(|| comm.status().is_err());
                return Ok(());
            }
            let expected = if aborts {
                "rank 1 aborted the communicator"
            } else {
                comm.set_timeout(Duration::from_millis(200))?;
                "rank 0 timed out after 200 ms (OXCCL_TIMEOUT) in a wait for a signal, waiting for rank 1"
            };
            let outcome = comm.wait_signal(1, 0, 1);
            step.wait();
            let error = outcome.unwrap_err();
            assert!(error.message().ends_with(expected), "{error}");
            Ok(())
        });
    }
}
