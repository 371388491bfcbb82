//! The cases worth checking. Sizes come from the plans themselves, so they follow any tuning.

use fastrand::Rng;
use oxccl_backend::DataType;
use oxccl_backend::ring::{Capacity, Tier};

use super::case::{Case, Counts, Placement};
use super::script::preview;
use crate::plan::host::{ALGORITHMS, HostPlan};
use crate::plan::{Kind, Plan};

/// The smallest slot, one that nothing divides evenly, and the largest.
pub const SLOTS: [usize; 3] = [Capacity::MIN_SLOT, 100_000, Capacity::MAX_SLOT];

/// Enough rounds for a call to reuse its own slots.
pub const LONG: usize = Tier::Slot.depth() as usize + 2;

/// More elements than any plan takes in few rounds.
const MAX_COUNT: usize = 1 << 36;

/// Which ranks do something.
#[derive(Clone, Copy)]
pub enum Ranks {
    None,
    All,
    Some,
}

impl Ranks {
    pub const EACH: [Self; 3] = [Self::None, Self::All, Self::Some];

    pub fn pick(self, size: usize, rng: &mut Rng) -> Vec<bool> {
        let chosen = match self {
            Self::None => 0,
            Self::Some if size > 1 => rng.usize(1..size),
            _ => size,
        };
        let mut picks: Vec<_> = (0..size).map(|rank| rank < chosen).collect();
        rng.shuffle(&mut picks);
        picks
    }
}

/// A plain case for each algorithm and each of `kinds` that it can do.
pub fn subjects(kinds: &[Kind], size: usize, slot: usize, rng: &mut Rng) -> Vec<Case> {
    let mut subjects = Vec::new();
    for (&algorithm, &kind) in ALGORITHMS.iter().flat_map(|a| kinds.iter().map(move |kind| (a, kind))) {
        let data_types = [DataType::ALL[rng.usize(..DataType::ALL.len())], DataType::F32];
        let case = |data_type| Case {
            data_type,
            slot,
            forced: Some(algorithm.name()),
            ..Case::plain(kind, size, 0)
        };
        let is_done_by_it = |case: &Case| {
            (0..=MAX_COUNT.ilog2())
                .any(|power| preview(&case.with_count(1 << power)).algorithm() == algorithm.name())
        };
        subjects.extend(data_types.map(case).into_iter().find(is_done_by_it));
    }
    subjects
}

impl Case {
    pub fn with_count(&self, count: usize) -> Self {
        Self { counts: Counts::Equal(count), ..self.clone() }
    }

    pub fn host_plan(&self) -> HostPlan {
        let Plan::OneHost(plan) = preview(self) else { panic!("the case spans hosts") };
        plan
    }

    /// In rising order: 0, 1, and the counts on both sides of each change of algorithm, layout or number
    /// of rounds, until there are `max_rounds`.
    pub fn borders(&self, max_rounds: usize) -> Vec<usize> {
        let shape = |count| {
            let HostPlan { algorithm, shape } = self.with_count(count).host_plan();
            (shape.rounds, shape.tier, algorithm.name(), shape.fans_out, shape.stride > 2 * shape.piece)
        };
        borders_of(shape, |&(rounds, ..)| rounds < max_rounds)
    }

    pub fn can_be_uneven(&self) -> bool {
        self.kind.deals() || self.kind.collects()
    }

    /// With blocks of up to `count` elements, and these ranks working in place and in windows.
    pub fn vary(&self, count: usize, uneven: bool, in_place: Ranks, in_window: Ranks, rng: &mut Rng) -> Self {
        let placement = |(rank, is_in_place)| match is_in_place {
            false => Placement::Apart,
            true if self.kind == Kind::Broadcast && rank == self.root && count % 2 == 1 => {
                Placement::NoOutput
            }
            true => Placement::InPlace,
        };
        let placements: Vec<_> =
            in_place.pick(self.size, rng).into_iter().enumerate().map(placement).collect();
        let counts = match uneven && self.can_be_uneven() {
            true => Counts::Uneven(self.uneven_counts(count, &placements, rng)),
            false => Counts::Equal(count),
        };
        Self { counts, placements, in_window: in_window.pick(self.size, rng), ..self.clone() }
    }

    fn uneven_counts(&self, longest: usize, placements: &[Placement], rng: &mut Rng) -> Vec<Vec<usize>> {
        let size = self.size;
        let mut drawn: Vec<_> = (0..size * size)
            .map(|_| [0, longest.min(1), longest, rng.usize(..=longest)][rng.usize(..4)])
            .collect();
        drawn[rng.usize(..size)] = longest;
        let must_swap = |a: usize, b: usize| [placements[a], placements[b]].contains(&Placement::InPlace);
        let count = |sender: usize, receiver: usize| match self.kind {
            Kind::AllToAll if must_swap(sender, receiver) => {
                drawn[sender.min(receiver) * size + sender.max(receiver)]
            }
            Kind::AllToAll => drawn[sender * size + receiver],
            kind if kind.deals() => drawn[receiver],
            _ => drawn[sender],
        };
        (0..size).map(|sender| (0..size).map(|receiver| count(sender, receiver)).collect()).collect()
    }
}

/// In rising order: 0, 1, and the counts on both sides of each change of `shape`, while the search `goes_on`.
pub fn borders_of<T: PartialEq>(shape: impl Fn(usize) -> T, goes_on: impl Fn(&T) -> bool) -> Vec<usize> {
    let (mut borders, mut low) = (vec![0, 1], 0);
    while let current = shape(low)
        && goes_on(&current)
        && let Some(mut high) = doublings(low).find(|&count| shape(count) != current)
    {
        while high - low > 1 {
            let middle = low.midpoint(high);
            *(if shape(middle) == current { &mut low } else { &mut high }) = middle;
        }
        borders.extend([low, high]);
        low = high;
    }
    borders.sort_unstable();
    borders.dedup();
    borders
}

pub fn doublings(start: usize) -> impl Iterator<Item = usize> {
    std::iter::successors(Some(2 * start + 1), |count| Some(2 * count))
        .take_while(|&count| count <= MAX_COUNT)
}

/// Every root, border, placement and use of windows of `subject`, even and uneven.
pub fn every_variant(subject: &Case, rng: &mut Rng) -> Vec<Case> {
    let (borders, mut cases) = (subject.borders(LONG), Vec::new());
    for root in 0..if subject.kind.has_root() { subject.size } else { 1 } {
        let subject = Case { root, ..subject.clone() };
        for uneven in [false, true].into_iter().filter(|&uneven| !uneven || subject.can_be_uneven()) {
            for (in_place, in_window) in Ranks::EACH.into_iter().flat_map(|a| Ranks::EACH.map(|b| (a, b))) {
                cases.extend(
                    borders.iter().map(|&count| subject.vary(count, uneven, in_place, in_window, rng)),
                );
            }
        }
    }
    cases
}

/// For each use of windows, `subject` at a small and at a large border, with the rest left to chance.
/// One of the calls is long enough to reuse its slots.
pub fn sample(subject: &Case, rng: &mut Rng) -> Vec<Case> {
    let borders = subject.borders(LONG);
    let (small, large) = borders.split_at(borders.len() / 2);
    let mut large_counts = [large[large.len() - 1], large[rng.usize(..large.len())], large[0]];
    rng.shuffle(&mut large_counts);
    let mut cases = Vec::new();
    for (in_window, large_count) in Ranks::EACH.into_iter().zip(large_counts) {
        for count in [small[rng.usize(..small.len())], large_count] {
            let root = [0, subject.size - 1, rng.usize(..subject.size)][rng.usize(..3)];
            let in_place = Ranks::EACH[rng.usize(..3)];
            cases.push(Case { root, ..subject.clone() }.vary(count, rng.bool(), in_place, in_window, rng));
        }
    }
    cases
}
