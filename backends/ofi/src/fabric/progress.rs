//! Reading the provider's queues, and closing the links that have failed.

use std::os::fd::RawFd;

use oxccl_backend::Result;

use super::domain::{Completions, ConnectionEvent};
use super::port::Port;
use super::{Event, Fabric, Library, Role, sys};

/// Completions taken in one read.
const BATCH: usize = 16;

/// A read of the event queue is a system call, so only one in so many polls makes it.
const POLLS_PER_EVENT_READ: u32 = 64;

impl<T> Fabric<T> {
    /// Makes progress, and adds to the events. The caller has handled all earlier ones.
    #[inline]
    pub fn poll(&mut self) -> Result<()> {
        for _ in 0..self.unposted.len() {
            let buffer = self.unposted.remove(0);
            self.repost(buffer);
        }
        self.polls = self.polls.wrapping_add(1);
        if self.polls.is_multiple_of(POLLS_PER_EVENT_READ) {
            self.poll_connections();
        }
        if self.read_completions()? {
            return Ok(());
        }
        for role in [Role::Messages, Role::Writes] {
            if let Some((remote, code)) = self.port(role).and_then(|port| port.broken.pop()) {
                return self.close_link(role, remote, code);
            }
        }
        Ok(())
    }

    fn port(&mut self, role: Role) -> Option<&mut Port<T>> {
        match role {
            Role::Messages => Some(&mut self.messages),
            Role::Writes => self.writes.as_mut(),
        }
    }

    /// Returns whether there were any.
    fn read_completions(&mut self) -> Result<bool> {
        let mut room = [sys::fi_cq_data_entry::default(); BATCH];
        match self.domain.read(&mut room)? {
            Completions::Finished([]) => return Ok(false),
            Completions::Finished(entries) => {
                for entry in entries {
                    self.report(entry);
                }
            }
            // A receive fails with its connection, or with a stranger's message.
            Completions::Failed(entry) => match self.receives.index_of(entry.op_context) {
                Some(buffer) => self.unposted.push(buffer),
                // shm (2.6) negates some codes.
                None => _ = self.finish(entry.op_context, Err(entry.err.abs())),
            },
        }
        Ok(true)
    }

    /// The context says what has finished, since flags are unreliable: verbs does not mark a signal as a write's, and
    /// sockets marks the write itself as a signal.
    fn report(&mut self, entry: &sys::fi_cq_data_entry) {
        let receive = self.receives.index_of(entry.op_context);
        if receive.is_none() && self.finish(entry.op_context, Ok(())) {
            return;
        }
        if entry.flags & sys::FI_REMOTE_CQ_DATA == 0 {
            return self.events.extend(receive.map(|buffer| Event::Received { buffer, bytes: entry.len }));
        }
        // With verbs, a signal takes a receive.
        receive.into_iter().for_each(|buffer| self.repost(buffer));
        self.events.push_back(Event::Written(entry.data as u32));
    }

    /// Returns whether a send, a write or a read had that context.
    fn finish(&mut self, context: usize, outcome: Result<(), i32>) -> bool {
        let event =
            self.messages.finish(context, outcome).or_else(|| self.writes.as_mut()?.finish(context, outcome));
        if event.is_some() && self.loopback.context == Some(context) {
            self.loopback.outcome = Some(outcome);
            return true;
        }
        event.map(|event| self.events.push_back(event)).is_some()
    }

    /// This ends, since no receive is posted again meanwhile.
    pub(super) fn drain(&mut self) -> Result<()> {
        while self.read_completions()? {}
        Ok(())
    }

    /// Answers requests for connections, and notes those that have come up or ended.
    pub fn poll_connections(&mut self) {
        while let Some((fid, event)) = self.domain.next_event() {
            for port in [Some(&mut self.messages), self.writes.as_mut()].into_iter().flatten() {
                match event {
                    ConnectionEvent::Request { info, data } if port.endpoints.listens_on(fid) => {
                        // SAFETY: it is that listener's request.
                        unsafe { port.answer(&self.domain, info, data) }
                    }
                    ConnectionEvent::Request { .. } => {}
                    ConnectionEvent::Connected => port.note(fid, Ok(())),
                    ConnectionEvent::Ended(code) => port.note(fid, Err(code)),
                }
            }
            if let (ConnectionEvent::Request { info, .. }, Ok(library)) = (event, Library::get()) {
                // SAFETY: this is its last use.
                unsafe { library.free(info) };
            }
        }
    }

    #[cold]
    fn close_link(&mut self, role: Role, remote: u64, code: i32) -> Result<()> {
        self.port(role).into_iter().for_each(|port| port.forget(remote));
        // Without connections, the provider still has the link's operations.
        if self.info().is_connected {
            self.close_connections(role, Some(remote))?;
            let cancelled: Vec<_> =
                self.port(role).into_iter().flat_map(|port| port.cancel(Some(remote), code)).collect();
            self.events.extend(cancelled);
        }
        self.events.push_back(Event::Lost(remote, code));
        Ok(())
    }

    pub(super) fn close_connections(&mut self, role: Role, remote: Option<u64>) -> Result<()> {
        let port = if let Role::Messages = role { Some(&mut self.messages) } else { self.writes.as_mut() };
        let connections = port.map(|port| port.endpoints.take_connections(&self.domain, remote));
        self.drain()?;
        // tcp (2.6) would keep their events, which a new endpoint at the same address would take for its own.
        self.poll_connections();
        drop(connections);
        self.drain()
    }

    /// The descriptors through which the provider signals, if it has any.
    pub fn descriptors(&self) -> Option<[RawFd; 2]> {
        self.domain.descriptors()
    }

    /// Arms the descriptors. It returns false if a poll is needed first.
    pub fn try_wait(&mut self) -> bool {
        let has_broken = |role| self.port(role).is_some_and(|port| !port.broken.is_empty());
        ![Role::Messages, Role::Writes].into_iter().any(has_broken)
            && self.unposted.is_empty()
            && self.events.is_empty()
            && self.domain.try_wait()
    }
}
