//! What a range of bytes holds, in terms of the inputs.

use std::rc::Rc;

use oxccl_backend::Compression;

use super::fault::{Verdict, require};

/// Whose inputs, combined how. A reduction of reductions is not a flat one: it rounds differently.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Term {
    Input(usize),
    Reduction(Rc<[Term]>),
    /// An input turned into partials.
    Widened(Rc<Term>),
    /// A reduction of partials.
    WideReduction(Rc<[Term]>),
    Narrowed(Rc<Term>),
    /// The compressed form of `term`, over so many `bytes` of elements from `origin` on.
    Compressed {
        term: Rc<Term>,
        origin: usize,
        bytes: usize,
        compression: Compression,
    },
    /// What has been compressed and decompressed.
    Decompressed(Rc<Term>, Compression),
    /// A reduction that divides an average by all ranks, and gives elements.
    LastReduction(Rc<[Term]>),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Content {
    Garbage,
    /// `term`, over the bytes from `origin` on in the inputs of the numbered call. For partials,
    /// `origin` counts as if the whole input had been widened. For what is compressed, it counts the compressed bytes.
    Data {
        call: usize,
        origin: usize,
        term: Term,
    },
}

/// Consecutive bytes with one description.
#[derive(Clone, Debug)]
pub struct Run {
    pub bytes: usize,
    pub content: Content,
}

impl Content {
    /// What lies `bytes` further on.
    pub fn skip(&self, bytes: usize) -> Self {
        match self {
            Self::Garbage => Self::Garbage,
            Self::Data { call, origin, term } => {
                Self::Data { call: *call, origin: origin + bytes, term: term.clone() }
            }
        }
    }

    /// The reduction of `sources` in their order. They must be the same elements of one call.
    pub fn reduce(sources: impl Iterator<Item = Self>, wide: bool) -> Verdict<Self> {
        Self::reduce_as(sources, if wide { Term::WideReduction } else { Term::Reduction })
    }

    pub fn reduce_as(sources: impl Iterator<Item = Self>, kind: fn(Rc<[Term]>) -> Term) -> Verdict<Self> {
        let (mut elements, mut terms) = (None, Vec::new());
        for (index, source) in sources.enumerate() {
            if let Self::Data { call, origin, term } = &source
                && *elements.get_or_insert((*call, *origin)) == (*call, *origin)
            {
                terms.push(term.clone());
            }
            require!(terms.len() > index, WrongContent, "source {index} of a reduction is {source:?}");
        }
        let (call, origin) = elements.expect("a reduction has a source");
        Ok(Self::Data { call, origin, term: kind(terms.into()) })
    }
}
