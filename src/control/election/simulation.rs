//! Runs real elections in simulated time, with faults drawn from a seed. `TEST_ELECTIONS` sets how many.
//!
//! A rank's news reaches each listener after a delay of its own, or not at all. Ranks come late, stop, die
//! and give up at any step, and the network divides and heals.

use std::time::Duration;

use fastrand::Rng;
use oxccl_backend::{ErrorKind, Result};

use super::{Election, Liveness, Plan, Stage, Vote};

const TICK: Duration = Duration::from_millis(5);
const PATIENCE: u32 = 24;

/// No fault begins after this tick, and none lasts beyond twice it.
const STORM: u32 = 8 * PATIENCE;
const LIMIT: u32 = 50 * PATIENCE;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Weather {
    /// Ranks die, and nothing else.
    Deaths,
    /// Also, a minority of the rest is stopped throughout.
    Sleepers,
    Anything,
    /// Whoever has voted for a plan tends to die or vanish, just as those who know nothing come back.
    Spite,
}

#[derive(Default)]
struct Rank {
    /// Each notice, and the tick in which it was posted.
    posted: Vec<(u32, Vec<u8>)>,
    runs_from: u32,
    died_at: Option<u32>,
    side: bool,
    /// The plans whose start-up it has begun, and those whose start-up has succeeded here.
    begun: Vec<u64>,
    formed: Vec<u64>,
    outcome: Option<Result<Plan>>,
}

struct World {
    rng: Rng,
    weather: Weather,
    /// All that a rank has posted can be read after its death. Else only that it never posted.
    is_one_host: bool,
    now: u32,
    ranks: Vec<Rank>,
    elections: Vec<Election>,
    /// For each listener and speaker, how many ticks the one is behind the other.
    lags: Vec<Vec<u32>>,
}

impl World {
    fn new(seed: u64, weather: Weather) -> Self {
        let mut rng = Rng::with_seed(seed);
        let size = rng.usize(1..=7);
        let latest = if weather == Weather::Anything { rng.u32(1..3 * PATIENCE) } else { PATIENCE / 4 };
        let mut ranks: Vec<_> =
            (0..size).map(|_| Rank { runs_from: rng.u32(1..=latest), ..Rank::default() }).collect();
        for _ in 0..rng.usize(..size.div_ceil(if weather == Weather::Spite { 5 } else { 2 })) {
            ranks[rng.usize(..size)].died_at = Some(0);
        }
        if matches!(weather, Weather::Sleepers | Weather::Spite) {
            let mut living: Vec<_> = ranks.iter_mut().filter(|rank| rank.died_at.is_none()).collect();
            let minority = (living.len() - 1) / 2;
            rng.shuffle(&mut living);
            living[..minority].iter_mut().for_each(|rank| rank.runs_from = LIMIT / 2);
        }
        let elections = (0..size).map(|rank| Election::new(rank, size, TICK * PATIENCE)).collect();
        Self {
            is_one_host: rng.bool(),
            rng,
            weather,
            now: 0,
            ranks,
            elections,
            lags: vec![vec![1; size]; size],
        }
    }

    /// Says whether every living rank has come to an end.
    fn run(&mut self) -> bool {
        let rarity = self.rng.u32(4..60);
        for now in 1..LIMIT {
            self.now = now;
            if now < STORM && self.rng.u32(..rarity) == 0 {
                self.strike(None);
            } else if now == 2 * STORM {
                self.ranks.iter_mut().for_each(|rank| rank.side = false);
                self.lags.iter_mut().for_each(|lags| lags.fill(1));
            }
            for rank in 0..self.ranks.len() {
                let Rank { runs_from, died_at, ref outcome, .. } = self.ranks[rank];
                if runs_from <= now && died_at.is_none() && outcome.is_none() && self.rng.u32(..8) != 0 {
                    self.step(rank);
                }
            }
            self.assert_agreement();
            if self.living().all(|(_, rank)| rank.outcome.is_some()) {
                return true;
            }
        }
        false
    }

    fn strike(&mut self, victim: Option<usize>) {
        let (rng, size) = (&mut self.rng, self.ranks.len());
        let victim = victim.unwrap_or_else(|| rng.usize(..size));
        match (self.weather, rng.u32(..7)) {
            (Weather::Sleepers | Weather::Spite, _) => {}
            (Weather::Deaths, _) | (_, 0 | 1) => _ = self.ranks[victim].died_at.get_or_insert(self.now),
            (_, 2) => self.ranks[victim].runs_from = self.now + rng.u32(..STORM),
            (_, 3 | 4) => self.ranks.iter_mut().for_each(|rank| rank.side = rng.bool()),
            (_, 5) => self.lags.iter_mut().for_each(|lags| lags[victim] = rng.u32(1..2 * PATIENCE)),
            _ => self.lags[victim].fill_with(|| rng.u32(1..2 * PATIENCE)),
        }
    }

    fn hide_the_voters(&mut self) {
        let (rng, deadliness) = (&mut self.rng, self.now % 4);
        for (rank, election) in self.ranks.iter_mut().zip(&self.elections) {
            (rank.side, rank.runs_from) = (false, self.now);
            if election.own.stage != Stage::Accepted || rng.u32(..8) == 0 {
                continue;
            }
            if rng.u32(..4) < deadliness {
                rank.died_at.get_or_insert(self.now);
            } else {
                (rank.side, rank.runs_from) = (true, self.now + rng.u32(..4 * PATIENCE));
            }
        }
    }

    fn step(&mut self, own: usize) {
        (0..self.ranks.len()).filter(|&other| other != own).for_each(|other| self.deliver(other, own));
        let gives_up = self.weather == Weather::Anything && self.rng.u32(..1000) == 0;
        let election = &mut self.elections[own];
        let outcome = match gives_up {
            true => Some(Err(oxccl_backend::error!(Aborted, "it gave up"))),
            false => election.step(TICK, &mut || Ok(Vec::new())).transpose(),
        };
        if outcome.is_some() {
            election.withdraw();
        }
        let was = election.published.clone();
        let news = election.news();
        // Faults are worth most just after a rank has done something.
        let has_acted = news.is_some_and(|news| Vote { serial: was.serial, ..news.clone() } != was);
        self.ranks[own].posted.extend(news.map(|news| (self.now, news.encode())));
        self.ranks[own].outcome = outcome;
        self.form(own);
        if has_acted && self.now < STORM && self.rng.u32(..12) == 0 {
            self.strike(Some(own));
        }
        let has_voted = has_acted && self.elections[own].own.stage == Stage::Accepted;
        let odds = if self.ranks[own].outcome.is_some() { 2 } else { 5 };
        if self.weather == Weather::Spite && has_voted && self.now < STORM && self.rng.u32(..odds) == 0 {
            self.hide_the_voters();
        }
    }

    fn deliver(&mut self, from: usize, to: usize) {
        let (speaker, size) = (&self.ranks[from], self.ranks.len());
        let is_sought = self.elections[to].listens_to(from);
        let is_linked = is_sought || self.elections[from].listens_to(to) || from.abs_diff(to) == 1;
        let is_in_reach = self.is_one_host || is_linked && speaker.side == self.ranks[to].side;
        if !is_in_reach {
            return;
        }
        let then = self.now.saturating_sub(self.lags[to][from]);
        let has_gone = speaker.died_at.is_some_and(|at| at <= then) && (self.is_one_host || is_sought);
        // Across hosts, what a dead rank had not delivered comes late, or never.
        if (self.is_one_host || speaker.died_at.is_none() || self.rng.u32(..8) == 0)
            && let Some((_, notice)) = speaker.posted.iter().rfind(|&&(at, _)| at <= then)
        {
            self.elections[to].hear(from, Vote::decode(notice, size).unwrap());
        }
        if has_gone {
            // How its links have ended is settled when it dies.
            let liveness = match (speaker.died_at.unwrap() as usize + from) % 3 {
                _ if self.is_one_host || speaker.posted.is_empty() => Liveness::GoneAndHeard,
                0 if !matches!(speaker.outcome, Some(Ok(_))) => Liveness::GoneInOrder,
                1 => Liveness::GoneAndReset,
                _ => Liveness::Gone,
            };
            self.elections[to].learn(from, liveness);
        }
    }

    /// A start-up succeeds only if all members have begun it, and may fail on some ranks and not others.
    fn form(&mut self, own: usize) {
        let Some(plan) = self.elections[own].forming().cloned() else { return };
        self.ranks[own].begun.push(plan.origin);
        let members = || plan.members().into_iter().map(|member| &self.ranks[member]);
        let is_damaged = members().any(|rank| rank.died_at.is_some() || rank.side != self.ranks[own].side);
        if is_damaged && self.rng.u32(..4) == 0 {
            self.elections[own].report(false);
        } else if members().all(|rank| rank.begun.contains(&plan.origin)) && self.rng.bool() {
            self.ranks[own].formed.push(plan.origin);
            self.elections[own].report(true);
        }
    }

    fn living(&self) -> impl Iterator<Item = (usize, &Rank)> {
        self.ranks.iter().enumerate().filter(|(_, rank)| rank.died_at.is_none())
    }

    /// The living ranks that have a new communicator, and its plan.
    fn winners(&self) -> Vec<(usize, &Plan)> {
        let plans =
            self.living().filter_map(|(index, rank)| Some((index, rank.outcome.as_ref()?.as_ref().ok()?)));
        plans.filter(|(index, plan)| plan.includes(*index)).collect()
    }

    fn assert_agreement(&self) {
        // One that has died since may have done the job's work first.
        let plans = self.ranks.iter().enumerate().filter_map(|(index, rank)| {
            rank.outcome.as_ref()?.as_ref().ok().filter(|plan| plan.includes(index))
        });
        let plans: Vec<_> = plans.collect();
        for &plan in &plans {
            assert_eq!(plan, plans[0], "two ranks have had different communicators");
            assert!(plan.members().iter().all(|&member| self.ranks[member].formed.contains(&plan.origin)));
        }
    }
}

/// Names the seed of a run that fails.
struct Seed(u64);

impl Drop for Seed {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("the seed was {}", self.0);
        }
    }
}

fn simulate(weather: Weather, usual_count: u64, mut judge: impl FnMut(&World)) {
    let count = std::env::var("TEST_ELECTIONS").map_or(usual_count, |count| count.parse().unwrap());
    for seed in (0..count).map(Seed) {
        let mut world = World::new(seed.0, weather);
        assert!(world.run(), "the election never ended");
        judge(&world);
    }
}

#[test]
fn all_who_live_get_one_communicator_unless_half_have_died_unheard() {
    simulate(Weather::Deaths, 3000, |world| {
        let unheard = world.ranks.iter().filter(|rank| rank.died_at.is_some() && !rank.posted.is_empty());
        if world.is_one_host || unheard.count() < world.living().count() {
            assert_eq!(world.winners().len(), world.living().count());
        }
    });
}

#[test]
fn a_majority_goes_on_and_sleepers_are_left_out() {
    simulate(Weather::Sleepers, 1000, |world| {
        for (index, rank) in world.living() {
            let plan = rank.outcome.clone().unwrap().unwrap();
            assert_eq!(plan.includes(index), rank.runs_from < STORM);
            assert!(plan.members().iter().all(|&member| world.ranks[member].died_at.is_none()));
        }
    });
}

#[test]
fn no_two_ranks_ever_have_different_communicators() {
    assert_safe(Weather::Anything, 3000);
}

#[test]
fn no_two_differ_even_if_the_voters_vanish() {
    assert_safe(Weather::Spite, 6000);
}

/// The world checks the agreement, at every tick. This checks that it was put to the test.
fn assert_safe(weather: Weather, count: u64) {
    let (mut decided, mut refused, mut contested) = (0, 0, 0);
    simulate(weather, count, |world| {
        let has_no_quorum =
            |rank: &Rank| matches!(&rank.outcome, Some(Err(e)) if e.kind() == ErrorKind::NoQuorum);
        refused += usize::from(world.ranks.iter().any(has_no_quorum));
        if let Some(&(rank, plan)) = world.winners().first() {
            decided += 1;
            contested += usize::from(world.elections[rank].own.since != plan.origin);
        }
    });
    println!("{decided} decided, {contested} of them by a later leader; {refused} without a quorum");
    assert!(decided > 0 && refused > 0 && contested > 0, "the faults are too mild or too harsh");
}
