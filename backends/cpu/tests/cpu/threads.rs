//! Threads change no bit, and touch no byte outside the buffers.

use std::thread;

use oxccl_backend::{Queue, Reuse};
use oxccl_cpu::{Allowance, Cpu};

use crate::case::{Case, operations};
use crate::guarded::{Guarded, Placement};
use crate::values::Values;

fn with_threads(threads: usize) -> Cpu {
    Cpu::new(None).with_threads(Allowance {
        threads,
        cores: threads,
        spawn: |_, body| Ok(thread::spawn(body)),
    })
}

#[test]
fn reductions_give_the_bits_of_one_thread() {
    let (alone, helped) = (Cpu::new(None), [2, 5].map(with_threads));
    for (index, (data_type, op)) in operations().into_iter().enumerate() {
        let case = Case {
            reuse: [Reuse::Soon, Reuse::Late][index % 2],
            in_place: [None, Some(0), Some(2)][index % 3],
            placements: vec![Placement::BeforeGuard(index % 5), Placement::AfterGuard(index % 7)],
            ..Values::new(data_type, 5).case(op, 3, 30_000 / data_type.size() + index)
        };
        let expected = case.run(&alone);
        assert!(helped.iter().all(|cpu| case.run(cpu) == expected), "{data_type} {op}");
    }
}

#[test]
fn copies_are_whole_while_helpers_come_and_go() {
    let cpu = with_threads(3);
    for (round, reuse) in [Reuse::Soon, Reuse::Late].into_iter().cycle().take(8).enumerate() {
        let contents: Vec<_> = (0..(2 << 20) + 37 * round).map(|at| (at % 251 + round) as u8).collect();
        let source = Guarded::new(&contents, Placement::BeforeGuard(0));
        let destination = Guarded::new(&vec![0; contents.len()], Placement::BeforeGuard(0));
        // SAFETY: each has that many bytes, in a mapping of its own.
        unsafe { cpu.copy(source.address(), destination.address(), contents.len(), reuse) }.unwrap();
        assert!(destination.contents() == contents, "round {round}");
    }
}
