//! Requests and batches.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use oxccl::{Batch, ErrorKind, Input, Op, Operation};

use crate::{PATIENCE, assert_refused, eventually, on_ranks, ranks};

/// Far more than fits in shared memory at once, so that both ends must keep working.
const LARGE: usize = 1 << 20;
const SUM: Operation<'static> = Operation::AllReduce { op: Op::Sum };

#[test]
fn a_request_progresses_while_nobody_touches_it() {
    let [idle, busy] = ranks();
    let request = idle.start(SUM, vec![1u32; LARGE]);
    assert!(!request.is_done());
    let mut sums = vec![2u32; LARGE];
    busy.all_reduce(&mut sums, Op::Sum).unwrap();
    eventually(|| request.is_done());
    assert!(request.wait().unwrap() == sums && sums == vec![3; LARGE]);
}

#[test]
fn a_call_goes_on_after_a_wait_has_timed_out() {
    let [early, late] = ranks();
    let request = early.start_and_wait(SUM, vec![1u32; LARGE], Duration::ZERO);
    assert_eq!(request.wait_timeout(Duration::from_millis(10)), None);
    let theirs = late.start_and_wait(SUM, vec![2u32; LARGE], PATIENCE);
    assert_eq!(theirs.outcome(), Some(Ok(())));
    assert!(request.wait().unwrap() == vec![3; LARGE]);

    let refused = early.start_and_wait(Operation::Recv { from: 2 }, vec![0u8], PATIENCE);
    assert_refused(refused.wait_timeout(PATIENCE).unwrap(), "recv: peer 2 is not among the 2 ranks");
}

#[test]
fn a_new_timeout_reaches_a_pending_call() {
    let [comm, _idle] = ranks();
    assert!(comm.is_on_one_host() && comm.timeout() == Ok(PATIENCE));
    let request = comm.start(Operation::Barrier, ());
    comm.set_timeout(Duration::from_millis(100)).unwrap();
    let error = request.wait().unwrap_err().error;
    assert!(error.message().starts_with("rank 0 timed out after 100 ms"), "{error}");
}

#[test]
fn requests_and_blocking_calls_keep_their_order() {
    on_ranks::<3>(|comm| {
        let requests: Vec<_> =
            (1..40).map(|count| comm.start(SUM, vec![count as u32; count * 999])).collect();
        comm.barrier()?;
        assert!(requests.iter().all(|request| request.is_done()));
        for (index, request) in requests.into_iter().enumerate().rev() {
            assert!(request.wait()? == vec![3 * (index as u32 + 1); (index + 1) * 999]);
        }
        Ok(())
    });
}

#[test]
fn flush_waits_for_every_request() {
    on_ranks::<2>(|comm| {
        let peer = 1 - comm.rank();
        let send = comm.start(Operation::Send { to: peer }, Input(vec![1u32; LARGE]));
        let receive = comm.start(Operation::Recv { from: peer }, vec![0u32; LARGE]);
        comm.flush()?;
        assert!(send.is_done() && receive.is_done());
        Ok(())
    });
}

#[test]
fn a_wait_on_one_communicator_does_not_starve_another() {
    on_ranks::<2>(|first| {
        let second = first.split(Some(0), 0)?.unwrap();
        let (mut one, mut two) = (vec![1u32; LARGE], vec![2u32; LARGE]);
        if first.rank() == 0 {
            let request = first.start(SUM, one);
            second.all_reduce(&mut two, Op::Sum)?;
            one = request.wait()?;
        } else {
            first.all_reduce(&mut one, Op::Sum)?;
            second.all_reduce(&mut two, Op::Sum)?;
        }
        assert!(one == vec![2; LARGE] && two == vec![4; LARGE]);
        Ok(())
    });
}

#[test]
fn a_request_copies_its_counts() {
    let [early, late] = ranks();
    let mut counts = [1, 2];
    let barrier = early.start(Operation::Barrier, ());
    let request = early.start(Operation::AllGatherV { counts: &counts }, [7u8, 0, 0]);
    counts.fill(9);
    std::hint::black_box(&counts);
    late.barrier().unwrap();
    late.all_gather_v(&mut [0u8, 8, 9], &[1, 2]).unwrap();
    barrier.wait().unwrap();
    assert_eq!(request.wait().unwrap(), [7, 8, 9]);
}

#[test]
fn a_forgotten_request_keeps_its_buffer_and_finishes() {
    let [sender, receiver] = ranks();
    let data: Arc<[u32]> = vec![5; LARGE].into();
    let watch = Arc::downgrade(&data);
    mem::forget(sender.start(Operation::Send { to: 1 }, Input(data)));
    drop(sender);
    assert_eq!(watch.strong_count(), 1);
    let mut received = vec![0u32; LARGE];
    receiver.recv(&mut received, 0).unwrap();
    assert!(received == vec![5; LARGE]);
}

#[test]
fn a_request_outlives_its_communicator() {
    let requests = ranks::<3>().map(|comm| comm.start(SUM, vec![1u32; LARGE]));
    for request in requests {
        assert!(request.wait().unwrap() == vec![3; LARGE]);
    }
}

#[test]
fn dropping_a_request_waits_for_it() {
    on_ranks::<2>(|comm| {
        if comm.rank() == 0 {
            drop(comm.start(Operation::Send { to: 1 }, Input(vec![5u32; LARGE])));
            return Ok(());
        }
        let mut received = vec![0u32; LARGE];
        comm.recv(&mut received, 0)?;
        assert!(received == vec![5; LARGE]);
        Ok(())
    });
}

#[test]
fn a_failed_request_hands_its_buffers_back() {
    let [comm, _absent] = ranks();
    let refused = comm.start(Operation::Send { to: 2 }, Input(vec![1u8, 2])).wait().unwrap_err();
    assert_eq!((refused.error.kind(), refused.buffers.0), (ErrorKind::InvalidArgument, vec![1, 2]));

    let pending = comm.start(SUM, (vec![3u8], vec![0u8]));
    comm.abort();
    let aborted = pending.wait().unwrap_err();
    assert_eq!((aborted.error.kind(), aborted.buffers.0), (ErrorKind::Aborted, vec![3]));
}

#[test]
fn a_batch_cannot_deadlock_when_all_send_first() {
    on_ranks::<3>(|comm| {
        let outgoing = vec![comm.rank() as u32; LARGE];
        let mut incoming = vec![vec![9u32; LARGE]; 3];
        let mut batch = Batch::new();
        for to in 0..3 {
            batch.add(comm, Operation::Send { to }, Input(&outgoing))?;
        }
        batch.add(comm, Operation::Barrier, ())?;
        for (from, buffer) in incoming.iter_mut().enumerate() {
            batch.add(comm, Operation::Recv { from }, buffer)?;
        }
        batch.run()?;
        assert!((0..3).all(|from| incoming[from] == vec![from as u32; LARGE]));
        Ok(())
    });
}

#[test]
fn one_thread_drives_several_ranks() {
    let ranks = ranks::<4>();
    let mut buffers = vec![vec![1u32; LARGE]; 4];
    let mut batch = Batch::new();
    for (comm, buffer) in ranks.iter().zip(&mut buffers) {
        batch.add(comm, SUM, buffer).unwrap();
    }
    batch.run().unwrap();
    assert!(buffers == vec![vec![4; LARGE]; 4]);
}

#[test]
fn a_batch_that_is_not_run_does_nothing() {
    on_ranks::<2>(|comm| {
        if comm.rank() == 0 {
            Batch::new().add(comm, SUM, [1u8])?;
        }
        Batch::new().run()?;
        comm.barrier()
    });
}

#[test]
fn a_refused_call_does_not_stop_the_rest_of_its_batch() {
    on_ranks::<2>(|comm| {
        const REFUSAL: &str = "broadcast: root 2 is not among the 2 ranks";
        let mut sum = [1u8];
        let mut batch = Batch::new();
        assert_refused(batch.add(comm, Operation::Broadcast { root: 2 }, [0u8]), REFUSAL);
        batch.add(comm, SUM, &mut sum)?;
        assert_refused(batch.run(), REFUSAL);
        assert_eq!(sum, [2]);
        Ok(())
    });
}
