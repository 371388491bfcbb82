//! An actor's flags, with what each tells of the past.

use super::order::Clock;

#[derive(Default)]
pub struct Flags {
    /// By the channel's number for the message.
    signals: Vec<Option<Clock>>,
    /// Every value that the release counter has had.
    releases: Vec<(u64, Clock)>,
}

impl Flags {
    pub fn signal(&mut self, message: u64, clock: &mut Clock) {
        self.signals.resize(self.signals.len().max(message as usize + 1), None);
        self.signals[message as usize].get_or_insert(clock.release());
    }

    pub fn signalled(&self, message: u64) -> Option<&Clock> {
        self.signals.get(message as usize)?.as_ref()
    }

    pub fn release(&mut self, count: u64, clock: &mut Clock) {
        self.releases.push((count, clock.release()));
    }

    pub fn released(&self) -> u64 {
        self.releases.last().map_or(0, |&(count, _)| count)
    }

    /// The first release that gives `credit`. A waiter may see a later one, but cannot count on it.
    pub fn granted(&self, credit: u64) -> Option<&Clock> {
        let first = self.releases.partition_point(|&(count, _)| count < credit);
        self.releases.get(first).map(|(_, clock)| clock)
    }
}
