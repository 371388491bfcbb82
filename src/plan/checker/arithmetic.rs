//! The promises about how a reduction is staged. It shares no decision with the algorithms.

use oxccl_backend::{Compression, ReduceOp};

use super::content::Term;
use super::fault::{Verdict, require};
use crate::plan::Task;

/// The most integers that a queue averages at once.
const MAX_AVERAGED: usize = 256;

/// Checks that `term` is a result that `task` may give.
pub fn check(task: &Task, term: &Term) -> Verdict {
    let mut ranks = Vec::new();
    inputs(term, &mut ranks);
    let is_in_order = ranks.is_sorted();
    ranks.sort_unstable();
    require!(ranks.into_iter().eq(0..task.size), WrongContent, "not every input is reduced exactly once");

    let (last, is_narrowed) = if let Term::Narrowed(sum) = term { (&**sum, true) } else { (term, false) };
    let is_sound = match last {
        Term::Decompressed(..) | Term::LastReduction(_) => !is_narrowed && may_compress(task, last),
        Term::Reduction(operands) => !is_narrowed && may_reduce_elements(task, operands),
        _ => is_narrowed == task.partial().narrows && is_partial(task, last),
    };
    require!(is_sound, WrongArithmetic, "it is scaled, rounded or divided too often or too seldom");

    let is_exact = !task.data_type.is_float() || matches!(task.op, ReduceOp::Min | ReduceOp::Max);
    if !is_exact && task.topology.as_ref().is_some_and(|topology| topology.reproducible) {
        require!(is_in_order && depth(term) == 1, WrongArithmetic, "it is not the reduction of one host");
    }
    Ok(())
}

/// `((a + b) + c)` as the one reduction of `a`, `b` and `c`. They are equal where elements are their own partials.
pub fn flatten(term: &Term) -> Term {
    let Term::Reduction(operands) = term else { return term.clone() };
    let Term::Reduction(first) = flatten(&operands[0]) else { return term.clone() };
    Term::Reduction(first.iter().chain(&operands[1..]).cloned().collect())
}

/// Whether `term` is made of partials alone, each input converted once if it has to be.
fn is_partial(task: &Task, term: &Term) -> bool {
    match term {
        Term::Input(_) => !task.partial().widens,
        Term::Widened(input) => task.partial().widens && matches!(**input, Term::Input(_)),
        Term::WideReduction(operands) => operands.iter().all(|operand| is_partial(task, operand)),
        _ => false,
    }
}

/// Whether this is the compression that was asked for: once for each host's sum but the owner's, and once for a result
/// that the owner passes on.
fn may_compress(task: &Task, term: &Term) -> bool {
    let topology = task.topology.as_ref().expect("the case has hosts");
    let asked = task.compression.unwrap_or(topology.compression);
    let restored = |term: &Term| match term {
        Term::Decompressed(inner, form) if *form == asked => Some(Term::clone(inner)),
        _ => None,
    };
    let is_sum_of_a_host = |term: &Term| {
        let mut ranks = Vec::new();
        inputs(term, &mut ranks);
        ranks == topology.hosts.members(topology.hosts.place(ranks[0]).0)
            && match term {
                Term::Input(_) => task.op != ReduceOp::PreMulSum,
                Term::Reduction(operands) => task.op == ReduceOp::Sum && may_reduce_elements(task, operands),
                _ => is_partial(task, term),
            }
    };
    let sum = if task.kind.deals() { Some(term.clone()) } else { restored(term) };
    let Some(Term::LastReduction(operands)) = sum else { return false };
    asked != Compression::Off
        && !topology.reproducible
        && is_sum_of_a_host(&operands[0])
        && operands[1..].iter().all(|operand| restored(operand).as_ref().is_some_and(is_sum_of_a_host))
}

/// Whether a result may come from a reduction of these elements, which rounds and divides by itself.
fn may_reduce_elements(task: &Task, operands: &[Term]) -> bool {
    let is_float = task.data_type.is_float();
    let hosts = &task.topology.as_ref().expect("the case has hosts").hosts;
    let host_of = |term: &Term| if let Term::Input(rank) = *term { Some(hosts.place(rank).0) } else { None };
    let is_input = |term: &Term| host_of(term).is_some();
    match task.op {
        // Across hosts, a queue is given no scales.
        ReduceOp::PreMulSum => false,
        ReduceOp::Average | ReduceOp::WrappingAverage => {
            operands.iter().all(is_input) && (is_float || operands.len() <= MAX_AVERAGED)
        }
        ReduceOp::Sum | ReduceOp::Product if is_float && task.data_type.size() == 1 => {
            operands.iter().all(is_input)
        }
        ReduceOp::Sum | ReduceOp::Product if is_float && task.data_type.size() == 2 => {
            operands.iter().all(|operand| match operand {
                Term::Reduction(local) => {
                    local.iter().all(|term| is_input(term) && host_of(term) == host_of(&local[0]))
                }
                _ => is_input(operand),
            })
        }
        _ => operands.iter().all(|operand| match operand {
            Term::Reduction(operands) => may_reduce_elements(task, operands),
            _ => is_input(operand),
        }),
    }
}

/// Appends the ranks whose inputs are in `term`, from left to right.
fn inputs(term: &Term, ranks: &mut Vec<usize>) {
    match term {
        Term::Input(rank) => ranks.push(*rank),
        Term::Widened(inner)
        | Term::Narrowed(inner)
        | Term::Compressed { term: inner, .. }
        | Term::Decompressed(inner, _) => inputs(inner, ranks),
        Term::Reduction(operands) | Term::WideReduction(operands) | Term::LastReduction(operands) => {
            operands.iter().for_each(|term| inputs(term, ranks))
        }
    }
}

/// The most reductions that an input goes through.
fn depth(term: &Term) -> usize {
    match term {
        Term::Input(_) => 0,
        Term::Widened(inner)
        | Term::Narrowed(inner)
        | Term::Compressed { term: inner, .. }
        | Term::Decompressed(inner, _) => depth(inner),
        Term::Reduction(operands) | Term::WideReduction(operands) | Term::LastReduction(operands) => {
            1 + operands.iter().map(depth).max().unwrap_or(0)
        }
    }
}
