//! Makes a rank's calls for a list of cases, in each of the ways that there are.

use std::thread;
use std::time::Duration;

use oxccl::backend::Stream as DeviceStream;
use oxccl::{Batch, Communicator, Error, Turn};

use crate::call::Call;
use crate::case::{Case, seeded};
use crate::memory::{Arena, Side};
use crate::model::{Role, Stream};
use crate::setup::Setup;

/// The cases in flight at a time: more than a ring has places.
pub const IN_FLIGHT: usize = 24;

#[derive(Clone, Copy, Debug, Hash)]
pub enum Mode {
    Blocking,
    NonBlocking(Order),
    Batched(Order),
}

/// How a rank arranges calls that it makes together. Each stream keeps its own order.
#[derive(Clone, Copy, Debug, Hash)]
pub enum Order {
    SendsFirst,
    ReceivesFirst,
    /// Differently on each rank.
    Scrambled,
}

impl Mode {
    pub const ALL: [Self; 3] =
        [Self::Blocking, Self::NonBlocking(Order::Scrambled), Self::Batched(Order::Scrambled)];
}

pub struct Runner<'a> {
    comm: &'a Communicator,
    setup: &'a Setup,
    /// The calls that do not block go in it.
    stream: Option<Box<dyn DeviceStream>>,
    arenas: [Arena; 2],
}

impl<'a> Runner<'a> {
    /// With room for any of `cases`, and for `in_flight` of them at a time. This is a collective.
    pub fn new(comm: &'a Communicator, setup: &'a Setup, cases: &[Case], in_flight: usize) -> Self {
        let longest = cases.iter().map(Case::room).max().expect("there are cases");
        let arena = |side| Arena::new(comm, (setup.memory)(comm.rank(), side), in_flight, longest);
        let arenas = [Side::Input, Side::Output].map(arena);
        Self { comm, setup, stream: arenas.iter().find_map(|arena| arena.memory.stream()), arenas }
    }

    /// Runs the cases in groups. Each rank picks a mode for each group, with no regard to its peers'.
    pub fn run_all(comm: &Communicator, setup: &Setup, cases: &[Case]) {
        let runner = Runner::new(comm, setup, cases, IN_FLIGHT);
        for (index, group) in cases.chunks(IN_FLIGHT).enumerate() {
            // In every other group they all pick the same, as they do in most programs.
            let mut rng = seeded((group[0].seed, comm.rank()));
            let mode = if index % 2 == 0 { index / 2 } else { rng.usize(..) };
            runner.run(group, Mode::ALL[mode % Mode::ALL.len()], Duration::ZERO);
        }
    }

    /// Lays all the buffers out, waits for `delay`, makes the calls, and checks each as it returns.
    pub fn run(&self, cases: &[Case], mode: Mode, delay: Duration) {
        let calls_of = |(room, case)| {
            let roles = Role::all(case, self.comm.rank(), self.setup.floats);
            roles.into_iter().map(|role| Call::new(role, &self.arenas, room)).collect::<Vec<_>>()
        };
        let calls: Vec<_> = cases.iter().enumerate().map(calls_of).collect();
        thread::sleep(delay);
        match mode {
            Mode::Blocking => calls.into_iter().for_each(|calls| self.block(calls)),
            Mode::NonBlocking(order) => match &self.stream {
                Some(stream) => self.enqueue(&**stream, order.arrange(calls)),
                None => self.start(order.arrange(calls)),
            },
            Mode::Batched(order) => self.batch(order.arrange(calls)),
        }
    }

    /// A rank that sends to itself cannot block in the send.
    fn block(&self, calls: Vec<Call<'_>>) {
        match <[_; 1]>::try_from(calls) {
            Ok([call]) => {
                let outcome = call.run(self.comm);
                call.check(outcome);
            }
            Err(calls) => self.batch(calls),
        }
    }

    fn start(&self, calls: Vec<Call<'_>>) {
        let start = |call: &Call<'_>| self.comm.start(call.role.operation(), call.buffers());
        let mut pending: Vec<_> =
            calls.iter().map(start).collect::<Vec<_>>().into_iter().zip(calls).collect();
        seeded((self.comm.rank(), pending.len())).shuffle(&mut pending);
        for (request, call) in pending {
            call.check(request.wait().map(drop).map_err(Error::from));
        }
    }

    /// The inputs come from work that is still in the stream, and nothing but the stream is waited for.
    fn enqueue(&self, stream: &dyn DeviceStream, calls: Vec<Call<'_>>) {
        let restorers: Vec<_> = calls.iter().map(Call::withhold).collect();
        let (earlier_work, turn) = (stream.hold().unwrap(), Turn::take(stream, &[self.comm]).unwrap());
        for call in &calls {
            self.comm.enqueue(&turn, call.role.operation(), call.buffers()).unwrap();
        }
        thread::sleep(Duration::from_micros(300));
        restorers.into_iter().for_each(|restore| restore());
        drop(earlier_work);
        drop(turn);
        self.arenas[0].memory.synchronise();
        pass(stream);
        let outcome = self.comm.status();
        calls.into_iter().for_each(|call| call.check(outcome.clone()));
    }

    fn batch(&self, calls: Vec<Call<'_>>) {
        let mut batch = Batch::new();
        for call in &calls {
            batch.add(self.comm, call.role.operation(), call.buffers()).unwrap();
        }
        let outcome = batch.run();
        calls.into_iter().for_each(|call| call.check(outcome.clone()));
    }
}

impl Order {
    pub const ALL: [Self; 3] = [Self::SendsFirst, Self::ReceivesFirst, Self::Scrambled];

    fn arrange(self, calls: Vec<Vec<Call<'_>>>) -> Vec<Call<'_>> {
        let mut calls: Vec<_> = calls.into_iter().flatten().collect();
        let seed = calls.first().map(|call| (call.role.case.seed, call.role.rank));
        calls.sort_by_cached_key(|call| match (self, call.role.stream) {
            (Self::Scrambled, stream) => seeded((seed, stream)).u64(..),
            (Self::SendsFirst, Stream::To(_)) | (Self::ReceivesFirst, Stream::From(_)) => 0,
            (_, Stream::Collectives) => 1,
            _ => 2,
        });
        calls
    }
}

/// Waits until the stream has done all its work.
pub fn pass(stream: &dyn DeviceStream) {
    let end = stream.hold().unwrap();
    while !end.is_reached().unwrap() {
        thread::sleep(Duration::from_micros(100));
    }
}

/// Runs `body` for each of `size` ranks, as threads of this process.
pub fn as_threads(size: usize, body: impl Fn(&Communicator) + Sync) {
    thread::scope(|scope| {
        for comm in Communicator::local(size).unwrap() {
            let body = &body;
            scope.spawn(move || body(&comm));
        }
    });
}
