//! A short all-reduce, or a barrier, by recursive doubling: members swap all they have, in log hops.
//!
//! Members past the last power of two hand their input to a partner, and get the result back. Both sides of a swap
//! reduce the lower member first, so all get the same bits.

use super::{Estimate, NetworkAlgorithm, Script, Stage};
use crate::plan::{Kind, link};

pub(super) struct Doubling;

impl NetworkAlgorithm for Doubling {
    fn estimate(&self, stage: &Stage) -> Option<Estimate> {
        let hops = stage.size.ilog2() as usize + if stage.size.is_power_of_two() { 0 } else { 2 };
        let work = hops as f64 * (stage.both_ways(1, stage.block) + link::memory(1, 2 * stage.block));
        stage.in_hops(hops, stage.block, work).filter(|_| stage.kind == Kind::AllReduce)
    }

    fn phase(&self, phase: usize, script: &mut Script<'_>) {
        let (member, size) = (script.member, script.stage.size);
        let (input, output) = (script.input(0), script.output(0));
        let (incoming, swaps) = (script.scratch.take(output.bytes), size.ilog2() as usize);
        let swapping = 1 << swaps;
        let has_extra = member + swapping < size;
        let swap = phase.checked_sub(usize::from(swapping < size));

        match swap {
            None if member >= swapping => script.send(member - swapping, input),
            Some(swap) if member >= swapping && swap == swaps => script.recv(member - swapping, output),
            None if has_extra => script.recv(member + swapping, incoming),
            Some(swap) if member < swapping && swap <= swaps => {
                // What this rank holds once it has taken in the hop before `swap`.
                let held = |swap| if swap > 0 || has_extra { output } else { input };
                if swap > 0 {
                    let (own, is_lower) = (held(swap - 1), member >> (swap - 1) & 1 == 0);
                    script.reduce(if is_lower { [own, incoming] } else { [incoming, own] }, output);
                } else if has_extra {
                    script.reduce([input, incoming], output);
                }
                if swap < swaps {
                    script.send(member ^ 1 << swap, held(swap));
                    script.recv(member ^ 1 << swap, incoming);
                } else if has_extra {
                    script.send(member + swapping, output);
                }
            }
            _ => {}
        }
    }
}
