//! Calls stay right as their counters pass the widths to which any could be cut.

use std::thread;

use super::queue::Protocol;
use crate::{Communicator, Op, Settings, UniqueId};

/// Far enough below a power of two that every ring is in use when it is passed.
const LEAD: u64 = 40;

fn exercise(comm: &Communicator) {
    let (rank, peer) = (comm.rank(), 1 - comm.rank());
    for round in 0..2 * LEAD as u32 {
        let mut values = vec![round + rank as u32; [1, 500, 30_000][round as usize % 3]];
        comm.all_reduce(&mut values, Op::Sum).unwrap();
        assert!(values.iter().all(|&sum| sum == 2 * round + 1));
        values.fill(round + rank as u32);
        for sender in 0..2 {
            if rank == sender { comm.send(&values, peer) } else { comm.recv(&mut values, peer) }.unwrap();
        }
        assert!(values.iter().all(|&value| value == round));
    }
}

#[test]
fn counters_pass_32_40_and_48_bits() {
    for transport in ["auto", "tcp"] {
        let (id, mut settings) = (UniqueId::local().unwrap(), Settings::default());
        settings.set("OXCCL_TRANSPORT", transport).unwrap();
        settings.set("OXCCL_TIMEOUT", "60s").unwrap();
        let meeting = std::sync::Barrier::new(2);
        let be_rank = |rank| {
            let comm = Communicator::join_with(&id, rank, 2, &settings).unwrap();
            exercise(&comm);
            for bits in [32, 40, 48] {
                meeting.wait();
                comm.driver().unwrap().with_engine(|engine| {
                    engine.clock.skip_to(u32::MAX - LEAD as u32);
                    for queue in engine
                        .pairs
                        .iter_mut()
                        .flatten()
                        .map(|pair| &mut **pair)
                        .chain([&mut engine.collectives])
                    {
                        queue.calls = (1 << bits) - LEAD;
                        // A pair's ring has a test of its own.
                        let Protocol::Collectives(collectives) = &mut queue.protocol else { continue };
                        match &mut collectives.executor.transfers {
                            Some(transfers) => transfers.skip_to(queue.calls),
                            None => collectives.executor.rings.skip_to(queue.calls),
                        }
                    }
                });
                meeting.wait();
                exercise(&comm);
            }
            // The journal still explains a disagreement.
            let error = comm.all_reduce(&mut vec![0u8; 1 + rank], Op::Sum).unwrap_err();
            assert!(error.message().contains(&format!("collective {}:", (1u64 << 48) + LEAD + 1)), "{error}");
            meeting.wait();
        };
        thread::scope(|scope| _ = [0, 1].map(|rank| scope.spawn(move || be_rank(rank))));
    }
}
