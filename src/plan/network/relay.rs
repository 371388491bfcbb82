//! A small gather or scatter along a k-nomial tree of ranks, so that the root has few messages to handle.
//!
//! Nodes are ranks counted from the root. A node relays the blocks of its descendants, which are the
//! nodes just after it. It does not know their lengths, so all are padded to the longest.

use super::cost::{self, MESSAGE};
use super::tree::Branching;
use super::{Phased, Script, Shape, cut};
use crate::plan::{Kind, Operand, Task, Topology, piece_of};

pub(super) struct Relay;

const RADIX: usize = 4;
const TREE: Branching = Branching::Nomial(RADIX);

impl Phased for Relay {
    fn name(&self) -> &'static str {
        "relay"
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        if !matches!(task.kind, Kind::Gather | Kind::Scatter) || task.longest == 0 {
            return None;
        }
        let (piece, chunks) = cut(task.longest, topology.workspace / task.size)?;
        let (fan, depth, _) = TREE.measure(task.size);
        // The root copies every block, and the levels below it carry most of them again.
        let bytes = task.size * piece;
        let work = fan * MESSAGE + 2 * bytes + cost::memory(bytes);
        let shape = Shape { chunks, phases: 2, piece, wide: false, variant: 0 };
        Some((shape, cost::pipelined(chunks, work, depth)))
    }

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>) {
        let (task, piece, start) = (script.task, script.shape.piece, script.scratch(0));
        let (own, gathers) = ((task.rank + task.size - task.peer) % task.size, task.kind == Kind::Gather);
        let rank_at = |node: usize| (task.peer + node) % task.size;
        let slot = |node: usize| start + (node - own) * piece;
        // Both directions take in during the first phase, and give out during the second.
        let relay = |script: &mut Script<'_>, peer: usize, subtree: usize| {
            let bytes = Branching::lowest_digit(subtree, RADIX).min(task.size - subtree) * piece;
            let transfer = if phase == 0 { Script::recv } else { Script::send };
            transfer(script, rank_at(peer), slot(subtree), bytes);
        };
        let copy = |script: &mut Script<'_>, node: usize| {
            let (block, length) = if phase == 0 { &task.sent } else { &task.received }.of(rank_at(node));
            let (skip, bytes) = piece_of(length, piece, chunk);
            match phase {
                0 => script.copy(Operand::Input(block + skip), slot(node), bytes),
                _ => script.copy(slot(node), Operand::Output(block + skip), bytes),
            }
        };
        if gathers == (phase == 0) {
            TREE.for_each_child(own, task.size, &mut |child| relay(script, child, child));
            copy(script, own);
        } else if let Some(parent) = TREE.parent(own) {
            relay(script, parent, own);
        } else {
            (0..task.size).for_each(|node| copy(script, node));
        }
    }
}
