//! The members that sleep until a session has news for them.

use std::sync::Arc;

use crate::mailbox::Mailbox;

#[derive(Default)]
pub(super) struct Sleepers(Vec<Sleeper>);

struct Sleeper {
    member: Arc<Mailbox>,
    /// It waits for a message for which it has posted no receive.
    is_probing: bool,
}

impl Sleepers {
    pub fn count(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub fn any_probes(&self) -> bool {
        self.0.iter().any(|sleeper| sleeper.is_probing)
    }

    pub fn add(&mut self, member: &Arc<Mailbox>, is_probing: bool) {
        match self.0.iter_mut().find(|sleeper| Arc::ptr_eq(&sleeper.member, member)) {
            Some(sleeper) => sleeper.is_probing |= is_probing,
            None => self.0.push(Sleeper { member: Arc::clone(member), is_probing }),
        }
    }

    /// Returns whether the member was asleep.
    #[inline]
    pub fn remove(&mut self, member: &Arc<Mailbox>) -> bool {
        let index = self.0.iter().position(|sleeper| Arc::ptr_eq(&sleeper.member, member));
        index.map(|index| self.0.swap_remove(index)).is_some()
    }

    #[inline]
    pub fn wake(&mut self, member: &Arc<Mailbox>) {
        if self.remove(member) {
            member.wake();
        }
    }

    pub fn wake_all(&mut self) {
        self.0.drain(..).for_each(|sleeper| sleeper.member.wake());
    }
}
