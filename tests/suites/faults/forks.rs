//! A forked child neither breaks its parent nor can pose as it.

use oxccl::{Communicator, ErrorKind, Op, Operation, SharedBuffer, UniqueId};
use oxccl_tests::process::{assert_succeeds, fork};

use crate::{assert_fails, assert_works, run};

/// What a parent has when it forks.
struct Estate {
    comm: Communicator,
    buffer: SharedBuffer<u32>,
    _window: oxccl::Window,
    pending: oxccl::Request<[u8; 1]>,
}

/// Every rank forks a child that runs `child`, and must then still have the use of everything.
fn survives(child: impl Fn(&mut Option<Estate>)) {
    run(2, |rank| {
        let (comm, peer) = (rank.join(), 1 - rank.index);
        let mut buffer = SharedBuffer::new(100_000).unwrap();
        buffer.fill(1);
        let _window = comm.register(&buffer).unwrap();
        let pending = comm.start(Operation::Recv { from: peer }, [0]);
        let mut estate = Some(Estate { comm, buffer, _window, pending });
        assert_succeeds(fork(|| child(&mut estate)));
        rank.meet_at("the children have gone");

        let Estate { comm, mut buffer, _window, pending } = estate.unwrap();
        comm.status().unwrap();
        comm.send([7u8], peer).unwrap();
        assert_eq!(pending.wait().unwrap(), [7]);
        comm.all_reduce(&mut buffer, Op::Sum).unwrap();
        assert!(buffer.iter().all(|&sum| sum == 2));
        assert_works(&comm.split(Some(0), 0).unwrap().unwrap());
    });
}

#[test]
fn a_child_that_exits() {
    survives(|_| {});
}

#[test]
fn a_child_that_drops_everything() {
    survives(|estate| *estate = None);
}

#[test]
fn a_child_that_makes_calls_is_refused() {
    survives(|estate| {
        let Estate { comm, buffer, pending, .. } = estate.take().unwrap();
        comm.abort();
        for outcome in [
            comm.barrier(),
            comm.status(),
            comm.flush(),
            comm.split(None, 0).map(drop),
            comm.register(&buffer).map(drop),
            comm.start(Operation::Barrier, ()).wait().map_err(Into::into),
            pending.wait().map(drop).map_err(Into::into),
        ] {
            assert_fails(outcome, ErrorKind::InvalidUsage, &["a forked child cannot use its parent's"]);
        }
    });
}

#[test]
fn a_child_makes_a_communicator_of_its_own() {
    survives(|_| {
        let id = UniqueId::new().unwrap();
        let work = |rank| {
            let comm = Communicator::join(&id, rank, 2).unwrap();
            let mut buffer = SharedBuffer::<u32>::new(100_000).unwrap();
            let _window = comm.register(&buffer).unwrap();
            buffer.fill(5);
            let sums = comm.start(Operation::AllReduce { op: Op::Sum }, buffer).wait().unwrap();
            assert!(sums.iter().all(|&sum| sum == 10));
        };
        let grandchild = fork(|| work(1));
        work(0);
        assert_succeeds(grandchild);
    });
}
