//! The requests of a group that has started.

use std::mem;

use oxccl::{Error, RawBuffers, Request, Result};

use crate::plain::PlainCalls;

/// The calls of one group.
#[derive(Default)]
pub struct Started {
    /// Those before all the others.
    plain: Option<PlainCalls>,
    calls: Vec<Request<RawBuffers>>,
    /// How many of the first calls are known to be done.
    done: usize,
    first_error: Option<Error>,
}

impl Started {
    pub(crate) fn after(self, plain: Option<PlainCalls>) -> Self {
        Self { plain, ..self }
    }

    pub(crate) fn push(&mut self, call: Request<RawBuffers>) {
        self.calls.push(call);
    }

    /// Records how a step that has already finished went.
    pub(crate) fn note(&mut self, outcome: Result<()>) {
        self.first_error = self.first_error.take().or(outcome.err());
    }

    pub(crate) fn merge(&mut self, other: Self) {
        self.calls.extend(other.calls);
        self.first_error = self.first_error.take().or(other.first_error);
    }

    /// Waits for every call, also after one has failed.
    pub fn wait(mut self) -> Result<()> {
        let plain = self.plain.as_mut().map_or(Ok(()), PlainCalls::finish);
        self.note(plain);
        for call in mem::take(&mut self.calls) {
            self.note(call.wait().map(drop).map_err(Error::from));
        }
        self.first_error.map_or(Ok(()), Err)
    }

    /// Whether [`wait`](Self::wait) would return at once.
    pub fn is_done(&mut self) -> bool {
        self.done += self.calls[self.done..].iter().take_while(|call| call.is_done()).count();
        self.done == self.calls.len() && self.plain.as_mut().is_none_or(|plain| plain.list.is_done())
    }

    /// Withdraws the tagged receives that no message has matched, and says how many.
    pub fn cancel(&self) -> usize {
        self.plain.as_ref().map_or(0, |plain| plain.list.cancel())
    }
}
