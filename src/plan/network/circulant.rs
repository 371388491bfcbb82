//! Reduce-scatter on a circulant graph, and all-gather as its reverse: log hops and the least volume, for any number
//! of members. After Träff, "Optimal, Non-pipelined Reduce-scatter and Allreduce Algorithms" (2024).
//!
//! Each member holds a slot for every member, starting with its own. In a hop it passes the far half of its slots on,
//! and reduces what it gets into the near half. Blocks are padded to the longest.

use super::{Estimate, NetworkAlgorithm, Script, Stage};
use crate::plan::{Kind, link};

pub(super) struct Circulant;

fn hops(size: usize) -> usize {
    size.next_power_of_two().ilog2() as usize
}

/// How many slots are left after so many hops of a reduce-scatter.
fn left_after(hops: usize, size: usize) -> usize {
    size.div_ceil(1 << hops)
}

impl NetworkAlgorithm for Circulant {
    fn estimate(&self, stage: &Stage) -> Option<Estimate> {
        let Stage { kind, size, block, .. } = *stage;
        let (slots, passes) = if kind.reduces() { (size + size / 2, 3) } else { (size, 1) };
        let work =
            stage.both_ways(hops(size), (size - 1) * block) + link::memory(size, passes * size * block);
        stage
            .in_hops(hops(size), slots * block, work)
            .filter(|_| matches!(kind, Kind::ReduceScatter | Kind::AllGather))
    }

    fn phase(&self, phase: usize, script: &mut Script<'_>) {
        if script.stage.kind.reduces() { scatter(phase, script) } else { gather(phase, script) }
    }
}

fn scatter(phase: usize, script: &mut Script<'_>) {
    let (member, size) = (script.member, script.stage.size);
    let (held, kept) = (left_after(phase, size), left_after(phase + 1, size));
    let operands = [script.slots(0, size), script.slots(size, size / 2)];
    match phase {
        0 => (0..size)
            .for_each(|slot| script.copy(script.input((member + slot) % size), script.slots(slot, 1))),
        _ if held == 1 => return script.reduce(operands, script.output(member)),
        _ => script.reduce(operands, script.slots(0, left_after(phase - 1, size) - held)),
    }
    script.send((member + kept) % size, script.slots(kept, held - kept));
    script.recv((member + size - kept) % size, script.slots(size, held - kept));
}

fn gather(phase: usize, script: &mut Script<'_>) {
    let (member, size) = (script.member, script.stage.size);
    if phase == 0 {
        script.copy(script.input(0), script.slots(0, 1));
    }
    let Some(mirrored) = hops(size).checked_sub(phase + 1) else {
        return (0..size)
            .for_each(|slot| script.copy(script.slots(slot, 1), script.output((member + slot) % size)));
    };
    let (wanted, held) = (left_after(mirrored, size), left_after(mirrored + 1, size));
    script.send((member + size - held) % size, script.slots(0, wanted - held));
    script.recv((member + held) % size, script.slots(held, wanted - held));
}
