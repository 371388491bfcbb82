//! All that a rank says in an election. It only ever says the whole of it, so a message that is lost,
//! repeated or late does no harm.

/// A round times the number of ranks, plus a number that tells who leads it. 0 is none.
pub(crate) type Ballot = u64;

/// A communicator that some of the ranks may become.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Plan {
    /// The ballot that first proposed it, which names it.
    pub origin: Ballot,
    /// Every rank that is not a member is known to have gone.
    pub leaves_none_behind: bool,
    /// Where the members meet.
    pub id: Vec<u8>,
    /// A bit for each former rank.
    pub(super) members: Vec<u8>,
}

impl Plan {
    pub fn includes(&self, rank: usize) -> bool {
        self.members.get(rank / 8).is_some_and(|bits| bits >> (rank % 8) & 1 == 1)
    }

    /// In order.
    pub fn members(&self) -> Vec<usize> {
        (0..8 * self.members.len()).filter(|&rank| self.includes(rank)).collect()
    }
}

/// How far a rank has got with its plan.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Stage {
    #[default]
    Blank,
    Forming,
    Failed,
    Formed,
    /// Every member has formed it, and this rank has voted for it.
    Accepted,
}

/// Whether a rank still takes part. After that, its vote never changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Ending {
    #[default]
    NotYet,
    /// Its plan has won.
    Decided,
    /// For a reason of its own.
    Withdrew,
    /// As the leader, it has found too few ranks.
    NoQuorum,
    /// As the leader, it has found that the members cannot start up.
    CannotForm,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Vote {
    /// Counts what this rank has said, which also shows that it runs.
    pub(super) serial: u64,
    /// It takes no part in any lower ballot.
    pub(super) promised: Ballot,
    pub(super) stage: Stage,
    /// The ballot in which it reached that stage.
    pub(super) since: Ballot,
    pub(super) ending: Ending,
    pub(super) plan: Plan,
}

impl Vote {
    pub(super) fn is_at(&self, stage: Stage, ballot: Ballot) -> bool {
        self.stage == stage && self.since == ballot
    }

    pub fn is_decided(&self) -> bool {
        self.ending == Ending::Decided
    }

    pub fn encode(&self) -> Vec<u8> {
        let Plan { origin, leaves_none_behind, id, members } = &self.plan;
        let numbers = [self.serial, self.promised, self.since, *origin];
        let codes = [self.stage as u8, self.ending as u8, u8::from(*leaves_none_behind), id.len() as u8];
        [bytemuck::bytes_of(&numbers), &codes, id, members].concat()
    }

    /// `None` unless it is a vote among `size` ranks.
    pub fn decode(bytes: &[u8], size: usize) -> Option<Self> {
        use Ending::*;
        use Stage::*;
        let (numbers, rest) = bytes.split_first_chunk::<32>()?;
        let [serial, promised, since, origin]: [u64; 4] = bytemuck::cast(*numbers);
        let (&[stage, ending, is_whole @ (0 | 1), id_bytes], rest) = rest.split_first_chunk()? else {
            return None;
        };
        let (id, members) = rest.split_at_checked(id_bytes.into())?;
        let has_spare_bits = members.get(size / 8).is_some_and(|last| last >> (size % 8) != 0);
        if members.len() > size.div_ceil(8) || has_spare_bits {
            return None;
        }
        Some(Self {
            serial,
            promised,
            stage: *[Blank, Forming, Failed, Formed, Accepted].get(usize::from(stage))?,
            since,
            ending: *[NotYet, Decided, Withdrew, NoQuorum, CannotForm].get(usize::from(ending))?,
            plan: Plan { origin, leaves_none_behind: is_whole == 1, id: id.into(), members: members.into() },
        })
    }
}
