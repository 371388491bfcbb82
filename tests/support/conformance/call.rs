//! One rank's call, with its buffers in place and what they must hold afterwards.

use std::sync::Arc;
use std::{ptr, slice};

use oxccl::backend::Device;
use oxccl::{Buffers, Communicator, Operation, RawBuffers, Result, Untyped};

use super::memory::{Arena, Buffer, Side};
use super::model::Role;
use super::user_stream::{Copy, UserStream};

/// What a buffer holds while its contents are withheld.
const RUBBISH: u8 = 0xdd;

pub struct Call<'a> {
    pub role: Role<'a>,
    input: *mut u8,
    output: *mut u8,
    device: Option<Arc<dyn Device>>,
    /// Of an input and an output, or of the one buffer.
    expectations: Vec<Expectation<'a>>,
}

struct Expectation<'a> {
    name: &'static str,
    side: Side,
    buffer: Buffer<'a>,
    contents: Vec<u8>,
}

/// A second place for each buffer of a call.
pub struct Spares<'a> {
    copies: Vec<Copy>,
    expectations: Vec<Expectation<'a>>,
}

impl<'a> Call<'a> {
    /// Lays the buffers out in one room of each side's arena.
    pub fn new(role: Role<'a>, arenas: &'a [Arena; 2], room: usize) -> Self {
        let mut rng = role.case.rng(("place", role.rank, role.stream));
        let unused = if rng.bool() { ptr::null_mut() } else { arenas[0].forbidden() };
        let (input, output) = (role.input(), role.output());
        // To the root of a broadcast, only a null pointer says that it wants no output.
        let unused_output = if role.case.receives(role.rank) { ptr::null_mut() } else { unused };
        let mut expectations = Vec::new();
        let mut place = |name, side: Side, before: &[u8], contents| {
            let buffer = arenas[side as usize].place(room, before, role.case.is_aligned, &mut rng);
            let address = buffer.address();
            expectations.push(Expectation { name, side, buffer, contents });
            address
        };

        let is_in_place = role.case.is_in_place(role.rank);
        let (input, output) = if is_in_place {
            let ((input_at, output_at), input, output) =
                (role.offsets(), input.unwrap_or_default(), output.unwrap_or_default());
            let mut before = vec![0; input.len().max(output.len())];
            before[output_at..][..output.len()].copy_from_slice(&unlike(&output));
            before[input_at..][..input.len()].copy_from_slice(&input);
            let mut after = before.clone();
            after[output_at..][..output.len()].copy_from_slice(&output);
            let start = place("buffer", Side::Input, &before, after);
            (start.wrapping_add(input_at), start.wrapping_add(output_at))
        } else {
            (
                input.map_or(unused, |input| place("input", Side::Input, &input.clone(), input)),
                output
                    .map_or(unused_output, |output| place("output", Side::Output, &unlike(&output), output)),
            )
        };
        let device = arenas[..if is_in_place { 1 } else { 2 }].iter().find_map(|arena| arena.memory.device());
        Self { role, input, output, device, expectations }
    }

    /// The call that takes these must finish before this is checked or dropped.
    pub fn buffers(&self) -> RawBuffers {
        // SAFETY: the model has sized the buffers, and only `check` touches them again.
        let raw =
            unsafe { RawBuffers::new(self.input, self.output, self.role.count(), self.role.case.data_type) };
        self.device.clone().into_iter().fold(raw, RawBuffers::on)
    }

    /// Fills the buffers with rubbish, and returns what puts their contents back.
    pub fn withhold(&self) -> impl FnOnce() {
        let buffers = self.expectations.iter().map(|expectation| &expectation.buffer);
        let withheld: Vec<_> =
            buffers.map(|buffer| (buffer, buffer.swap(&vec![RUBBISH; buffer.len]))).collect();
        move || withheld.iter().for_each(|(buffer, contents)| _ = buffer.swap(contents))
    }

    /// Moves the contents of the buffers to the `spare` room, from which the stream's next work brings them back.
    pub fn feed_from(&self, stream: &dyn UserStream, arenas: &'a [Arena; 2], spare: usize) -> Spares<'a> {
        let mut rng = self.role.case.rng(("spare", self.role.rank));
        let (mut copies, mut expectations) = (Vec::new(), Vec::new());
        for &Expectation { side, ref buffer, ref contents, .. } in &self.expectations {
            let twin =
                arenas[side as usize].place(spare, &buffer.swap(&vec![RUBBISH; buffer.len]), false, &mut rng);
            copies.extend((twin.len > 0).then_some((
                twin.address().cast_const(),
                buffer.address(),
                twin.len,
            )));
            let name = "copy that later work in the stream has made";
            expectations.push(Expectation { name, side, buffer: twin, contents: contents.clone() });
        }
        // SAFETY: the rooms differ, and the runner waits for the stream before it uses them again.
        unsafe { stream.copy(&copies) };
        Spares { copies, expectations }
    }

    /// Makes the stream's next work copy the buffers to their spares, which are then checked too.
    pub fn drain_to(&mut self, stream: &dyn UserStream, spares: Spares<'a>) {
        let back = |&(from, to, bytes): &Copy| (to.cast_const(), from.cast_mut(), bytes);
        // SAFETY: as when they were fed.
        unsafe { stream.copy(&spares.copies.iter().map(back).collect::<Vec<_>>()) };
        self.expectations.extend(spares.expectations);
    }

    /// Blocks. On the host, half of the calls take the other way in: slices, and the named methods.
    pub fn run(&self, comm: &Communicator) -> Result<()> {
        let (operation, case) = (self.role.operation(), self.role.case);
        if self.device.is_some() || case.rng(("slices", self.role.rank)).bool() {
            return comm.run(operation, self.buffers());
        }
        let slice = |name| {
            let found = self.expectations.iter().find(|expectation| expectation.name == name);
            // SAFETY: with no device it is host memory, and each name is asked for once.
            let borrow = |buffer: &Buffer| unsafe { slice::from_raw_parts_mut(buffer.address(), buffer.len) };
            Untyped(found.map_or(&mut [][..], |found| borrow(&found.buffer)), case.data_type)
        };
        match operation {
            Operation::Send { to } => comm.send(slice("input"), to),
            Operation::Recv { from } => comm.recv(slice("output"), from),
            _ if case.is_in_place(self.role.rank) => run_by_name(comm, operation, slice("buffer")),
            _ => run_by_name(comm, operation, (slice("input"), slice("output"))),
        }
    }

    /// Fails unless the call succeeded, and left every byte in and around its buffers as it should.
    pub fn check(self, outcome: Result<()>) {
        let Role { rank, case, .. } = self.role;
        outcome.unwrap_or_else(|error| panic!("rank {rank}, {case:?}: {error:?}"));
        for Expectation { name, buffer, contents: expected, .. } in self.expectations {
            let address = buffer.address();
            let actual = buffer
                .reclaim()
                .unwrap_or_else(|| panic!("rank {rank}, {case:?}: a write outside the {name}"));
            if actual != expected {
                let width = case.data_type.size();
                let pairs = actual.chunks(width).zip(expected.chunks(width)).enumerate();
                let mut wrong = pairs.filter(|(_, (actual, expected))| actual != expected);
                let (index, (actual, expected)) = wrong.next().unwrap();
                panic!(
                    "rank {rank}, {case:?}: element {index} of the {name} at {address:p} is {actual:02x?}, \
                     not {expected:02x?}, and {} more are wrong",
                    wrong.count()
                );
            }
        }
    }
}

/// What an output starts as, so that any byte that is not written is wrong.
fn unlike(bytes: &[u8]) -> Vec<u8> {
    let mut unlike = bytes.to_vec();
    // By words, since tests are built without the vectoriser.
    let (words, rest) = unlike.as_chunks_mut::<16>();
    words.iter_mut().for_each(|word| *word = (!u128::from_ne_bytes(*word)).to_ne_bytes());
    rest.iter_mut().for_each(|byte| *byte = !*byte);
    unlike
}

fn run_by_name(comm: &Communicator, operation: Operation<'_>, buffers: impl Buffers) -> Result<()> {
    match operation {
        Operation::AllReduce { op } => comm.all_reduce(buffers, op),
        Operation::Reduce { op, root } => comm.reduce(buffers, op, root),
        Operation::ReduceScatter { op } => comm.reduce_scatter(buffers, op),
        Operation::ReduceScatterV { op, counts } => comm.reduce_scatter_v(buffers, op, counts),
        Operation::AllGather => comm.all_gather(buffers),
        Operation::AllGatherV { counts } => comm.all_gather_v(buffers, counts),
        Operation::Broadcast { root } => comm.broadcast(buffers, root),
        Operation::Gather { root } => comm.gather(buffers, root),
        Operation::GatherV { root, counts } => comm.gather_v(buffers, root, counts),
        Operation::Scatter { root } => comm.scatter(buffers, root),
        Operation::ScatterV { root, counts } => comm.scatter_v(buffers, root, counts),
        Operation::AllToAll => comm.all_to_all(buffers),
        Operation::AllToAllV { send_counts, recv_counts } => {
            comm.all_to_all_v(buffers, send_counts, recv_counts)
        }
        Operation::Barrier => comm.barrier(),
        _ => unreachable!("{operation:?} is no collective"),
    }
}
