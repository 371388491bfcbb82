//! The rings that a queue reads and writes.

use std::ops::Range;

use crate::config::backends::shm::Segment;

use crate::plan::call::Channel;

impl Channel {
    #[inline(always)]
    pub fn pair_index(self) -> Option<usize> {
        self.index().checked_sub(1)
    }

    /// The ranks on this channel.
    #[inline(always)]
    pub fn ranks(self, segment: &Segment) -> Range<usize> {
        match self {
            Self::Collective => 0..segment.ranks(),
            Self::To(peer) | Self::From(peer) => peer..peer + 1,
        }
    }

    /// Those of `ranks` to wait for. Only on a channel of sends can a rank wait for itself.
    #[inline(always)]
    pub fn peers(self, segment: &Segment, ranks: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let own = if self == Self::Collective { segment.rank() } else { usize::MAX };
        ranks.filter(move |&rank| rank != own)
    }
}
