//! Puts, signals and waits in a stream, as NCCL's one-sided calls make them.

use std::thread;

use oxccl::internal::{ForeignWindow, Step};
use oxccl::{Communicator, ErrorKind};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::{A_WHILE, UserStream};

use crate::caller::{Caller, await_error};
use crate::failures::assert_names;

/// More than a message between hosts, and than the proxy's bounce buffer.
const COUNT: usize = 150_001;

/// One of two ranks. Its window has a source, an inbox, and a place for what its stream has read from the inbox.
struct Exchange<'a> {
    caller: &'a Caller,
    comm: &'a Communicator,
    window: ForeignWindow,
}

impl<'a> Exchange<'a> {
    fn new(caller: &'a Caller, comm: &'a Communicator) -> Self {
        let (device, memory) = (caller.stream.stream().device(), (caller.memory.address(), 12 * COUNT));
        // SAFETY: the caller outlives the window.
        let window = unsafe { ForeignWindow::register(comm, Some(device), memory, true, false) }.unwrap();
        Self { caller, comm, window }
    }

    fn peer(&self) -> usize {
        1 - self.comm.rank()
    }

    fn enqueue(&self, stream: &dyn UserStream, steps: &[Step]) {
        // SAFETY: each test waits for its streams before it frees anything.
        unsafe { self.comm.run_steps(steps, Some(stream.stream()), None) }.unwrap();
    }

    fn put(&self, stream: &dyn UserStream, source: *mut u8, bytes: usize) {
        let put = self.window.transfer_step(self.comm, true, (self.peer(), 4 * COUNT), (source, bytes));
        self.enqueue(stream, &[put.unwrap(), self.comm.signal_step(self.peer(), 0).unwrap()]);
    }

    fn wait(&self) {
        self.enqueue(&*self.caller.stream, &[self.comm.wait_step(self.peer(), 0, 1).unwrap()]);
    }

    /// The stream's own work, which must see what was put before the signal.
    fn read_inbox(&self) -> Vec<u32> {
        let inbox = self.caller.memory.address().wrapping_add(4 * COUNT);
        // SAFETY: both ranges are in the buffer.
        unsafe { self.caller.stream.copy(&[(inbox, inbox.wrapping_add(4 * COUNT), 4 * COUNT)]) };
        self.caller.stream.finish(self.comm).unwrap();
        self.caller.read(2 * COUNT, COUNT)
    }
}

fn values(rank: usize, round: usize) -> Vec<u32> {
    (0..COUNT).map(|index| (index * 7 + 2 * round + rank) as u32).collect()
}

/// The ranks take turns to be late. The source is on the device, then on the host, and then a graph has the calls.
pub fn puts_and_waits_keep_their_place_in_a_stream_and_in_a_graph(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 12 * COUNT);
        let (comm, stream) = (caller.join_and_warm_up(rank), &*caller.stream);
        let exchange = Exchange::new(&caller, &comm);
        let put_and_wait = |source| {
            exchange.put(stream, source, 4 * COUNT);
            exchange.wait();
        };
        let replay = stream.record(&mut || put_and_wait(caller.memory.address()));
        for round in 0..6 {
            let mut own = values(rank.index, round);
            caller.write(0, &own);
            rank.meet();
            if round % 2 == rank.index {
                thread::sleep(A_WHILE / 4);
            }
            match round {
                0 | 4 => put_and_wait(caller.memory.address()),
                1 => put_and_wait(own.as_mut_ptr().cast()),
                _ => replay(),
            }
            assert!(exchange.read_inbox() == values(exchange.peer(), round), "round {round}");
            rank.meet();
        }
    });
}

/// Signals only count. If the second overtook the first, the peer would take it for the first put's.
pub fn a_signal_does_not_overtake_a_put_in_another_stream(setup: &Setup) {
    signal_after_a_slow_put(setup, true);
    signal_after_a_slow_put(setup, false);
}

fn signal_after_a_slow_put(setup: &Setup, is_in_stream: bool) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 12 * COUNT);
        let (other, comm) = (caller.memory.stream().unwrap(), caller.join_and_warm_up(rank));
        let exchange = Exchange::new(&caller, &comm);
        caller.write(0, &values(rank.index, 1));
        rank.meet();
        if rank.index == 0 {
            // SAFETY: it touches no memory.
            (0..30).for_each(|_| unsafe { caller.stream.copy(&[]) });
            exchange.put(&*caller.stream, caller.memory.address(), 4 * COUNT);
            let (signal, stream) = (comm.signal_step(1, 0).unwrap(), is_in_stream.then(|| other.stream()));
            // SAFETY: a signal has no buffer.
            unsafe { comm.run_steps(&[signal], stream, None) }.unwrap();
            [&caller.stream, &other].iter().for_each(|stream| stream.finish(&comm).unwrap());
        } else {
            exchange.wait();
            assert!(exchange.read_inbox() == values(0, 1));
        }
        rank.meet();
    });
}

pub fn a_wait_that_fails_names_the_peer_and_stops_its_stream(setup: &Setup) {
    setup.run(setup.job(2), |rank| {
        let caller = Caller::new(setup, rank, 12 * COUNT);
        let comm = caller.join_and_warm_up(rank);
        let exchange = Exchange::new(&caller, &comm);
        rank.meet();
        if rank.index == 0 {
            comm.set_timeout(A_WHILE).unwrap();
            exchange.wait();
            exchange.wait();
            assert_names(&await_error(&comm), ErrorKind::Timeout, &["a wait for a signal", "rank 1"]);
            caller.assert_waits("a wait that has timed out");
            comm.abort();
            caller.assert_goes_on("after an abort");
        }
        rank.meet();
    });
}
