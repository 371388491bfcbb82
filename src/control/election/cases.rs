//! Orders of events that are too rare to leave to the simulation.

use std::time::Duration;

use oxccl_backend::{ErrorKind, Result};

use super::{Election, Liveness, Plan, Stage, Vote};

const TICK: Duration = Duration::from_millis(10);

struct Ranks {
    elections: Vec<Election>,
    outcomes: Vec<Option<Result<Plan>>>,
    can_form: bool,
}

impl Ranks {
    fn new(size: usize) -> Self {
        let elections = (0..size).map(|rank| Election::new(rank, size, 20 * TICK)).collect();
        Self { elections, outcomes: vec![None; size], can_form: true }
    }

    /// Runs `group`, whose ranks hear only each other, until `is_enough` or until all have ended.
    fn run_until(&mut self, group: &[usize], is_enough: impl Fn(&Self) -> bool) {
        for &rank in group.iter().cycle().take(1000) {
            if self.outcomes[rank].is_none() && !is_enough(self) {
                let election = &mut self.elections[rank];
                self.outcomes[rank] = election.step(TICK, &mut || Ok(Vec::new())).transpose();
                let news = election.news().cloned();
                if election.forming().is_some() {
                    election.report(self.can_form);
                }
                news.iter().for_each(|news| self.tell(group, rank, news));
            }
        }
    }

    /// The members that each rank of `group` ends up with.
    fn run(&mut self, group: &[usize]) -> Vec<Result<Vec<usize>, ErrorKind>> {
        self.run_until(group, |_| false);
        let outcome = |&rank: &usize| self.outcomes[rank].clone().expect("it has ended");
        group.iter().map(outcome).map(|end| end.map(|plan| plan.members()).map_err(|e| e.kind())).collect()
    }

    fn tell(&mut self, listeners: &[usize], speaker: usize, vote: &Vote) {
        listeners.iter().for_each(|&rank| self.elections[rank].hear(speaker, vote.clone()));
    }

    fn bury(&mut self, dead: &[usize], liveness: Liveness) {
        dead.iter().for_each(|&rank| self.elections.iter_mut().for_each(|e| e.learn(rank, liveness)));
    }
}

#[test]
fn the_dead_are_not_struck_off_if_they_may_have_voted_with_the_silent() {
    let mut ranks = Ranks::new(5);
    assert_eq!(ranks.run(&[0, 1, 2]), vec![Ok(vec![0, 1, 2]); 3]);
    ranks.bury(&[0, 1], Liveness::Gone);
    assert_eq!(ranks.run(&[3, 4]), vec![Err(ErrorKind::NoQuorum); 2]);

    let mut ranks = Ranks::new(5);
    ranks.bury(&[0, 1], Liveness::GoneAndHeard);
    assert_eq!(ranks.run(&[3, 4]), vec![Ok(vec![3, 4]); 2]);
}

#[test]
fn ranks_that_come_after_the_others_have_finished_and_exited_are_refused() {
    for liveness in [Liveness::Gone, Liveness::GoneAndReset] {
        let mut ranks = Ranks::new(5);
        assert_eq!(ranks.run(&[0, 1, 2]), vec![Ok(vec![0, 1, 2]); 3]);
        ranks.bury(&[0, 1, 2], liveness);
        assert_eq!(ranks.run(&[3, 4]), vec![Err(ErrorKind::NoQuorum); 2]);
    }
}

#[test]
fn one_rank_outlives_others_that_were_heard_to_their_ends() {
    let mut ranks = Ranks::new(4);
    ranks.bury(&[0, 1, 2], Liveness::GoneInOrder);
    assert_eq!(ranks.run(&[3]), [Ok(vec![3])]);
}

/// A firewall that rejects calls between two halves makes each look dead to the other.
#[test]
fn half_go_on_only_if_a_kernel_has_ended_a_link_of_the_other_half() {
    for (liveness, outcome) in
        [(Liveness::Gone, Err(ErrorKind::NoQuorum)), (Liveness::GoneAndReset, Ok(vec![1]))]
    {
        let mut ranks = Ranks::new(2);
        ranks.bury(&[0], liveness);
        assert_eq!(ranks.run(&[1]), [outcome]);
    }
}

#[test]
fn a_decision_that_arrives_from_the_grave_does_not_undo_a_later_one() {
    let mut ranks = Ranks::new(5);
    let all = [0, 1, 2, 3, 4];
    ranks.run_until(&all, |ranks| ranks.elections[0].own.stage == Stage::Accepted);
    assert_eq!(ranks.run(&[0, 1, 2]), vec![Ok(all.into()); 3]);
    // Ranks 3 and 4 never heard that rank 0 had accepted.
    for rank in [3, 4] {
        ranks.elections[rank].peers[0].vote.stage = Stage::Formed;
    }
    ranks.bury(&[0, 1, 2], Liveness::GoneInOrder);
    ranks.run_until(&[3, 4], |ranks| ranks.outcomes[3].is_some());
    let last_word = ranks.elections[0].own.clone();
    ranks.tell(&[4], 0, &last_word);
    assert_eq!(ranks.run(&[3, 4]), vec![Ok(vec![3, 4]); 2]);
}

#[test]
fn a_majority_that_comes_after_a_minority_has_given_up_goes_on() {
    let mut ranks = Ranks::new(5);
    assert_eq!(ranks.run(&[0, 1]), vec![Err(ErrorKind::NoQuorum); 2]);
    let last_word = ranks.elections[0].own.clone();
    ranks.tell(&[2, 3, 4], 0, &last_word);
    assert_eq!(ranks.run(&[2, 3, 4]), vec![Ok(vec![2, 3, 4]); 3]);
}

#[test]
fn ranks_that_cannot_start_up_all_give_up() {
    let mut ranks = Ranks { can_form: false, ..Ranks::new(3) };
    assert_eq!(ranks.run(&[0, 1, 2]), vec![Err(ErrorKind::System); 3]);
}
