//! The order in which calls run.

use super::Call;
use crate::plan::Kind;

/// A first-in-first-out stream of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Collective,
    To(usize),
    From(usize),
}

impl Channel {
    /// Among the channels of sends and receives.
    #[inline(always)]
    pub fn pair_index(self) -> Option<usize> {
        self.index().checked_sub(1)
    }

    #[inline(always)]
    pub fn of(call: &Call) -> Self {
        match call.kind {
            Kind::Send => Self::To(call.peer),
            Kind::Recv => Self::From(call.peer),
            _ => Self::Collective,
        }
    }

    /// From 0, for the collectives, to twice the number of ranks.
    #[inline(always)]
    pub fn index(self) -> usize {
        match self {
            Self::Collective => 0,
            Self::To(peer) => 1 + 2 * peer,
            Self::From(peer) => 2 + 2 * peer,
        }
    }

    pub fn from_index(index: usize) -> Self {
        match index {
            0 => Self::Collective,
            _ if index % 2 == 1 => Self::To(index / 2),
            _ => Self::From(index / 2 - 1),
        }
    }

    /// The other end's channel, for this one of `rank`.
    pub fn counterpart(self, rank: usize) -> Self {
        match self {
            Self::Collective => Self::Collective,
            Self::To(_) => Self::From(rank),
            Self::From(_) => Self::To(rank),
        }
    }
}
