//! At the most ranks and the longest buffers, where only a few rounds of a few ranks can be looked at.

use oxccl_backend::ring::Capacity;

use super::bounds::Bounds;
use crate::plan::checker::case::Case;
use crate::plan::checker::script::{Part, choice};
use crate::plan::{Kind, Steps, network};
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

/// Every kind and fold on every layout of `size` ranks, with the shortest and the longest buffers.
fn for_each_case(size: usize, slot: usize, reproducible: bool, mut visit: impl FnMut(Case)) {
    for layout in LAYOUTS {
        let labels: Vec<_> = (0..size).map(layout).collect();
        let empty = Case::across(Kind::Barrier, &labels, slot, reproducible);
        for kind in Kind::COLLECTIVES.into_iter().chain([Kind::Send]) {
            for case in (Case { kind, ..empty.clone() }).with_each_fold() {
                let blocks = if kind.deals() || kind.collects() { size } else { 1 };
                let most = MAX_BYTES / blocks / case.data_type.size();
                [0, 1, most].into_iter().for_each(|count| visit(case.with_count(count)));
            }
        }
    }
}

/// The selector panics if nothing applies, and tests are built to panic on overflow.
#[test]
fn all_ranks_find_the_same_algorithm() {
    for size in [MAX_RANKS_PER_HOST + 1, 4097, MAX_RANKS] {
        for (slot, reproducible) in
            [(Capacity::MIN_SLOT, false), (Capacity::MIN_SLOT, true), (Capacity::MAX_SLOT, false)]
        {
            for_each_case(size, slot, reproducible, |case| {
                let actors = case.actors();
                let [first, last] =
                    [0, actors.len() - 1].map(|actor| choice(&case, &Part::of(&case, actors[actor]).task));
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
        let Part { task, input, output } = Part::of(&case, case.actors()[0]);
        let bounds = Bounds { task: &task, input: input.len(), output: output.len() };
        for algorithm in network::ALGORITHMS.iter().filter(|algorithm| algorithm.cost(&task).is_some()) {
            let plan = algorithm.plan(&task);
            // Between them, the lanes are then at every phase.
            let span = plan.shape.phases / 2 + 1;
            for round in plan.rounds / 2..plan.rounds / 2 + span {
                steps.clear();
                algorithm.round(&task, &plan, round, &mut steps);
                if let Err(fault) = bounds.check(&steps.all, &steps.operands) {
                    panic!("{:?}: {}\n  in {} with {plan:?}", fault.rule, fault.detail, algorithm.name());
                }
            }
        }
    });
}
