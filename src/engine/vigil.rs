//! After an error in a delegated call: waiting until the agent can no longer write this rank's output.

use std::time::{Duration, Instant};

use super::Context;
use super::executor::Mailboxes;
use crate::algorithms::{AGENT, SEIZURE};
use crate::log::{Level, log};

/// A process is seen to be dead before its driver has stopped its kernels.
const LAST_KERNELS: Duration = Duration::from_millis(300);

/// If the agent is stopped, only its return or its death ends the wait. So a long one is logged.
const COMPLAIN_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Vigil {
    began: Option<Instant>,
    agent_went: Option<Instant>,
    has_complained: bool,
}

impl Vigil {
    /// For a plan of `messages`.
    pub fn goes_on(&mut self, mailboxes: &Mailboxes, messages: usize, context: &Context) -> bool {
        if !mailboxes.is_unfinished(AGENT, messages) || !mailboxes.has_seized(AGENT, SEIZURE) {
            return false;
        }
        if context.segment.absence(AGENT).is_some() {
            return self.agent_went.get_or_insert_with(Instant::now).elapsed() < LAST_KERNELS;
        }
        if self.began.get_or_insert_with(Instant::now).elapsed() > COMPLAIN_AFTER
            && let (false, Err(cause)) = (self.has_complained, context.segment.check())
        {
            self.has_complained = true;
            log!(
                Level::Error,
                "rank {} cannot end a failed call until rank {AGENT}, which was writing its output on their \
                 GPU, goes on or dies. The failure: {cause}",
                context.rank
            );
        }
        true
    }
}
