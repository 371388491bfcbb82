//! At the most ranks and the longest buffers, where only a few rounds of a few ranks can be looked at.

use oxccl_backend::ring::Capacity;

use crate::plan::checker::bounds::Bounds;
use crate::plan::checker::case::Case;
use crate::plan::checker::script::{Part, choice};
use crate::plan::{Kind, Plan, Steps};
use crate::{DataType, MAX_RANKS, MAX_RANKS_PER_HOST, Op};

/// The longest buffer that a call may have.
const MAX_BYTES: usize = 1 << 55;

/// The host of each rank, in layouts that strain the workspace in different ways.
const LAYOUTS: [fn(usize) -> usize; 5] = [
    |rank| rank,
    |rank| rank / 2,
    |rank| rank / MAX_RANKS_PER_HOST,
    |rank| rank.max(MAX_RANKS_PER_HOST - 1),
    |rank| rank.div_ceil(MAX_RANKS_PER_HOST),
];

/// Every kind and op on every layout of `size` ranks, with the shortest and the longest buffers.
fn for_each_case(size: usize, slot: usize, reproducible: bool, mut visit: impl FnMut(Case)) {
    for layout in LAYOUTS {
        let labels: Vec<_> = (0..size).map(layout).collect();
        let empty = Case::across(Kind::Barrier, &labels, slot, reproducible);
        for kind in Kind::COLLECTIVES {
            for case in (Case { kind, ..empty.clone() }).with_each_op() {
                let blocks = if kind.deals() || kind.collects() { size } else { 1 };
                let most = MAX_BYTES / blocks / case.data_type.size();
                [0, 1, most].into_iter().for_each(|count| visit(case.with_count(count)));
            }
        }
    }
}

/// The planner panics if nothing applies, and tests are built to panic on overflow.
#[test]
fn all_ranks_find_the_same_algorithm() {
    for size in [MAX_RANKS_PER_HOST + 1, 4097, MAX_RANKS] {
        for (slot, reproducible) in
            [(Capacity::MIN_SLOT, false), (Capacity::MIN_SLOT, true), (Capacity::MAX_SLOT, false)]
        {
            for_each_case(size, slot, reproducible, |case| {
                let [first, last] = [0, size - 1].map(|rank| choice(case.plan(&Part::of(&case, rank).task)));
                assert_eq!(first, last);
            });
        }
    }
}

#[test]
fn rounds_in_full_flow_keep_their_bounds() {
    let plainest_and_widest = [(DataType::F32, Op::Sum), (DataType::I8, Op::Average)];
    let mut steps = Steps::default();
    for_each_case(MAX_RANKS, Capacity::MAX_SLOT, false, |case| {
        if case.count(0, 0) <= 1 || !plainest_and_widest.contains(&(case.data_type, case.op)) {
            return;
        }
        let Part { task, input, output } = Part::of(&case, 0);
        let bounds = Bounds { task: &task, input: input.len(), output: output.len() };
        let mut subjects = case.with_each_composition();
        // Of each algorithm, the compositions with 256 rails, one and none are the extremes.
        subjects.retain(|subject| {
            subject.composition.is_some_and(|plan| plan.rails.is_none_or(|rails| rails % 255 == 1))
        });
        for plan in subjects.iter().map(|subject| subject.plan(&task)) {
            let Plan::Composed(composition) = plan else { panic!("the case spans hosts") };
            // Between them, the groups are then at every phase, or at some of very many.
            for round in (plan.rounds() / 2..plan.rounds()).take(8.min(composition.hops / 4 + 1)) {
                steps.clear();
                plan.write(&task, round, &mut steps);
                if let Err(fault) = bounds.check(&steps.all, &steps.operands) {
                    panic!("{:?}: {}\n  in {plan:?}", fault.rule, fault.detail);
                }
            }
        }
    });
}
