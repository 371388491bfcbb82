//! The collectives whose buffers have a block for each rank. A rail carries the blocks of the ranks that it serves.

use super::composer::NetworkStage;
use super::compressed::Compressed;
use super::host_stage::HostStage;
use super::{Chunk, Composer};
use crate::plan::Kind;
use crate::plan::network::Block;

/// A rail's pieces are numbered host by host, with [`served`](Chunk::served) numbers for each host.
impl Chunk<'_> {
    /// The most ranks that a rail serves on one host.
    fn served(&self) -> usize {
        self.hosts.largest.div_ceil(self.rails)
    }

    /// The piece that `of_rank` gives for the rank with this number on `rail`, if there is one.
    fn numbered(&self, rail: usize, number: usize, of_rank: impl Fn(usize) -> Block) -> Block {
        let (host, position) = (number / self.served(), number % self.served() * self.rails + rail);
        self.rank_at(host, position).filter(|_| rail < self.rails).map_or(Block::NONE, of_rank)
    }

    /// From the start of the first piece that this rank's rail carries for `host` to the end of the last.
    fn span(&self, host: usize, of_rank: impl Fn(usize) -> Block) -> usize {
        let last = self.hosts.members(host).len().saturating_sub(self.rail() + 1) / self.rails;
        last * self.piece() + self.numbered(self.rail(), host * self.served() + last, of_rank).bytes
    }

    /// Whether a rail's pieces, laid end to end in scratch memory or else as the caller has them, leave no gaps.
    fn is_packed(&self, is_in_scratch: bool) -> bool {
        let is_even = !self.task.uneven && self.served() * self.rails == self.hosts.smallest;
        is_even && (is_in_scratch || !self.has_hosts() && self.plan.chunks == 1)
    }
}

/// Gather to the rails, all-gather or gather along each, and all-gather or gather from the rails.
pub(super) fn gather(chunk: &Chunk<'_>, composer: &mut Composer<'_>) {
    let Chunk { task, kind, rails, hosts, .. } = *chunk;
    let (served, piece, rail) = (chunk.served(), chunk.piece(), chunk.rail());
    let output = |rail, number| chunk.numbered(rail, number, |sender| chunk.output(sender));

    // A rail that serves only itself receives straight into its output, if it has one.
    let is_in_scratch = served > 1 || kind.has_root() && chunk.has_hosts();
    let all = composer.scratch(usize::from(is_in_scratch) * hosts.count() * served * piece);
    let held = |host| match is_in_scratch {
        true => all.piece(host, served * piece).take(chunk.span(host, |sender| chunk.output(sender))),
        false => output(rail, host),
    };
    let on_host = HostStage {
        kind: Kind::AllGather,
        senders: hosts.largest,
        receivers: rails,
        root: chunk.leader(chunk.host),
        is_here: true,
        units: 1,
        unit: piece,
        input: &|sender, _, _| chunk.input(chunk.members()[sender], task.rank),
        output: &|sender, _| match chunk.position(sender) {
            position if position % rails == rail => held(chunk.host).piece(position / rails, piece),
            _ => Block::NONE,
        },
    };
    if served > 1 {
        composer.on_host(chunk, on_host);
    }

    let on_rails = NetworkStage {
        kind,
        block: served * piece,
        is_packed: chunk.is_packed(is_in_scratch),
        inputs: &|_| if served > 1 { held(chunk.host) } else { chunk.input(task.rank, task.rank) },
        outputs: &held,
    };
    composer.on_rails(chunk, on_rails);

    let on_host = HostStage {
        senders: rails,
        receivers: if kind.has_root() { 1 } else { hosts.largest },
        is_here: !kind.has_root() || chunk.is_on_root_host(),
        units: hosts.count() * served,
        input: &|sender, _, number| match output(chunk.position(sender), number) {
            block if is_in_scratch => all.piece(number, piece).take(block.bytes),
            block => block,
        },
        output: &|sender, number| output(chunk.position(sender), number),
        ..on_host
    };
    if chunk.has_hosts() {
        composer.on_host(chunk, on_host);
    }
}

/// Reduce-scatter or scatter to the rails, the same along each, and scatter from the rails.
pub(super) fn scatter(chunk: &Chunk<'_>, composer: &mut Composer<'_>) {
    let Chunk { task, kind, rails, hosts, growth, .. } = *chunk;
    let (served, piece, rail) = (chunk.served(), chunk.piece(), chunk.rail());
    let (units, block) = (hosts.count() * served, served * piece * growth);
    let input_for = |receiver| chunk.input(task.rank, receiver);
    let elements = |index: usize| chunk.numbered(index / units, index % units, input_for);
    let operands = composer.operands(rails * units, piece, &elements);
    let operand = |rail, number| operands.get(rail * units + number, elements(rail * units + number));

    let all = composer.scratch(usize::from(chunk.has_hosts()) * hosts.count() * block);
    let on_host = HostStage {
        kind,
        senders: if kind.has_root() { 1 } else { hosts.largest },
        receivers: rails,
        root: chunk.leader(chunk.host),
        is_here: !kind.has_root() || chunk.is_on_root_host(),
        units,
        unit: piece * growth,
        input: &|_, receiver, number| operand(chunk.position(receiver), number),
        output: &|_, number| all.piece(number, piece * growth),
    };
    if chunk.has_hosts() {
        composer.on_host(chunk, on_host);
    }

    let (own, span) = (chunk.output(task.rank), |host| chunk.span(host, input_for));
    let result = if served > 1 { composer.scratch(served * piece).take(span(chunk.host)) } else { own };
    if let Some(compressed) = Compressed::new(chunk, composer, served, piece) {
        let partial = |number| match chunk.has_hosts() {
            true => {
                all.piece(number, piece * growth).take(chunk.numbered(rail, number, input_for).bytes * growth)
            }
            false => operand(0, number),
        };
        compressed.reduce_scatter(composer, &partial, &|unit| result.piece(unit, piece));
    } else {
        let sum = composer.sum_for(chunk, result, served * piece);
        let on_rails = NetworkStage {
            kind,
            block,
            is_packed: chunk.is_packed(chunk.has_hosts()),
            inputs: &|host| {
                if chunk.has_hosts() {
                    all.piece(host, block).take(span(host) * growth)
                } else {
                    operand(0, host)
                }
            },
            outputs: &|_| sum,
        };
        composer.on_rails(chunk, on_rails);
        composer.narrow(chunk, sum, result, rail < rails);
    }

    let on_host = HostStage {
        kind: Kind::AllToAll,
        senders: rails,
        receivers: hosts.largest,
        is_here: true,
        units: 1,
        unit: piece,
        input: &|sender, receiver, _| match chunk.position(receiver) {
            position if position % rails != chunk.position(sender) => Block::NONE,
            position if sender == chunk.index => result.piece(position / rails, piece),
            _ => own,
        },
        output: &|_, _| own,
        ..on_host
    };
    if served > 1 {
        composer.on_host(chunk, on_host);
    }
}

/// On equal hosts: each rank collects what its host has for its rail, and then sends one message to each host.
pub(super) fn all_to_all(chunk: &Chunk<'_>, composer: &mut Composer<'_>) {
    let (task, hosts, ranks, piece) = (chunk.task, chunk.hosts, chunk.rails, chunk.piece());
    let [outgoing, incoming] = [(); 2].map(|()| composer.scratch(task.size * piece));
    let on_host = HostStage {
        kind: Kind::AllToAll,
        senders: ranks,
        receivers: ranks,
        root: 0,
        is_here: true,
        units: hosts.count(),
        unit: piece,
        input: &|_, receiver, host| chunk.input(task.rank, hosts.members(host)[receiver]),
        output: &|sender, host| {
            if host == chunk.host { incoming } else { outgoing }.piece(host * ranks + sender, piece)
        },
    };
    composer.on_host(chunk, on_host);

    let remote =
        |all: Block, host| if host == chunk.host { Block::NONE } else { all.piece(host, ranks * piece) };
    let on_rails = NetworkStage {
        kind: Kind::AllToAll,
        block: ranks * piece,
        is_packed: false,
        inputs: &|host| remote(outgoing, host),
        outputs: &|host| remote(incoming, host),
    };
    composer.on_rails(chunk, on_rails);
    let output = |number: usize| chunk.output(hosts.members(number / ranks)[number % ranks]);
    composer.copy(task.size, piece, &|number| incoming.piece(number, piece), &output);
}

/// An all-to-all inside each host, and one among all ranks for the blocks that change hosts.
pub(super) fn flat_all_to_all(chunk: &Chunk<'_>, composer: &mut Composer<'_>) {
    let (task, piece) = (chunk.task, chunk.piece());
    let local = &Chunk::new(chunk.plan, task, &composer.topology.hosts, chunk.number);
    let on_host = HostStage {
        kind: Kind::AllToAll,
        senders: local.hosts.largest,
        receivers: local.hosts.largest,
        root: 0,
        is_here: true,
        units: 1,
        unit: piece,
        input: &|sender, receiver, _| chunk.input(local.members()[sender], local.members()[receiver]),
        output: &|sender, _| chunk.output(local.members()[sender]),
    };
    composer.on_host(local, on_host);

    let if_remote = |rank, block| if local.hosts.place(rank).0 == local.host { Block::NONE } else { block };
    let on_rails = NetworkStage {
        kind: Kind::AllToAll,
        block: piece,
        is_packed: false,
        inputs: &|receiver| if_remote(receiver, chunk.input(task.rank, receiver)),
        outputs: &|sender| if_remote(sender, chunk.output(sender)),
    };
    composer.on_rails(chunk, on_rails);
}
