//! Each block goes straight from its sender to its receiver, which reduces all its blocks at once if it must.
//!
//! In turn `t`, member `m` meets member `t - m`, which meets it in the same turn. So a block that is swapped in place
//! has been set aside before it is overwritten.

use super::{Estimate, NetworkAlgorithm, Script, Stage};
use crate::plan::{Kind, link};

pub(super) struct Direct {
    /// The turns in a hop. Fewer leave room to set longer blocks aside.
    pub window: usize,
}

impl NetworkAlgorithm for Direct {
    fn estimate(&self, stage: &Stage) -> Option<Estimate> {
        let Stage { kind, size, block, remote, link, .. } = *stage;
        let (slots, copies) = match kind {
            Kind::AllToAll => (self.window.min(size), 1),
            _ if kind.reduces() => (size, size + 2 * (size - remote - 1)),
            _ => (0, 2 * (size - remote) - 1),
        };
        let transfers = if kind.has_root() { Stage::one_way } else { Stage::both_ways };
        let work = transfers(stage, remote, remote * block) + link::memory(1, copies * block);
        let estimate = stage.in_hops(size.div_ceil(self.window), slots * block, work)?;
        let other_end = if kind.has_root() { link.cpu(1, block) } else { 0.0 };
        Some(Estimate { delay: estimate.delay + other_end, ..estimate })
    }

    fn phase(&self, phase: usize, script: &mut Script<'_>) {
        let (Stage { kind, size, .. }, member, root) = (script.stage, script.member, script.root);
        let flows = |from, to| {
            (!kind.only_root_sends() || from == root) && (!kind.only_root_receives() || to == root)
        };
        for turn in phase * self.window..size.min((phase + 1) * self.window) {
            let peer = (turn + size - member) % size;
            if peer != member && flows(member, peer) {
                let mut block = script.input(peer);
                if script.in_place {
                    block = script.slots(turn % self.window, 1).take(block.bytes);
                    script.copy(script.input(peer), block);
                }
                script.send(peer, block);
            }
            if peer != member && flows(peer, member) {
                let block = script.output(peer);
                script
                    .recv(peer, if kind.reduces() { script.slots(peer, 1).take(block.bytes) } else { block });
            }
        }
        if !flows(member, member) {
            return;
        }
        let (own, scratch, block) = (script.input(member), script.scratch, script.stage.block);
        if !kind.reduces() && phase == 0 {
            script.copy(own, script.output(member));
        } else if kind.reduces() && phase * self.window >= size {
            let sources = (0..size).map(|peer| if peer == member { own } else { scratch.piece(peer, block) });
            script.reduce(sources, script.output(member));
        }
    }

    fn reduces_at_once(&self) -> bool {
        true
    }
}
