//! A short all-to-all in log hops, after Bruck, Ho, Kipnis, Upfal and Weathersby (1997).
//!
//! A block that must travel `d` members along the circle makes one hop for each bit of `d`, and lies in slot `d` in
//! between. Blocks are padded to the longest.

use super::{Estimate, NetworkAlgorithm, Script, Stage};
use crate::plan::{Kind, link};

pub(super) struct Bruck;

impl NetworkAlgorithm for Bruck {
    fn estimate(&self, stage: &Stage) -> Option<Estimate> {
        let Stage { kind, size, block, .. } = *stage;
        let (hops, half) = (size.next_power_of_two().ilog2() as usize, size / 2);
        let copies = (2 * hops + 4) * half;
        let work = stage.both_ways(hops, hops * half * block) + link::memory(copies / 2, copies * block);
        stage.in_hops(hops, 2 * size * block, work).filter(|_| kind == Kind::AllToAll)
    }

    fn phase(&self, phase: usize, script: &mut Script<'_>) {
        let (member, size) = (script.member, script.stage.size);
        let (outgoing, incoming) = (size, size + size / 2);
        let hopping = |bit: usize| (bit..size).filter(move |distance| distance & bit != 0).enumerate();

        if phase == 0 {
            (0..size)
                .for_each(|slot| script.copy(script.input((member + slot) % size), script.slots(slot, 1)));
        } else {
            hopping(1 << (phase - 1)).for_each(|(index, slot)| {
                script.copy(script.slots(incoming + index, 1), script.slots(slot, 1))
            });
        }
        let bit = 1 << phase;
        if bit < size {
            hopping(bit).for_each(|(index, slot)| {
                script.copy(script.slots(slot, 1), script.slots(outgoing + index, 1))
            });
            let count = hopping(bit).count();
            script.send((member + bit) % size, script.slots(outgoing, count));
            script.recv((member + size - bit) % size, script.slots(incoming, count));
        } else {
            (0..size).for_each(|slot| {
                script.copy(script.slots(slot, 1), script.output((member + size - slot) % size))
            });
        }
    }
}
