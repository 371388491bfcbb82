//! The steps of a compressed reduction.

use std::rc::Rc;

use oxccl_backend::Compression;

use super::{Turn, are_apart};
use crate::plan::Operand;
use crate::plan::checker::content::{Content, Run, Term};
use crate::plan::checker::fault::{Verdict, require};
use crate::plan::checker::memory::Address;

impl Turn<'_> {
    pub(super) fn compress(
        &mut self,
        (from, to): (Operand, Operand),
        bytes: usize,
        wide: bool,
        compression: Compression,
    ) -> Verdict {
        let task = &self.script().task;
        let (length, growth) = (compression.bytes_for(bytes / task.data_type.size()), task.grown(1, wide));
        let (source, destination) = (self.source(from, bytes * growth)?, self.destination(to, length)?);
        require!(are_apart((source, bytes * growth), (destination, length)), Overlap, "it overlaps itself");
        let (call, origin, term) = self.whole(source, bytes * growth)?;
        // A scale stands for the elements that the manual says it does.
        let starts = (0..task.size).map(|receiver| task.sent.of(receiver).0);
        let within = origin / growth - starts.filter(|&start| start <= origin / growth).max().unwrap_or(0);
        require!(
            within.is_multiple_of(Compression::BLOCK * task.data_type.size()),
            SplitElement,
            "a block is split"
        );
        let term = Term::Compressed { term: Rc::new(term), origin: origin / growth, bytes, compression };
        self.store(destination, [Run { bytes: length, content: Content::Data { call, origin: 0, term } }])
    }

    /// With an `addend`, which holds partials if it is wide, this is the last reduction.
    pub(super) fn decompress(
        &mut self,
        addend: Option<(Operand, bool)>,
        sources: &[Operand],
        (to, bytes): (Operand, usize),
        compression: Compression,
    ) -> Verdict {
        let task = &self.script().task;
        let (length, destination) =
            (compression.bytes_for(bytes / task.data_type.size()), self.destination(to, bytes)?);
        let mut operands = Vec::new();
        if let Some((addend, wide)) = addend {
            let growth = task.grown(1, wide);
            let source = self.source(addend, bytes * growth)?;
            let is_safe = (source, growth) == (destination, 1)
                || are_apart((source, bytes * growth), (destination, bytes));
            require!(is_safe, Overlap, "the addend partly overlaps the destination");
            let (call, origin, term) = self.whole(source, bytes * growth)?;
            operands.push(Content::Data { call, origin: origin / growth, term });
        }
        for &source in sources {
            let source = self.source(source, length)?;
            require!(are_apart((source, length), (destination, bytes)), Overlap, "it overlaps itself");
            let found = self.whole(source, length)?;
            operands.push(match found {
                (call, 0, Term::Compressed { term, origin, bytes: held, compression: form })
                    if (held, form) == (bytes, compression) =>
                {
                    Content::Data { call, origin, term: Term::Decompressed(term, form) }
                }
                _ => Content::Garbage,
            });
        }
        let content = match addend {
            Some(_) => Content::reduce_as(operands.into_iter(), Term::LastReduction)?,
            None => operands.remove(0),
        };
        self.store(destination, [Run { bytes, content }])
    }

    /// The one description of all these bytes. Anything else in a block would change its scale.
    fn whole(&mut self, at: Address, bytes: usize) -> Verdict<(usize, usize, Term)> {
        let (first, mut done) = (self.machine.memory.peek(at).content, 0);
        for Run { bytes, content } in self.load(at, bytes) {
            require!(
                content == first.skip(done) && content != Content::Garbage,
                WrongContent,
                "{content:?} follows {first:?}"
            );
            done += bytes;
        }
        let Content::Data { call, origin, term } = first else { unreachable!("no step is empty") };
        Ok((call, origin, term))
    }
}
