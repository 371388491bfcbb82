//! The log of transfers over the network that take too long.

use std::time::{Duration, Instant};

use oxccl_backend::transport::{Completion, Posted, Transfer};

use crate::config::log::{Level, log};

/// The first transfers with a peer pay for connecting, and for opening the congestion window.
const WARM_UP: u8 = 8;

struct Pending {
    token: u64,
    peer: usize,
    bytes: usize,
    sends: bool,
    posted_at: Instant,
    polls: u64,
    last_gap: Duration,
    longest_gap: Duration,
    total_gap: Duration,
}

pub(crate) struct SlowLinks {
    rank: usize,
    limit: Duration,
    /// By peer, up to the warm-up.
    transfers: Vec<u8>,
    pending: Vec<Pending>,
    last_poll: Instant,
}

impl SlowLinks {
    pub fn new(rank: usize, size: usize, limit: Duration) -> Self {
        Self { rank, limit, transfers: vec![0; size], pending: Vec::new(), last_poll: Instant::now() }
    }

    pub fn is_timing(&self) -> bool {
        !self.pending.is_empty()
    }

    /// Notes an attempt to post a transfer. Its time counts from the first.
    #[cold]
    pub fn post(&mut self, Transfer { token, peer, bytes, .. }: Transfer, sends: bool, posted: &Posted) {
        if self.transfers[peer] < WARM_UP {
            self.transfers[peer] += u8::from(!matches!(posted, Posted::Busy));
        } else if matches!(posted, Posted::Done) {
            self.finish(token, Instant::now());
        } else if self.pending.iter().all(|known| known.token != token) {
            let [last_gap, longest_gap, total_gap] = [Duration::ZERO; 3];
            let posted_at = Instant::now();
            self.pending.push(Pending {
                token,
                peer,
                bytes,
                sends,
                posted_at,
                polls: 0,
                last_gap,
                longest_gap,
                total_gap,
            });
        }
    }

    #[cold]
    pub fn before_poll(&mut self) {
        let now = Instant::now();
        for transfer in &mut self.pending {
            let gap = now - self.last_poll.max(transfer.posted_at);
            (transfer.polls, transfer.last_gap) = (transfer.polls + 1, gap);
            (transfer.longest_gap, transfer.total_gap) =
                (transfer.longest_gap.max(gap), transfer.total_gap + gap);
        }
    }

    #[cold]
    pub fn after_poll(&mut self, finished: &[Completion]) {
        self.last_poll = Instant::now();
        finished.iter().for_each(|completion| self.finish(completion.token, self.last_poll));
    }

    fn finish(&mut self, token: u64, now: Instant) {
        let Some(index) = self.pending.iter().position(|known| known.token == token) else { return };
        let transfer @ Pending { peer, bytes, polls, .. } = self.pending.swap_remove(index);
        let duration = now - transfer.posted_at;
        if duration > self.limit {
            let (what, way) = if transfer.sends { ("send", "to") } else { ("receive", "from") };
            let [duration, last, longest, total] =
                [duration, transfer.last_gap, transfer.longest_gap, transfer.total_gap]
                    .map(|time| time.as_micros() as u64);
            log!(
                Level::Warn,
                "slow link: on rank {}, a {what} of {bytes} bytes {way} rank {peer} took {duration} us; \
                 gaps between polls: last {last} us, longest {longest} us, total {total} us, count {polls}",
                self.rank
            );
        }
    }
}
