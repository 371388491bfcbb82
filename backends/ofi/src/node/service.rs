//! The thread that makes progress while no rank does: it accepts connections, takes early messages, and wakes ranks
//! that sleep.

use std::mem;
use std::os::fd::{AsFd, AsRawFd, RawFd};
use std::time::Duration;

use oxccl_backend::transport::Rest;
use oxccl_os::process::lock;

use super::{Shared, State};

/// A pause grows from the first to the second while nothing happens.
const PAUSES: (Duration, Duration) = (Duration::from_millis(1), Duration::from_millis(16));

#[derive(Default)]
pub struct Status {
    /// Whether a rank has polled since the thread last looked, and none has gone to sleep since.
    pub is_polled: bool,
    /// Whether the thread sleeps on the provider's descriptors.
    is_watching: bool,
    /// `None` if it has none.
    pub descriptors: Option<[RawFd; 2]>,
    pub has_ended: bool,
}

impl Shared {
    pub(super) fn serve(&self) {
        let mut pause = PAUSES.0;
        loop {
            self.alarm.reset();
            let mut state = lock(&self.state);
            if state.service.has_ended {
                return;
            }
            let mut watched = None;
            // A rank that polls does all this itself, and would lose its core to a thread that every message wakes.
            if mem::take(&mut state.service.is_polled) {
                pause =
                    if state.channels.values().any(|channel| channel.is_resting) { PAUSES.0 } else { pause };
            } else {
                state.fabric.poll_connections();
                match state.progress() {
                    Ok(true) => pause = Duration::ZERO,
                    Ok(false) if state.service.descriptors.is_none() => {}
                    Ok(false) if state.fabric.try_wait() => watched = state.service.descriptors,
                    Ok(false) => pause = Duration::ZERO,
                    Err(_) => return end(&mut state),
                }
            }
            state.service.is_watching = watched.is_some();
            // No descriptor says that the provider has room again.
            let timeout =
                if watched.is_some() && !state.has_backlog() { -1 } else { pause.as_millis() as i32 };
            drop(state);
            let [completions, events] = watched.unwrap_or([-1; 2]);
            let mut entries = [self.alarm.as_fd().as_raw_fd(), completions, events].map(|fd| libc::pollfd {
                fd,
                events: libc::POLLIN,
                revents: 0,
            });
            // SAFETY: there are that many entries, and the descriptors are open for as long as the node is.
            unsafe { libc::poll(entries.as_mut_ptr(), entries.len() as _, timeout) };
            pause = (2 * pause).clamp(PAUSES.0, PAUSES.1);
        }
    }

    /// Has the thread wake `channel` when one of its transfers has finished.
    pub fn rest(&self, state: &mut State, channel: u64) -> Rest {
        let Some(channel) = state.channels.get(channel).filter(|channel| channel.local.finished.is_empty())
        else {
            return Rest::No;
        };
        if state.service.descriptors.is_none() || state.service.has_ended {
            return Rest::Briefly;
        }
        (channel.is_resting, state.service.is_polled) = (true, false);
        if !state.service.is_watching || state.has_backlog() || !state.fabric.try_wait() {
            self.alarm.notify();
        }
        Rest::UntilWoken
    }

    /// From now on, only the ranks' own calls make progress.
    pub(super) fn end_service(&self) {
        end(&mut lock(&self.state));
        self.alarm.notify();
    }
}

fn end(state: &mut State) {
    state.service.has_ended = true;
    state
        .channels
        .values()
        .filter_map(|channel| channel.waker.as_ref())
        .for_each(|waker| waker.wake_by_ref());
}
