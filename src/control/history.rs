//! Ranks' last calls, compared and put into words.

use oxccl_backend::{Error, error};

use crate::config::backends::shm::{Entry, Journal};
use crate::plan::call::Signature;

/// A rank's last collectives.
#[derive(Clone, Copy)]
pub(crate) struct History<'a> {
    pub rank: usize,
    pub started: u64,
    pub entries: Entries<'a>,
}

#[derive(Clone, Copy)]
pub(crate) enum Entries<'a> {
    Journal(&'a Journal),
    LatestFirst(&'a [Entry]),
}

impl<'a> History<'a> {
    pub fn of(rank: usize, journal: &'a Journal) -> Self {
        Self { rank, started: journal.started(), entries: Entries::Journal(journal) }
    }

    pub fn call(self, number: u64) -> Option<(u64, Signature)> {
        let entry = match self.entries {
            Entries::Journal(journal) => journal.entry(number),
            Entries::LatestFirst(entries) => entries.get((self.started - number) as usize).copied(),
        };
        entry.map(Signature::from_entry)
    }

    pub fn last_call(self) -> Option<String> {
        Some(format!("collective {}, {}", self.started, self.call(self.started)?.1))
    }

    fn last_seen(self) -> String {
        let rank = self.rank;
        self.last_call()
            .map_or_else(|| format!("rank {rank}"), |call| format!("rank {rank} (last seen in {call})"))
    }

    pub fn first_difference(self, other: Self) -> Option<Error> {
        let (first, second) = if self.rank < other.rank { (self, other) } else { (other, self) };
        let (low, high) = (first.rank, second.rank);
        let differing = (1..=first.started.min(second.started)).rev().map_while(|number| {
            let ((first_history, first), (second_history, second)) =
                (first.call(number)?, second.call(number)?);
            (first_history != second_history).then_some((number, first, second))
        });
        Some(match differing.last()? {
            (number, first, second) if first != second => error!(
                Mismatch,
                "ranks disagree about collective {number}: rank {low} made {first}, but rank {high} made {second}"
            ),
            (number, ..) => error!(
                Mismatch,
                "rank {low} and rank {high} disagreed about a collective before number {number}"
            ),
        })
    }

    /// Whether the last call has one.
    pub fn has_root(self) -> bool {
        self.call(self.started).is_some_and(|(_, signature)| signature.has_root())
    }

    /// Whether all this rank's calls, from the one that `other` is in, were refused. Those wait for nobody,
    /// so they can push that one out of the journal, but the digest still shows them.
    pub fn was_refused_ever_since(self, other: Self) -> bool {
        const MOST: u64 = 1 << 20;
        let (Some((digest, Signature::REFUSED)), Some(ahead @ ..MOST)) =
            (self.call(self.started), self.started.checked_sub(other.started))
        else {
            return false;
        };
        let before = other.call(other.started - 1).map_or(0, |(digest, _)| digest);
        digest == (0..=ahead).fold(before, |digest, _| Signature::REFUSED.after(digest))
    }

    /// For a disagreement that is too far back to show.
    pub fn out_of_step(self, other: Self) -> Error {
        error!(Mismatch, "ranks are out of step: {} and {}", self.last_seen(), other.last_seen())
    }
}
