//! All-reduce, reduce and broadcast. Each rail carries one slice of the buffer.

use super::composer::NetworkStage;
use super::compressed::Compressed;
use super::host_stage::HostStage;
use super::{Chunk, Composer};
use crate::plan::network::Block;
use crate::plan::{Buffer, Kind};

impl Chunk<'_> {
    /// The most that a rail carries of this chunk.
    fn width(&self) -> usize {
        self.plan.piece * if self.plan.splits { self.hosts.count() } else { 1 }
    }

    /// This chunk's part of a rail's slice. A whole slice is contiguous, so that a device can reduce it at once.
    fn slice(&self, buffer: Buffer, rail: usize) -> Block {
        let whole = Block { buffer, offset: 0, bytes: self.task.longest };
        whole.piece(rail, self.plan.chunks * self.width()).piece(self.number, self.width())
    }
}

/// Reduce-scatter to the rails, all-reduce or reduce along each, and all-gather or gather from the rails.
pub(super) fn reduce(chunk: &Chunk<'_>, composer: &mut Composer<'_>) {
    let Chunk { kind, rails, growth, .. } = *chunk;
    let (rail, width) = (chunk.rail(), chunk.width());
    let operands = composer.operands(rails, width, &|rail| chunk.slice(Buffer::Input, rail));
    let operand = |rail| operands.get(rail, chunk.slice(Buffer::Input, rail));

    // Only the root of a reduce has an output to work in.
    let (output, spare) =
        (chunk.slice(Buffer::Output, rail), composer.scratch(usize::from(kind.has_root()) * width));
    let result = if chunk.task.receives() { output } else { spare.take(output.bytes) };
    let on_host = HostStage {
        kind: Kind::ReduceScatter,
        senders: chunk.hosts.largest,
        receivers: rails,
        root: chunk.leader(chunk.host),
        is_here: true,
        units: 1,
        unit: width * growth,
        input: &|_, receiver, _| operand(chunk.position(receiver)),
        output: &|_, _| Block::NONE,
    };
    let mut partial = operand(rail);
    if chunk.has_hosts() {
        partial = if growth > 1 { composer.scratch(width * growth).take(partial.bytes) } else { result };
        composer.on_host(chunk, HostStage { output: &|_, _| partial, ..on_host });
    }

    let wants_result = !kind.has_root() || chunk.is_on_root_host();
    reduce_on_rails(chunk, composer, partial, result, wants_result);

    let slice_of = |sender| chunk.slice(Buffer::Output, chunk.position(sender));
    let on_host = HostStage {
        kind: Kind::AllGather,
        senders: rails,
        receivers: if kind.has_root() { 1 } else { chunk.hosts.largest },
        is_here: wants_result,
        unit: width,
        input: &|sender, _, _| if sender == chunk.index { result } else { slice_of(sender) },
        output: &|sender, _| slice_of(sender),
        ..on_host
    };
    composer.on_host(chunk, on_host);
}

/// From this host's `partial` sum of a rail's slice to the `result`.
fn reduce_on_rails(
    chunk: &Chunk<'_>,
    composer: &mut Composer<'_>,
    partial: Block,
    result: Block,
    wants_result: bool,
) {
    let (Chunk { kind, growth, .. }, piece, splits) = (*chunk, chunk.plan.piece, chunk.plan.splits);
    let collects = if kind.has_root() { Kind::Gather } else { Kind::AllGather };
    if let Some(compressed) = Compressed::new(chunk, composer, 1, piece) {
        compressed
            .reduce_scatter(composer, &|host| partial.piece(host, piece * growth), &|_| compressed.spare);
        return compressed.collect(composer, collects, result);
    }

    let share = result.piece(if splits { chunk.host } else { 0 }, piece);
    let sum = composer.sum_for(chunk, share, piece);
    let on_rails = NetworkStage {
        kind: if splits { Kind::ReduceScatter } else { kind },
        block: piece * growth,
        is_packed: true,
        inputs: &|host| partial.piece(host, piece * growth),
        outputs: &|_| sum,
    };
    composer.on_rails(chunk, on_rails);
    composer.narrow(chunk, sum, share, splits || wants_result);
    if splits {
        let outputs = &|host| result.piece(host, piece);
        composer.on_rails(
            chunk,
            NetworkStage { kind: collects, block: piece, is_packed: true, inputs: &|_| share, outputs },
        );
    }
}

/// Scatter from the root to its host's rails, broadcast along each, and all-gather from the rails.
pub(super) fn broadcast(chunk: &Chunk<'_>, composer: &mut Composer<'_>) {
    let slice_of = |buffer, index| chunk.slice(buffer, chunk.position(index));
    let is_root = |index| chunk.is_on_root_host() && index == chunk.root_index;
    let held_by = |index| slice_of(if is_root(index) { Buffer::Input } else { Buffer::Output }, index);
    // The root's own copy can wait until the others have been served.
    let received = if is_root(chunk.index) { Block::NONE } else { held_by(chunk.index) };
    let on_host = HostStage {
        kind: Kind::Scatter,
        senders: 1,
        receivers: chunk.rails,
        root: chunk.leader(chunk.host),
        is_here: chunk.is_on_root_host(),
        units: 1,
        unit: chunk.width(),
        input: &|_, receiver, _| slice_of(Buffer::Input, receiver),
        output: &|_, _| received,
    };
    if chunk.rails > 1 {
        composer.on_host(chunk, on_host);
    }

    let on_rails = NetworkStage {
        kind: Kind::Broadcast,
        block: chunk.width(),
        is_packed: false,
        inputs: &|_| held_by(chunk.index),
        outputs: &|_| received,
    };
    composer.on_rails(chunk, on_rails);

    let on_host = HostStage {
        kind: Kind::AllGather,
        senders: chunk.rails,
        receivers: chunk.hosts.largest,
        is_here: true,
        input: &|sender, _, _| held_by(sender),
        output: &|sender, _| if chunk.has_output() { slice_of(Buffer::Output, sender) } else { Block::NONE },
        ..on_host
    };
    composer.on_host(chunk, on_host);
}
