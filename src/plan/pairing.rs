//! Pairs sends with receives as a transport does, for the checker and the simulator.

use std::collections::BTreeMap;

/// Transfers that wait for their other ends. Between two ranks, the oldest pairs first.
pub struct Pairing<T> {
    /// By receiver, then by sender and age: whether it is a send, and the transfer.
    waiting: Vec<BTreeMap<(usize, u64), (bool, T)>>,
    posted: u64,
}

impl<T> Pairing<T> {
    pub fn new(ranks: usize) -> Self {
        Self { waiting: (0..ranks).map(|_| BTreeMap::new()).collect(), posted: 0 }
    }

    /// Returns the send and the receive, if `rank` has now posted the second of them.
    pub fn post(&mut self, rank: usize, peer: usize, sends: bool, transfer: T) -> Option<(T, T)> {
        let (sender, receiver) = if sends { (rank, peer) } else { (peer, rank) };
        let waiting = &mut self.waiting[receiver];
        if let Some((&oldest, &(is_send, _))) = waiting.range((sender, 0)..).next()
            && oldest.0 == sender
            && is_send != sends
        {
            let (_, other) = waiting.remove(&oldest)?;
            return Some(if sends { (transfer, other) } else { (other, transfer) });
        }
        self.posted += 1;
        waiting.insert((sender, self.posted), (sends, transfer));
        None
    }
}
