//! Holds the outputs against the definition, which is silent on how a reduction across hosts is staged.

use super::arithmetic;
use super::content::{Content, Run};
use super::fault::{Verdict, require};
use super::machine::buffer;
use super::memory::Memory;
use super::order::Actor;
use super::script::Script;
use crate::plan::Kind;

pub fn check(scripts: &[Script], memory: &mut Memory) -> Verdict {
    for (rank, script) in scripts.iter().enumerate() {
        let mut start = 0;
        for Run { bytes, content } in &script.expected {
            let mut at = start;
            while at < start + bytes {
                let verdict = check_run(scripts, memory, rank, at, content.skip(at - start));
                let right =
                    verdict.map_err(|fault| fault.within(format_args!("output {at} of rank {rank}")))?;
                at = at.saturating_add(right);
            }
            start += bytes;
        }
        require!(start == script.output.len(), WrongContent, "the output should have {start} bytes");
    }
    Ok(())
}

/// Checks the output of `rank` from `at`, where `wanted` belongs. Returns how far that holds.
fn check_run(
    scripts: &[Script],
    memory: &mut Memory,
    rank: Actor,
    at: usize,
    wanted: Content,
) -> Verdict<usize> {
    let task = &scripts[rank].task;
    let mut output_of = |rank: Actor| memory.peek(buffer(rank, scripts[rank].output.start + at));
    let found = output_of(rank);
    let is_staged = task.kind.reduces() && task.topology.is_some();
    if is_staged && task.kind == Kind::AllReduce && rank > 0 {
        let first = output_of(0);
        require!(found.content == first.content, WrongArithmetic, "it is {found:?}, but on rank 0 {first:?}");
        return Ok(found.bytes.min(first.bytes));
    }
    match (&found.content, &wanted) {
        (Content::Data { origin, term, .. }, Content::Data { origin: wanted_origin, .. })
            if is_staged && origin == wanted_origin =>
        {
            arithmetic::check(task, term).map_err(|fault| fault.within(format_args!("{term:?}")))?
        }
        (Content::Data { call, origin, term }, _) if task.kind.reduces() && !task.needs_partials() => {
            let found = Content::Data { call: *call, origin: *origin, term: arithmetic::flatten(term) };
            require!(found == wanted, WrongContent, "it is {found:?}, not {wanted:?}")
        }
        (found, _) => require!(*found == wanted, WrongContent, "it is {found:?}, not {wanted:?}"),
    }
    Ok(found.bytes)
}
