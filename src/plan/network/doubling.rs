//! A small all-reduce, or a barrier, by recursive doubling: hosts swap all they have, in log rounds.
//!
//! Each host's first rank folds for its host, and fans the result out. Hosts past the last power of
//! two hand their part to a partner, and get the result back. Both sides of a swap fold the lower
//! host first, so all get the same bits.

use super::cost::{self, LOCAL_MESSAGE, MESSAGE};
use super::{Phased, Script, Shape, cut, staged_fold};
use crate::plan::{Kind, Operand, Task, Topology, piece_of};

pub(super) struct Doubling;

const GATHER: usize = 0;
const HAND_OVER: usize = 1;
const FIRST_SWAP: usize = 2;

impl Phased for Doubling {
    fn name(&self) -> &'static str {
        "doubling"
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        // Any collective with no data is only a check that all ranks made it.
        let wide =
            staged_fold(task, topology).filter(|_| task.kind == Kind::AllReduce || task.longest == 0)?;
        let hosts = &topology.hosts;
        let (piece, chunks) = cut(task.longest, topology.workspace / task.grown(hosts.largest + 1, wide))?;
        let swaps = hosts.count().ilog2() as usize;
        let hops = swaps + if hosts.count().is_power_of_two() { 0 } else { 2 };
        let bytes = task.grown(piece, wide);
        let inside = 2 * (hosts.largest - 1) * (LOCAL_MESSAGE + cost::local(bytes));
        let work = inside + hops * (MESSAGE + bytes + cost::memory(2 * bytes));
        let shape = Shape { chunks, phases: FIRST_SWAP + swaps + 2, piece, wide, variant: 0 };
        Some((shape, cost::pipelined(chunks, work, hops)))
    }

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>) {
        let (task, hosts) = (script.task, &script.topology.hosts);
        let (host, index) = hosts.place(task.rank);
        let (members, leader_of) = (hosts.members(host), |host: usize| hosts.members(host)[0]);
        let (origin, bytes) = piece_of(task.longest, script.shape.piece, chunk);
        let (output, grown) = (Operand::Output(origin), script.grown(bytes));
        let (start, stride) = (script.scratch(0), script.grown(script.shape.piece));
        let slot = |index: usize| start + index * stride;
        let (sum, incoming) = (slot(0), slot(members.len()));
        let fan_out = script.shape.phases - 1;

        if index > 0 {
            if phase == GATHER {
                let operand = script.operand(origin, bytes, sum);
                script.send(members[0], operand, grown);
            } else if phase == fan_out {
                script.recv(members[0], output, bytes);
            }
            return;
        }

        let swapping = 1 << hosts.count().ilog2();
        let has_extra = host + swapping < hosts.count();
        match phase {
            GATHER => {
                (1..members.len()).for_each(|index| script.recv(members[index], slot(index), grown));
                script.load(origin, bytes, sum);
            }
            HAND_OVER => {
                if members.len() > 1 {
                    script.fold((0..members.len()).map(slot), sum, bytes);
                }
                if host >= swapping {
                    script.send(leader_of(host - swapping), sum, grown);
                } else if has_extra {
                    script.recv(leader_of(host + swapping), incoming, grown);
                }
            }
            _ if phase == fan_out => {
                members[1..].iter().for_each(|&member| script.send(member, output, bytes))
            }
            _ if host >= swapping => {
                if phase + 1 == fan_out {
                    script.recv(leader_of(host - swapping), output, bytes);
                }
            }
            _ => {
                let bit = 1 << (phase - FIRST_SWAP);
                let both = if host & (bit >> 1) == 0 { [sum, incoming] } else { [incoming, sum] };
                if bit < swapping {
                    if phase > FIRST_SWAP || has_extra {
                        script.fold(both, sum, bytes);
                    }
                    script.send(leader_of(host ^ bit), sum, grown);
                    script.recv(leader_of(host ^ bit), incoming, grown);
                } else {
                    script.conclude(both, sum, output, bytes);
                    if has_extra {
                        script.send(leader_of(host + swapping), output, bytes);
                    }
                }
            }
        }
    }
}
