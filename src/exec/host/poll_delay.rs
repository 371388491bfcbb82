//! How long to delay the first poll of peers' flags.
//!
//! A poll takes the flag's cache line from its writer, which must then fetch it back, past all its other readers.
//! So ranks that arrive nearly together finish sooner if none polls too early. A rank learns the delay from
//! its own waits: one that is mostly last, or mostly far ahead, has none.

use std::hint;

/// A delay is counted in these fractions of a spin.
const GRAIN: u32 = 16;

/// A poll that is too early costs about as much as eight waits that were longer than they had to be.
const RISE: u32 = 8;

/// It is also below a wait's eager polls, so a wait that outlasts those counts as long.
const MAX_SPINS: usize = 48;

pub(crate) struct PollDelay {
    delay: u32,
    /// Ranks that leave a collective together are at most this many spins apart.
    reach: u32,
}

impl PollDelay {
    pub fn new(ranks: usize) -> Self {
        Self { delay: 0, reach: (3 + ranks * 3 / 2).min(MAX_SPINS) as u32 }
    }

    #[inline(always)]
    fn spins(&self) -> u32 {
        self.delay / GRAIN
    }

    #[inline(always)]
    pub fn wait(&self) {
        (0..self.spins()).for_each(|_| hint::spin_loop());
    }

    /// Takes note of a wait in which so many polls were in vain.
    #[inline(always)]
    pub fn learn(&mut self, misses: u32) {
        self.delay = match misses {
            0 => self.delay.saturating_sub(1),
            _ if self.spins() + misses <= self.reach => self.delay + RISE,
            _ => self.delay - self.delay.div_ceil(4),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The delay after many waits for a peer that is `lag` spins behind.
    fn settle(poll_delay: &mut PollDelay, lag: u32) -> u32 {
        (0..1000).for_each(|_| poll_delay.learn(lag.saturating_sub(poll_delay.spins())));
        poll_delay.spins()
    }

    #[test]
    fn a_rank_waits_only_for_peers_that_are_just_behind() {
        let poll_delay = &mut PollDelay::new(8);
        for (lag, delays) in [(10, 9..=10), (0, 0..=0), (15, 14..=15), (3, 2..=3), (16, 0..=0), (500, 0..=0)]
        {
            assert!(delays.contains(&settle(poll_delay, lag)), "lag {lag}");
        }
    }
}
