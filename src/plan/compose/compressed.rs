//! The network's stages of a compressed sum or average.
//!
//! Each host compresses what it has for the others, and sends that straight to them, as an all-to-all of bytes. The
//! owner of a piece adds what it gets to its own part in one pass. If others need the result, it is compressed once more,
//! and all of them decompress those bytes, the owner too. So a value is compressed twice at most, on any number of hosts.

use oxccl_backend::{Compression, ReduceOp};

use super::composer::NetworkStage;
use super::{Chunk, Composer};
use crate::plan::network::{Block, View};
use crate::plan::{Buffer, Kind, Step, Steps, Task, Topology, link};

/// A shorter input waits for latency, not for bandwidth. So a loss or a metric stays exact.
const MIN_BYTES_A_HOST: usize = 16 << 10;

/// On more, each host's messages would be shorter than a packet.
const MAX_HOSTS: usize = 256;

/// How the call is to be compressed. It reads only what all ranks share.
pub(super) fn choose(task: &Task, topology: &Topology) -> Compression {
    let (compression, hosts) = (task.compression.unwrap_or(topology.compression), topology.hosts.count());
    if task.kind.reduces()
        && task.partial().op == ReduceOp::Sum
        && compression.shortens(task.data_type)
        && let (last_start, last_bytes) = task.sent.of(task.size - 1)
        && last_start + last_bytes >= hosts * MIN_BYTES_A_HOST
        && hosts <= MAX_HOSTS
        && !topology.reproducible
    {
        compression
    } else {
        Compression::Off
    }
}

/// One chunk's scratch memory. Each piece is compressed by itself, so that no block takes in the padding between two.
#[derive(Clone, Copy)]
pub(super) struct Compressed<'a> {
    chunk: &'a Chunk<'a>,
    /// How many pieces each host owns, and the full length of the elements of each.
    units: usize,
    piece: usize,
    /// Compressed pieces, host by host.
    outgoing: Block,
    incoming: Block,
    /// One piece of elements. The CPU cannot reach a device's buffers, so those pass through here.
    pub spare: Block,
}

impl<'a> Compressed<'a> {
    /// `None` if the call is not compressed.
    pub fn new(
        chunk: &'a Chunk<'a>,
        composer: &mut Composer<'_>,
        units: usize,
        piece: usize,
    ) -> Option<Self> {
        (chunk.plan.compression != Compression::Off).then(|| {
            let bytes = chunk.hosts.count() * units * compressed_length(chunk, piece);
            let [outgoing, incoming, spare] = [bytes, bytes, piece].map(|bytes| composer.scratch(bytes));
            Self { chunk, units, piece, outgoing, incoming, spare }
        })
    }

    /// Reduces the `operands`, which are numbered host by host, into the `results` of each owner's units.
    pub fn reduce_scatter(&self, composer: &mut Composer<'_>, operands: View<'_>, results: View<'_>) {
        let (Self { chunk, units, .. }, hosts) = (*self, self.chunk.hosts.count());
        let (compression, wide) = (chunk.plan.compression, chunk.plan.wide);
        let elements = |host, unit| operands(host * units + unit).bytes / chunk.growth;
        let others = || (0..hosts).filter(|&host| host != chunk.host);

        if let Some(steps) = self.pass(composer, (hosts - 1) * units) {
            for (host, unit) in others().flat_map(|host| (0..units).map(move |unit| (host, unit))) {
                let bytes = elements(host, unit);
                let from = self.readable(operands(host * units + unit), steps).at();
                let to = self.slot(self.outgoing, host, unit).at();
                self.push(Step::Compress { from, to, bytes, wide, compression }, steps);
            }
        }

        // From the start of the first of the owner's pieces to the end of the last that has elements.
        let message = |all: Block, peer: usize, owner: usize| {
            let last = (0..units).rfind(|&unit| peer != chunk.host && elements(owner, unit) > 0);
            let end = |unit| unit * self.stride() + compressed_length(chunk, elements(owner, unit));
            all.piece(peer, units * self.stride()).take(last.map_or(0, end))
        };
        let on_rails = NetworkStage {
            kind: Kind::AllToAll,
            block: units * self.stride(),
            is_packed: false,
            inputs: &|host| message(self.outgoing, host, host),
            outputs: &|host| message(self.incoming, host, chunk.host),
        };
        composer.on_rails(chunk, on_rails);

        if let Some(steps) = self.pass(composer, hosts * units) {
            for unit in (0..units).filter(|&unit| elements(chunk.host, unit) > 0) {
                let own = self.readable(operands(chunk.host * units + unit), steps);
                let received = others().map(|host| self.slot(self.incoming, host, unit));
                let sources = steps.list(&mut [own].into_iter().chain(received).map(Block::at));
                let result = results(unit).take(elements(chunk.host, unit));
                let (to, bytes) = (self.on_cpu(result), result.bytes);
                self.push(Step::ReduceCompressed { sources, to: to.at(), bytes, wide, compression }, steps);
                to.copy_to(result, chunk.task, steps);
            }
        }
    }

    /// An all-gather or a gather, into `result`, of the one piece that each host has left in [`spare`](Self::spare).
    pub fn collect(&self, composer: &mut Composer<'_>, kind: Kind, result: Block) {
        let (Self { chunk, piece, .. }, hosts) = (*self, self.chunk.hosts.count());
        let compression = chunk.plan.compression;
        // All that was sent from there has been awaited.
        let held = |host| {
            self.slot(self.outgoing, host, 0).take(compressed_length(chunk, result.piece(host, piece).bytes))
        };
        if let Some(steps) = self.pass(composer, 1) {
            let (from, to, bytes) =
                (self.spare.at(), held(chunk.host).at(), result.piece(chunk.host, piece).bytes);
            self.push(Step::Compress { from, to, bytes, wide: false, compression }, steps);
        }

        let (block, inputs) = (self.stride(), &|_| held(chunk.host));
        composer.on_rails(chunk, NetworkStage { kind, block, is_packed: true, inputs, outputs: &held });

        if let Some(steps) =
            self.pass(composer, hosts).filter(|_| !kind.has_root() || chunk.is_on_root_host())
        {
            for host in 0..hosts {
                let share = result.piece(host, piece);
                let (to, bytes) = (self.on_cpu(share), share.bytes);
                self.push(Step::Decompress { from: held(host).at(), to: to.at(), bytes, compression }, steps);
                to.copy_to(share, chunk.task, steps);
            }
        }
    }

    /// Counts the work on so many pieces, and gives the steps to append to if it is in the phase to write.
    fn pass<'s>(&self, composer: &'s mut Composer<'_>, pieces: usize) -> Option<&'s mut Steps> {
        composer.local_work(link::memory(pieces, pieces * self.piece))
    }

    fn stride(&self) -> usize {
        compressed_length(self.chunk, self.piece)
    }

    fn slot(&self, all: Block, host: usize, unit: usize) -> Block {
        all.piece(host * self.units + unit, self.stride())
    }

    /// `block`, or its stand-in if it may be a device's. What is longer than elements is in scratch memory already.
    fn on_cpu(&self, block: Block) -> Block {
        let is_reached = block.buffer == Buffer::Scratch || !self.chunk.task.is_on_device;
        if is_reached { block } else { self.spare.take(block.bytes) }
    }

    fn readable(&self, block: Block, steps: &mut Steps) -> Block {
        let readable = self.on_cpu(block);
        block.copy_to(readable, self.chunk.task, steps);
        readable
    }

    /// Appends work for the CPU, which must follow what a device has been given.
    fn push(&self, step: Step, steps: &mut Steps) {
        if self.chunk.task.is_on_device && !step.is_empty() {
            steps.push(Step::Flush);
        }
        steps.push(step);
    }
}

/// For `bytes` of elements.
fn compressed_length(chunk: &Chunk<'_>, bytes: usize) -> usize {
    chunk.plan.compression.bytes_for(bytes / chunk.task.data_type.size())
}
