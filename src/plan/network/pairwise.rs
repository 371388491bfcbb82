//! Each block goes straight from its sender to its receiver, to a window of peers at a time.
//!
//! In turn `t`, rank `r` meets rank `t - r`, which meets it in the same turn. So a block that is swapped
//! in place has been set aside before it is overwritten.

use super::cost::{self, LOCAL_MESSAGE, MESSAGE};
use super::{Phased, Script, Shape, cut};
use crate::plan::{Kind, Operand, Task, Topology, piece_of};

pub(super) struct Pairwise;

const WINDOW: usize = 16;

impl Phased for Pairwise {
    fn name(&self) -> &'static str {
        "pairwise"
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        if task.kind.reduces() || task.longest == 0 {
            return None;
        }
        let staged_peers = if task.kind == Kind::AllToAll { WINDOW.min(task.size) } else { 1 };
        let (piece, pieces) = cut(task.longest, topology.workspace / staged_peers)?;
        let windows = task.size.div_ceil(WINDOW);
        let neighbours = topology.hosts.largest;
        let sharing_link = if task.kind.has_root() { 1 } else { neighbours };
        let messages = task.size - topology.hosts.smallest;
        let outside = messages * MESSAGE + (task.size - neighbours) * sharing_link * piece;
        let work = outside + (neighbours - 1) * (LOCAL_MESSAGE + cost::local(piece));
        let shape = Shape { chunks: pieces * windows, phases: 1, piece, wide: false, variant: 0 };
        Some((shape, cost::pipelined(shape.chunks, work / windows, 1)))
    }

    fn phase(&self, chunk: usize, _: usize, script: &mut Script<'_>) {
        let (task, piece) = (script.task, script.shape.piece);
        let windows = task.size.div_ceil(WINDOW);
        let (index, first_turn) = (chunk / windows, chunk % windows * WINDOW);
        let part = |(start, block): (usize, usize)| {
            let (skip, bytes) = piece_of(block, piece, index);
            (start + skip, bytes)
        };
        let mut own_turn = false;
        for turn in first_turn..task.size.min(first_turn + WINDOW) {
            let peer = (turn + task.size - task.rank) % task.size;
            if peer == task.rank {
                own_turn = true;
                continue;
            }
            if task.sends() && task.receivers().contains(&peer) {
                let (origin, bytes) = part(task.sent.of(peer));
                let mut from = Operand::Input(origin);
                if task.in_place && task.kind == Kind::AllToAll {
                    from = script.scratch((turn - first_turn) * piece);
                    script.copy(Operand::Input(origin), from, bytes);
                }
                script.send(peer, from, bytes);
            }
            if task.receives() && task.senders().contains(&peer) {
                let (destination, bytes) = part(task.received.of(peer));
                script.recv(peer, Operand::Output(destination), bytes);
            }
        }
        if own_turn && task.sends() && task.receives() && !task.in_place {
            let (origin, bytes) = part(task.sent.of(task.rank));
            script.copy(Operand::Input(origin), Operand::Output(part(task.received.of(task.rank)).0), bytes);
        }
    }
}
