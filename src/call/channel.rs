//! The order in which calls run.

use super::Call;
use crate::Operation;
use crate::algorithms::Kind;

/// A first-in-first-out stream of calls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Channel {
    Collective,
    To(usize),
    From(usize),
}

impl Channel {
    #[inline(always)]
    pub fn of(call: &Call) -> Self {
        match call.kind {
            Kind::Send => Self::To(call.peer),
            Kind::Recv => Self::From(call.peer),
            _ => Self::Collective,
        }
    }

    /// Where a refused operation would have run. There is no such place if its peer does not exist.
    pub fn of_refused(operation: Operation<'_>, size: usize) -> Option<Self> {
        match operation {
            Operation::Send { to } => (to < size).then_some(Self::To(to)),
            Operation::Recv { from } => (from < size).then_some(Self::From(from)),
            _ => Some(Self::Collective),
        }
    }
}
