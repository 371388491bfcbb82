//! A small all-to-all in log rounds, after Bruck, Ho, Kipnis, Upfal and Weathersby (1997).
//!
//! A block that must travel `d` ranks along the circle makes one hop for each bit of `d`.

use super::cost::{self, MESSAGE};
use super::{Phased, Script, Shape, cut};
use crate::plan::{Kind, Operand, Task, Topology, piece_of};

pub(super) struct Bruck;

impl Phased for Bruck {
    fn name(&self) -> &'static str {
        "bruck"
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        if task.kind != Kind::AllToAll || task.uneven || task.longest == 0 {
            return None;
        }
        let (piece, chunks) = cut(task.longest, topology.workspace / (2 * task.size))?;
        let hops = task.size.next_power_of_two().ilog2() as usize;
        let half = task.size / 2 * piece;
        let work = hops * (MESSAGE + topology.hosts.largest * half) + cost::memory((2 * hops + 4) * half);
        Some((
            Shape { chunks, phases: hops + 1, piece, wide: false, variant: 0 },
            cost::pipelined(chunks, work, hops),
        ))
    }

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>) {
        let Task { rank, size, longest, .. } = *script.task;
        let (skip, bytes) = piece_of(longest, script.shape.piece, chunk);
        let start = script.scratch(0);
        // By the distance that a block travels in all.
        let held = |distance: usize| start + distance * bytes;
        let (outgoing, incoming) = (held(size), held(size + size / 2));
        let hopping = |bit: usize| (bit..size).filter(move |distance| distance & bit != 0).enumerate();

        if phase == 0 {
            for distance in 0..size {
                script.copy(Operand::Input((rank + distance) % size * longest + skip), held(distance), bytes);
            }
        } else {
            for (index, distance) in hopping(1 << (phase - 1)) {
                script.copy(incoming + index * bytes, held(distance), bytes);
            }
        }
        let bit = 1 << phase;
        if bit < size {
            hopping(bit)
                .for_each(|(index, distance)| script.copy(held(distance), outgoing + index * bytes, bytes));
            let packed = hopping(bit).count() * bytes;
            script.send((rank + bit) % size, outgoing, packed);
            script.recv((rank + size - bit) % size, incoming, packed);
        } else {
            for distance in 0..size {
                script.copy(
                    held(distance),
                    Operand::Output((rank + size - distance) % size * longest + skip),
                    bytes,
                );
            }
        }
    }
}
