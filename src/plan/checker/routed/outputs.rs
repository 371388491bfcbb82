//! Holds the outputs against the definition, which is silent on how a fold is staged.

use super::arithmetic;
use crate::plan::Kind;
use crate::plan::checker::content::{Content, Run};
use crate::plan::checker::fault::{Verdict, require};
use crate::plan::checker::machine::buffer;
use crate::plan::checker::memory::Memory;
use crate::plan::checker::order::Actor;
use crate::plan::checker::script::Script;

pub fn check(scripts: &[Script], memory: &mut Memory) -> Verdict {
    for (actor, script) in scripts.iter().enumerate() {
        let mut start = 0;
        for Run { bytes, content } in &script.expected {
            let mut at = start;
            while at < start + bytes {
                let verdict = check_run(scripts, memory, actor, at, content.skip(at - start));
                let right =
                    verdict.map_err(|fault| fault.within(format_args!("output {at} of actor {actor}")))?;
                at = at.saturating_add(right);
            }
            start += bytes;
        }
        require!(start == script.output.len(), WrongContent, "the output should have {start} bytes");
    }
    Ok(())
}

/// Checks the output of `actor` from `at`, where `wanted` belongs. Returns how far that holds.
fn check_run(
    scripts: &[Script],
    memory: &mut Memory,
    actor: Actor,
    at: usize,
    wanted: Content,
) -> Verdict<usize> {
    let task = &scripts[actor].task;
    let mut output_of = |actor: Actor| memory.peek(buffer(actor, scripts[actor].output.start + at));
    let found = output_of(actor);
    if task.kind == Kind::AllReduce && actor > 0 {
        let first = output_of(0);
        require!(found.content == first.content, WrongArithmetic, "it is {found:?}, but on rank 0 {first:?}");
        return Ok(found.bytes.min(first.bytes));
    }
    match (&found.content, &wanted) {
        (Content::Data { origin, term, .. }, Content::Data { origin: wanted_origin, .. })
            if task.kind.reduces() && origin == wanted_origin =>
        {
            arithmetic::check(task, term).map_err(|fault| fault.within(format_args!("{term:?}")))?
        }
        (found, _) => require!(*found == wanted, WrongContent, "it is {found:?}, not {wanted:?}"),
    }
    Ok(found.bytes)
}
