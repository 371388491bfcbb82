//! A short gather or scatter along a 4-nomial tree, so that the root has few messages to handle.
//!
//! Nodes are members counted from the root. A node relays the blocks of its descendants, which are the nodes just
//! after it. It does not know their lengths, so all are padded to the longest.

use super::{Estimate, NetworkAlgorithm, Script, Stage, Tree};
use crate::plan::{Kind, link};

pub(super) struct Relay;

const RADIX: usize = 4;
const TREE: Tree = Tree::Nomial(RADIX);

impl NetworkAlgorithm for Relay {
    fn estimate(&self, stage: &Stage) -> Option<Estimate> {
        let (bytes, (fan, depth)) = (stage.size * stage.block, TREE.measure(stage.size));
        let work = stage.one_way(fan, bytes) + link::memory(stage.size, bytes);
        // The root copies every block, and the levels below it carry many of them again.
        let delay = depth as f64 * (stage.link.latency + stage.link.overhead) + stage.both_ways(0, bytes / 2);
        matches!(stage.kind, Kind::Gather | Kind::Scatter).then_some(Estimate {
            hops: 2,
            scratch: 2 * bytes,
            work,
            delay,
        })
    }

    fn phase(&self, phase: usize, script: &mut Script<'_>) {
        let (size, root, gathers) = (script.stage.size, script.root, script.stage.kind == Kind::Gather);
        let (own, member_at) = ((script.member + size - root) % size, |node: usize| (root + node) % size);
        // Both directions take in during the first phase, and give out during the second.
        let relay = |script: &mut Script<'_>, peer: usize, subtree: usize| {
            let blocks = script.slots(subtree - own, Tree::lowest_digit(subtree, RADIX).min(size - subtree));
            if phase == 0 {
                script.recv(member_at(peer), blocks)
            } else {
                script.send(member_at(peer), blocks)
            }
        };
        let copy = |script: &mut Script<'_>, node: usize| match (phase, script.slots(node - own, 1)) {
            (0, slot) => script.copy(script.input(member_at(node)), slot),
            (_, slot) => script.copy(slot, script.output(member_at(node))),
        };
        match TREE.parent(own) {
            _ if phase == 2 => {}
            _ if gathers == (phase == 0) => {
                TREE.for_each_child(own, size, &mut |child| relay(script, child, child));
                copy(script, own);
            }
            Some(parent) => relay(script, parent, own),
            None => (0..size).for_each(|node| copy(script, node)),
        }
    }
}
