//! A rank that makes simple calls in a stream, for the tests of when calls run and how they fail.

use std::time::Duration;

use oxccl::{Communicator, DataType, Error, Op, Operation, RawBuffers, Result, Turn};
use oxccl_tests::Rank;
use oxccl_tests::conformance::memory::{Memory, Side};
use oxccl_tests::conformance::setup::Setup;
use oxccl_tests::conformance::user_stream::{A_WHILE, UserStream, within};

pub const SUM: Operation<'static> = Operation::AllReduce { op: Op::Sum };

/// For what must happen, on a busy machine.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// More bytes than any rank buffers for another, so that a send needs its receiver.
pub const LONG: usize = 64 << 20;

/// A stream and one buffer. Make it before the communicators: to free memory may wait for their calls.
pub struct Caller {
    pub stream: Box<dyn UserStream>,
    pub memory: Box<dyn Memory>,
    pub rank: usize,
}

impl Caller {
    pub fn new(setup: &Setup, rank: &Rank, bytes: usize) -> Self {
        let memory = (setup.memory)(rank.index, Side::Input)(bytes);
        Self { stream: memory.stream().expect("every rank has a device"), memory, rank: rank.index }
    }

    /// The job's communicator, after a collective and a transfer each way round the ranks.
    pub fn join_and_warm_up(&self, rank: &Rank) -> Communicator {
        let comm = rank.join();
        self.assert_works(&comm);
        let (next, previous) = ((rank.index + 1) % rank.size, (rank.index + rank.size - 1) % rank.size);
        for (to, from) in [(next, previous), (previous, next)] {
            self.exchange(&comm, (to, from), 1).and_then(|()| self.stream.finish(&comm)).unwrap();
        }
        // So that no rank's failure comes while another is still here.
        rank.meet();
        comm
    }

    /// In place, from element `first` on. The stream must pass the call before this is dropped.
    pub fn buffers(&self, first: usize, count: usize) -> RawBuffers {
        self.buffers_of(DataType::U32, first, count)
    }

    /// Likewise, for any type. `first` still counts in 4 bytes.
    pub fn buffers_of(&self, data_type: DataType, first: usize, count: usize) -> RawBuffers {
        let address = self.memory.address().wrapping_add(4 * first);
        // SAFETY: each test keeps within the buffer, and waits for the stream.
        unsafe { RawBuffers::new(address, address, count, data_type) }
    }

    pub fn enqueue(&self, comm: &Communicator, operation: Operation<'_>, count: usize) -> Result<()> {
        comm.enqueue_in(self.stream.stream(), operation, self.buffers(0, count))
    }

    /// A group that sends the first `count` elements, and receives the next.
    pub fn exchange(&self, comm: &Communicator, (to, from): (usize, usize), count: usize) -> Result<()> {
        let turn = Turn::take(self.stream.stream(), &[comm])?;
        comm.enqueue(&turn, Operation::Send { to }, self.buffers(0, count))?;
        comm.enqueue(&turn, Operation::Recv { from }, self.buffers(count, count))
    }

    pub fn write(&self, first: usize, values: &[u32]) {
        self.memory.write(4 * first, bytemuck::cast_slice(values));
    }

    pub fn read(&self, first: usize, count: usize) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(&self.memory.read(4 * first, 4 * count))
    }

    #[track_caller]
    pub fn assert_works(&self, comm: &Communicator) {
        self.write(0, &[1 + comm.rank() as u32]);
        self.enqueue(comm, SUM, 1).and_then(|()| self.stream.finish(comm)).unwrap();
        assert_eq!(self.read(0, 1), [(1..=comm.size() as u32).sum()]);
    }

    #[track_caller]
    pub fn assert_waits(&self, what: &str) {
        assert!(!self.stream.finishes_within(A_WHILE), "rank {}, {what}: the stream has gone on", self.rank);
    }

    #[track_caller]
    pub fn assert_goes_on(&self, what: &str) {
        assert!(self.stream.finishes_within(PATIENCE), "rank {}, {what}: the stream still waits", self.rank);
    }
}

/// Polls the communicator until a call has failed, as a watchdog does.
#[track_caller]
pub fn await_error(comm: &Communicator) -> Error {
    assert!(within(PATIENCE, || comm.status_of_calls().is_err()), "rank {} got no error", comm.rank());
    comm.status().unwrap_err()
}

/// A call that waits until the other of two ranks comes.
#[derive(Clone, Copy, Debug)]
pub enum Wait {
    ShortCollective,
    LongCollective,
    Barrier,
    Receive,
    LongSend,
    Group,
}

impl Wait {
    pub const ALL: [Self; 6] = [
        Self::ShortCollective,
        Self::LongCollective,
        Self::Barrier,
        Self::Receive,
        Self::LongSend,
        Self::Group,
    ];

    /// The caller's buffer has [`LONG`] bytes.
    pub fn enqueue(self, caller: &Caller, comm: &Communicator) -> Result<()> {
        let peer = 1 - comm.rank();
        match self {
            Self::ShortCollective => caller.enqueue(comm, SUM, 1),
            Self::LongCollective => caller.enqueue(comm, SUM, 1 << 19),
            Self::Barrier => caller.enqueue(comm, Operation::Barrier, 0),
            Self::Receive => caller.enqueue(comm, Operation::Recv { from: peer }, 1),
            Self::LongSend => caller.enqueue(comm, Operation::Send { to: peer }, LONG / 4),
            Self::Group => caller.exchange(comm, (peer, peer), 1),
        }
    }

    /// Enqueues the call that ends the peer's wait.
    pub fn answer(self, caller: &Caller, comm: &Communicator) -> Result<()> {
        let peer = 1 - comm.rank();
        match self {
            Self::Receive => caller.enqueue(comm, Operation::Send { to: peer }, 1),
            Self::LongSend => caller.enqueue(comm, Operation::Recv { from: peer }, LONG / 4),
            _ => self.enqueue(caller, comm),
        }
    }

    /// As an error names it.
    pub fn call(self) -> &'static str {
        match self {
            Self::ShortCollective => "all_reduce(count=1, type=u32, op=sum)",
            Self::LongCollective => "all_reduce(count=524288, type=u32, op=sum)",
            Self::Barrier => "barrier",
            Self::LongSend => "send(count=16777216, type=u32, to=",
            Self::Receive => "recv(count=1, type=u32, from=",
            // Between hosts, the send may be what waits.
            Self::Group => "(count=1, type=u32, ",
        }
    }
}
