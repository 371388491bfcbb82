//! Makes a rank's calls for a list of cases, in each of the ways that there are.

use std::thread;
use std::time::Duration;

use oxccl::{Batch, Communicator, Error, Result, Turn};

use super::call::Call;
use super::case::{Case, seeded};
use super::memory::{Arena, Side};
use super::model::{Role, Stream};
use super::setup::Setup;
use super::user_stream::UserStream;

/// The cases in flight at a time: more than a ring has places.
pub const IN_FLIGHT: usize = 24;

#[derive(Clone, Copy, Debug, Hash)]
pub enum Mode {
    Blocking,
    /// Each call goes in the stream by itself. A rank that has no stream blocks.
    OneByOne,
    /// The calls are one group in the stream. A rank that has no stream starts them all.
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
    pub const WITH_A_STREAM: [Self; 5] =
        [Self::OneByOne, Self::ALL[1], Self::ALL[0], Self::OneByOne, Self::ALL[2]];
}

pub struct Runner<'a> {
    comm: &'a Communicator,
    setup: &'a Setup,
    /// The calls that do not block go in it.
    stream: Option<Box<dyn UserStream>>,
    arenas: [Arena; 2],
    /// The room after those of the cases. Only a rank with a stream touches it.
    spare: usize,
}

impl<'a> Runner<'a> {
    /// With room for any of `cases`, and for `in_flight` of them at a time. This is a collective.
    pub fn new(comm: &'a Communicator, setup: &'a Setup, cases: &[Case], in_flight: usize) -> Self {
        let longest = cases.iter().map(Case::room).max().expect("there are cases");
        let arena = |side| Arena::new(comm, (setup.memory)(comm.rank(), side), in_flight + 1, longest);
        let arenas = [Side::Input, Side::Output].map(arena);
        Self {
            comm,
            setup,
            stream: arenas.iter().find_map(|arena| arena.memory.stream()),
            arenas,
            spare: in_flight,
        }
    }

    /// Runs the cases in groups. Each rank picks a mode for each group, with no regard to its peers'.
    pub fn run_all(comm: &Communicator, setup: &Setup, cases: &[Case]) {
        let runner = Runner::new(comm, setup, cases, IN_FLIGHT);
        let modes: &[_] = if runner.stream.is_some() { &Mode::WITH_A_STREAM } else { &Mode::ALL };
        for (index, group) in cases.chunks(IN_FLIGHT).enumerate() {
            // In every other group they all pick the same, as they do in most programs.
            let mut rng = seeded((group[0].seed, comm.rank()));
            let mode = if index % 2 == 0 { index / 2 } else { rng.usize(..) };
            runner.run(group, modes[mode % modes.len()], Duration::ZERO);
        }
    }

    /// Lays all the buffers out, waits for `delay`, makes the calls, and checks each as it returns.
    pub fn run(&self, cases: &[Case], mode: Mode, delay: Duration) {
        let calls = self.lay_out(cases, 0);
        thread::sleep(delay);
        match (mode, self.stream.as_deref()) {
            (Mode::OneByOne, Some(stream)) => self.enqueue(stream, calls),
            (Mode::Blocking | Mode::OneByOne, _) => calls.into_iter().for_each(|calls| self.block(calls)),
            (Mode::NonBlocking(order), Some(stream)) => self.enqueue(stream, vec![order.arrange(calls)]),
            (Mode::NonBlocking(order), None) => self.start(order.arrange(calls)),
            (Mode::Batched(order), _) => self.batch(order.arrange(calls)),
        }
    }

    /// Makes the calls of `cases` three times, with those of `between` before the last. Only then do the
    /// buffers hold the right inputs. A rank that `records` replays a graph of them, if it has a stream.
    pub fn repeat(&self, cases: &[Case], is_grouped: bool, records: bool, between: &[Case]) {
        let mut groups = self.lay_out(cases, between.len());
        if is_grouped {
            groups = vec![Order::Scrambled.arrange(groups)];
        }
        let stream = self.stream.as_deref();
        let make_calls = || groups.iter().for_each(|group| self.make_unchecked(group));
        let graph = stream.filter(|_| records).map(|stream| stream.record(&mut || make_calls()));
        let make_calls = || graph.as_ref().map_or_else(make_calls, |replay| replay());
        let finish = || stream.map_or(Ok(()), |stream| stream.finish(self.comm));

        let restorers: Vec<_> = groups.iter().flatten().map(Call::withhold).collect();
        let others = self.lay_out(between, 0);
        make_calls();
        make_calls();
        others.iter().for_each(|group| self.make_unchecked(group));
        let outcome = finish();
        others.into_iter().flatten().for_each(|call| call.check(outcome.clone()));
        restorers.into_iter().for_each(|restore| restore());
        make_calls();
        let outcome = finish();
        drop(graph);
        groups.into_iter().flatten().for_each(|call| call.check(outcome.clone()));
    }

    /// This rank's calls for each case, in the rooms from `first_room` on.
    fn lay_out<'b>(&'b self, cases: &'b [Case], first_room: usize) -> Vec<Vec<Call<'b>>> {
        assert!(first_room + cases.len() <= self.spare);
        let calls_of = |(case, room)| {
            let roles = Role::all(case, self.comm.rank(), self.setup.floats);
            roles.into_iter().map(|role| Call::new(role, &self.arenas, room)).collect()
        };
        cases.iter().zip(first_room..).map(calls_of).collect()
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

    /// One call's buffers come from work that is still in the stream, and later work reads them. Nothing but the
    /// stream is waited for.
    fn enqueue<'b>(&'b self, stream: &dyn UserStream, mut groups: Vec<Vec<Call<'b>>>) {
        groups.retain(|group| !group.is_empty());
        let Some(first) = groups.first() else { return };
        let mut rng = first[0].role.case.rng(("fed", self.comm.rank()));
        let fed_group = rng.usize(..groups.len());
        let fed_call = rng.usize(..groups[fed_group].len());
        for (index, group) in groups.iter_mut().enumerate() {
            let spares =
                (index == fed_group).then(|| group[fed_call].feed_from(stream, &self.arenas, self.spare));
            self.make_unchecked(group);
            spares.into_iter().for_each(|spares| group[fed_call].drain_to(stream, spares));
        }
        self.arenas[0].memory.synchronise();
        let outcome = stream.finish(self.comm);
        groups.into_iter().flatten().for_each(|call| call.check(outcome.clone()));
    }

    /// Makes the calls side by side: in the stream, or else as a batch.
    fn make_unchecked(&self, calls: &[Call<'_>]) {
        let outcome = match (self.stream.as_deref().map(UserStream::stream), calls) {
            (_, []) => Ok(()),
            (None, _) => self.run_batch(calls),
            (Some(stream), [call]) => self.comm.enqueue_in(stream, call.role.operation(), call.buffers()),
            (Some(stream), _) => Turn::take(stream, &[self.comm]).and_then(|turn| {
                calls
                    .iter()
                    .try_for_each(|call| self.comm.enqueue(&turn, call.role.operation(), call.buffers()))
            }),
        };
        outcome.unwrap_or_else(|error| {
            // Or the arenas could not be freed.
            self.comm.abort();
            panic!("rank {}, a group that starts with {:?}: {error:?}", self.comm.rank(), calls[0].role.case)
        });
    }

    fn batch(&self, calls: Vec<Call<'_>>) {
        let outcome = self.run_batch(&calls);
        calls.into_iter().for_each(|call| call.check(outcome.clone()));
    }

    fn run_batch(&self, calls: &[Call<'_>]) -> Result<()> {
        let mut batch = Batch::new();
        calls.iter().try_for_each(|call| batch.add(self.comm, call.role.operation(), call.buffers()))?;
        batch.run()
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

/// Runs `body` for each of `size` ranks, as threads of this process.
pub fn as_threads(size: usize, body: impl Fn(&Communicator) + Sync) {
    thread::scope(|scope| {
        for comm in Communicator::local(size).unwrap() {
            let body = &body;
            scope.spawn(move || body(&comm));
        }
    });
}
