//! Reduce-scatter by recursive halving, and all-gather by doubling, for a power of two of hosts with a rank each.
//!
//! It has the rounds and the volume of [`Circulant`](super::circulant), but works in the caller's buffers.
//! And each round is a swap, so that a reply can carry the acknowledgement, which else takes a packet.

use super::cost::{self, MESSAGE};
use super::shares::Shares;
use super::{Phased, Script, Shape, staged_fold};
use crate::plan::{Kind, Operand, Task, Topology};

pub(super) struct Butterfly;

impl Phased for Butterfly {
    fn name(&self) -> &'static str {
        "butterfly"
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        let applies = matches!(task.kind, Kind::AllReduce | Kind::ReduceScatter | Kind::AllGather)
            && (task.longest > 0 && !task.uneven)
            && (topology.hosts.largest == 1 && task.size.is_power_of_two() && task.size > 1);
        let wide = staged_fold(task, topology).filter(|_| applies)?;
        let room = topology.workspace / task.grown(2 * task.size, wide);
        // Only whole blocks lie together.
        let (piece, chunks) = Shares::cut(task, &topology.hosts, room)
            .filter(|&(_, chunks)| chunks == 1 || Shares::are_slices(task))?;

        let rounds = task.size.ilog2() as usize;
        let one_way = |piece| rounds * MESSAGE + (task.size - 1) * piece + cost::memory(task.size * piece);
        let (scatters, gathers) =
            (usize::from(task.kind.reduces()), usize::from(task.kind != Kind::ReduceScatter));
        let work = scatters * one_way(task.grown(piece, wide)) + gathers * one_way(piece);
        let hops = (scatters + gathers) * rounds;
        let shape = Shape { chunks, phases: hops + 1 - gathers, piece, wide, variant: 0 };
        Some((shape, cost::pipelined(chunks, work, hops)))
    }

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>) {
        let task = script.task;
        let (share, whole) = match task.kind {
            Kind::AllReduce => (script.shape.piece, task.longest),
            _ => (task.longest, task.longest * task.size),
        };
        let wings = Wings { start: chunk * task.size * share, share, whole };
        let halvings = if task.kind.reduces() { task.size.ilog2() as usize } else { 0 };
        if phase <= halvings && task.kind.reduces() {
            wings.halve(task.size >> phase, script);
        }
        if phase >= halvings && task.kind != Kind::ReduceScatter {
            wings.double(1 << (phase - halvings), script);
        }
    }
}

/// A chunk of the buffer that has a share for each rank.
struct Wings {
    start: usize,
    share: usize,
    /// The length of that buffer, where the last shares of an all-reduce are cut short.
    whole: usize,
}

impl Wings {
    /// The origin and length of the aligned group of `width` shares that has that of `rank`.
    fn group(&self, rank: usize, width: usize) -> (usize, usize) {
        let origin = self.whole.min(self.start + rank / width * width * self.share);
        (origin, (width * self.share).min(self.whole - origin))
    }

    /// Folds in what has come for this rank's group of `width`, and hands half of the group on.
    fn halve(&self, width: usize, script: &mut Script<'_>) {
        let Task { rank, size, kind, .. } = *script.task;
        let (origin, bytes) = self.group(rank, width);
        let partials = script.scratch(script.grown(origin - self.start));
        let incoming = script.scratch(script.grown(size * self.share));
        let is_in_input = 2 * width >= size && !script.widens();
        let operands = [if is_in_input { Operand::Input(origin) } else { partials }, incoming];
        let held = match width {
            1 => {
                let result = Operand::Output(if kind == Kind::AllReduce { origin } else { 0 });
                return script.conclude(operands, partials, result, bytes);
            }
            _ if width == size => script.operand(origin, bytes, partials),
            _ => {
                script.fold(operands, partials, bytes);
                partials
            }
        };
        let (half, peer) = (width / 2, rank ^ (width / 2));
        let (theirs, passed) = self.group(peer, half);
        script.send(peer, held + script.grown(theirs - origin), script.grown(passed));
        script.recv(peer, incoming, script.grown(self.group(rank, half).1));
    }

    /// Swaps this rank's group of `width` for the one beside it.
    fn double(&self, width: usize, script: &mut Script<'_>) {
        let (task, peer) = (script.task, script.task.rank ^ width);
        let ((own, held), (theirs, wanted)) = (self.group(task.rank, width), self.group(peer, width));
        let is_in_input = width == 1 && task.kind == Kind::AllGather && !task.in_place;
        script.send(peer, if is_in_input { Operand::Input(0) } else { Operand::Output(own) }, held);
        script.recv(peer, Operand::Output(theirs), wanted);
        if is_in_input {
            script.copy(Operand::Input(0), Operand::Output(own), held);
        }
    }
}
