//! Who holds a call up, in words: the ranks that have not come, and the ends of their chains of waits.

use super::peer_status::{Blame, PeerStatus, Silence};
use crate::config::format::list;

/// A chain that is longer is cut short.
const MAX_LINKS: usize = 300;

/// One rank's look at its wait.
pub(super) struct Diagnosis<'a> {
    pub rank: usize,
    /// The number of the collective. `None` for a send or a receive.
    pub collective: Option<u64>,
    /// The ranks that may not have come to it.
    pub suspects: &'a [usize],
    pub awaited: Option<usize>,
    pub query: &'a dyn Fn(&[usize]) -> Vec<PeerStatus>,
}

impl Diagnosis<'_> {
    /// What follows "waiting for".
    pub fn conclude(&self) -> String {
        let mut seen = (self.query)(self.suspects);
        let is_absent = |seen: &&PeerStatus| {
            seen.blame == Blame::Stream || self.collective.is_none_or(|number| seen.started < number)
        };
        let mut late: Vec<_> = seen.iter().filter(is_absent).map(|seen| seen.rank).collect();
        if late.is_empty() {
            let Some(awaited) = self.awaited else { return "the network".into() };
            // A rank that is in the same call is only waiting too, unless the wait ends with it.
            let chain = self.chain(awaited, &mut seen);
            let is_to_name = |link: &&PeerStatus| is_absent(link) || link.rank == chain[chain.len() - 1].rank;
            late.extend(chain.iter().find(is_to_name).map(|link| link.rank));
        }
        let seen = std::cell::RefCell::new(seen);
        list(&late, &|rank| self.describe(&self.chain(rank, &mut seen.borrow_mut())))
    }

    /// `first`, the rank that it waits for, and so on, until one waits for no other or for one before.
    fn chain(&self, first: usize, seen: &mut Vec<PeerStatus>) -> Vec<PeerStatus> {
        let (mut chain, mut rank) = (Vec::<PeerStatus>::new(), first);
        loop {
            if seen.iter().all(|known| known.rank != rank) {
                seen.extend((self.query)(&[rank]));
            }
            let link = seen.iter().find(|known| known.rank == rank).cloned().unwrap_or_default();
            let blame = link.blame;
            chain.push(link);
            match blame {
                Blame::Rank(next) if !self.closes(&chain, next) && chain.len() < MAX_LINKS => rank = next,
                _ => return chain,
            }
        }
    }

    fn closes(&self, chain: &[PeerStatus], next: usize) -> bool {
        next == self.rank || chain.iter().any(|link| link.rank == next)
    }

    fn describe(&self, chain: &[PeerStatus]) -> String {
        let (first, last) = (&chain[0], &chain[chain.len() - 1]);
        let mut text = name(first);
        if chain.len() > 1 {
            text += &format!(", which is held up by {}", name(last));
        }
        match last.blame {
            Blame::Rank(next) if self.closes(chain, next) => {
                text + &format!(", which is waiting for rank {next}")
            }
            Blame::Device => text + ", which is waiting for its device",
            Blame::Stream => text + ", which is waiting for earlier work in its stream",
            Blame::Nothing | Blame::Rank(_) => text,
        }
    }
}

fn name(PeerStatus { rank, last_call, silence, .. }: &PeerStatus) -> String {
    let silence = silence.map(|silence| match silence {
        Silence::Stopped => "stopped, not dead",
        Silence::Unreachable => "its host does not answer",
    });
    match (last_call, silence) {
        (None, None) => format!("rank {rank}"),
        (None, Some(silence)) => format!("rank {rank} ({silence})"),
        (Some(call), None) => format!("rank {rank} (last seen in {call})"),
        (Some(call), Some(silence)) => format!("rank {rank} ({silence}; last seen in {call})"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What rank 0 concludes in collective 5, waiting for rank 1, if it can ask only `suspects` at first.
    fn conclude(suspects: &[usize], others: &[(u64, Blame)]) -> String {
        let query = |&rank: &usize| {
            let (started, blame) = others[rank - 1];
            PeerStatus { rank, started, blame, ..PeerStatus::default() }
        };
        let query = &|ranks: &[usize]| ranks.iter().map(query).collect();
        Diagnosis { rank: 0, collective: Some(5), suspects, awaited: Some(1), query }.conclude()
    }

    #[test]
    fn neighbours_that_only_wait_are_passed_over() {
        let chain = [(5, Blame::Rank(2)), (5, Blame::Rank(3)), (4, Blame::Nothing)];
        assert_eq!(conclude(&[1], &chain), "rank 3");
        assert_eq!(conclude(&[1, 2, 3], &chain), "rank 3");
        let chain = [(5, Blame::Rank(2)), (5, Blame::Device)];
        assert_eq!(conclude(&[], &chain), "rank 2, which is waiting for its device");
    }

    #[test]
    fn every_rank_whose_stream_has_not_come_is_named() {
        let late = "which is waiting for earlier work in its stream";
        let others = [(5, Blame::Stream), (4, Blame::Nothing), (5, Blame::Stream)];
        assert_eq!(conclude(&[1, 2, 3], &others), format!("rank 1, {late}, rank 2, rank 3, {late}"));
    }

    #[test]
    fn an_absent_rank_is_named_with_the_end_of_its_chain() {
        let chain = [(4, Blame::Rank(2)), (5, Blame::Rank(3)), (6, Blame::Nothing)];
        assert_eq!(conclude(&[1, 2, 3], &chain), "rank 1, which is held up by rank 3");
    }

    #[test]
    fn a_circle_of_waits_ends() {
        assert_eq!(conclude(&[1], &[(4, Blame::Rank(0))]), "rank 1, which is waiting for rank 0");
        let circle = [(4, Blame::Rank(2)), (5, Blame::Rank(1))];
        assert_eq!(
            conclude(&[1], &circle),
            "rank 1, which is held up by rank 2, which is waiting for rank 1"
        );
    }

    #[test]
    fn a_blame_from_the_network_is_checked() {
        for blame in [Blame::Nothing, Blame::Device, Blame::Stream, Blame::Rank(0), Blame::Rank(3)] {
            assert_eq!(Blame::from_code(blame.code(), 4), blame);
        }
        assert_eq!(
            [Blame::Rank(4).code(), u64::MAX].map(|code| Blame::from_code(code, 4)),
            [Blame::Nothing; 2]
        );
    }
}
