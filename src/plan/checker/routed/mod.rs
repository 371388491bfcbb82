//! Proves the algorithms for several hosts.
//!
//! Each rank's steps must keep within their [`bounds`]. The [`machine`] then runs them, with sends that
//! finish only once their receives are posted. What ends up in the outputs must be what the call
//! [defines](super::definition), folded with the promised [`arithmetic`].
//!
//! Ranks share nothing but ordered queues, and never ask whether a transfer has finished without waiting
//! for it. So if no rank touches the memory of a pending transfer, one run stands for every interleaving.

mod arithmetic;
mod bounds;
mod catalogue;
mod limits;
mod machine;
mod mutants;
mod outputs;
mod proofs;

use super::case::Case;
use super::fault::Verdict;
use super::script::{self, Script};
use bounds::Bounds;

/// Checks one call, once `edit` has had its way with the scripts.
fn check(case: &Case, edit: impl FnOnce(&mut [Script])) -> Verdict {
    let mut scripts = script::write(case, 0).map_err(|fault| fault.within(format_args!("{case}")))?;
    edit(&mut scripts);
    let keeps_bounds = |Script { task, input, output, steps, operands, .. }: &Script| {
        Bounds { task, input: input.len(), output: output.len() }.check(steps, operands)
    };
    let verdict = scripts.iter().try_for_each(keeps_bounds).and_then(|()| machine::run(&scripts));
    verdict.and_then(|mut memory| outputs::check(&scripts, &mut memory)).map_err(|fault| {
        fault.within(format_args!("{} with {:?}: {case}", scripts[0].algorithm.name(), scripts[0].plan))
    })
}
