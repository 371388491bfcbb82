//! Algorithms for a team of ranks that send and receive.
//!
//! An algorithm does one [`Stage`]: a collective on one chunk, in a few *hops*. It posts the transfers of a hop in one
//! [phase](NetworkAlgorithm::phase), and the next phase starts when they have finished. It knows nothing of hosts,
//! chunks or wider types, which [`compose`](super::compose) adds.
//!
//! Two ranks must post the transfers between them in the same order, and a send may wait for its receive.
//!
//! A phase is called for 0 to `hops` inclusive, and the last posts no transfer. This algorithm broadcasts straight from
//! the root, and `Algorithm::new("star", &star::Star)` in `ALGORITHMS` would add it:
//!
//! ```text
//! impl NetworkAlgorithm for Star {
//!     fn estimate(&self, stage: &Stage) -> Option<Estimate> {
//!         let work = stage.one_way(stage.size - 1, (stage.size - 1) * stage.block);
//!         // One hop, and no scratch memory.
//!         stage.in_hops(1, 0, work).filter(|_| stage.kind == Kind::Broadcast)
//!     }
//!
//!     fn phase(&self, phase: usize, script: &mut Script<'_>) {
//!         let (root, input, output) = (script.root, script.input(0), script.output(0));
//!         if phase == 0 && script.member == root {
//!             for member in (0..script.stage.size).filter(|&member| member != root) {
//!                 script.send(member, input);
//!             }
//!             script.copy(input, output);
//!         } else if phase == 0 {
//!             script.recv(root, output);
//!         }
//!     }
//! }
//! ```
//!
//! Entries with one name are variants of one algorithm. Ranks compare only the first 15 bytes of a name.

mod bruck;
mod butterfly;
mod circulant;
mod direct;
mod doubling;
mod relay;
mod script;
mod tree;

use std::fmt;

use super::{Kind, Link};
use direct::Direct;
use tree::Tree;

pub(super) use script::{Block, Script, View};

/// Between equal costs the earlier wins. Variants of one algorithm have the same name, and stand together.
pub(super) static ALGORITHMS: &[Algorithm] = &[
    Algorithm::new("doubling", &doubling::Doubling),
    Algorithm {
        teams: Teams::Flat,
        applies: |kind| !kind.reduces(),
        ..Algorithm::new("pairwise", &Direct { window: 16 })
    },
    Algorithm {
        teams: Teams::Flat,
        applies: |kind| kind == Kind::AllToAll,
        ..Algorithm::new("pairwise", &Direct { window: 4 })
    },
    Algorithm::new("tree", &Tree::Nomial(2)),
    Algorithm::new("tree", &Tree::Nomial(3)),
    Algorithm::new("tree", &Tree::Nomial(4)),
    Algorithm::new("tree", &Tree::Ary(2)),
    Algorithm::new("ring", &Tree::Ary(1)),
    Algorithm {
        teams: Teams::Flat,
        applies: Kind::reduces,
        ..Algorithm::new("direct", &Direct { window: 16 })
    },
    Algorithm { teams: Teams::Rails, ..Algorithm::new("hierarchical", &Direct { window: 16 }) },
    Algorithm { teams: Teams::NodeAware, ..Algorithm::new("node_aware", &Direct { window: 16 }) },
    Algorithm::new("butterfly", &butterfly::Butterfly),
    Algorithm::new("circulant", &circulant::Circulant),
    Algorithm::new("bruck", &bruck::Bruck),
    Algorithm::new("relay", &relay::Relay),
];

/// Their names, apart from their code, which a build for one host leaves out.
pub(super) static NAMES: [&str; ALGORITHMS.len()] = {
    let (mut names, mut index) = ([""; _], 0);
    while index < ALGORITHMS.len() {
        (names[index], index) = (ALGORITHMS[index].name, index + 1);
    }
    names
};

/// A network algorithm, and the compositions in which it is tried.
pub(crate) struct Algorithm {
    /// The name that `OXCCL_ALGO` takes.
    pub name: &'static str,
    pub(super) network: &'static dyn NetworkAlgorithm,
    pub(super) teams: Teams,
    pub(super) applies: fn(Kind) -> bool,
}

impl Algorithm {
    const fn new(name: &'static str, network: &'static dyn NetworkAlgorithm) -> Self {
        Self { name, network, teams: Teams::FlatOrRails, applies: |_| true }
    }
}

impl fmt::Debug for Algorithm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Which ranks run a network algorithm together.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Teams {
    /// All the ranks of the communicator, wherever they are.
    Flat,
    /// One rank of each host. Several such teams, or *rails*, divide the data.
    Rails,
    FlatOrRails,
    /// Pairs: rank `j` of host `h`, and rank `h` of host `j`.
    NodeAware,
}

pub(super) trait NetworkAlgorithm: Sync {
    /// What the stage takes, or `None` if the algorithm cannot do it.
    fn estimate(&self, stage: &Stage) -> Option<Estimate>;

    /// Writes one phase, from 0 to the number of hops. That last one posts nothing. An output may lie in the input.
    fn phase(&self, phase: usize, script: &mut Script<'_>);

    /// Whether it reduces all the members' blocks in one step, in their order.
    fn reduces_at_once(&self) -> bool {
        false
    }
}

/// A collective among the members of a team, as all ranks know it.
#[derive(Clone, Copy)]
pub(super) struct Stage {
    pub kind: Kind,
    /// The number of members: at least 2.
    pub size: usize,
    /// The longest block that one member sends to another.
    pub block: usize,
    /// In a buffer with a block for each member, the blocks lie end to end and only the last ones are short.
    pub is_packed: bool,
    /// The most members that are on other hosts than some member.
    pub remote: usize,
    /// The most ranks that use a host's link at once, in this team and those beside it.
    pub sharing: usize,
    pub link: Link,
}

impl Stage {
    /// The time to send `messages` that hold `bytes` in all, or to receive them.
    fn one_way(&self, messages: usize, bytes: usize) -> f64 {
        self.link.cpu(messages, bytes) + self.sharing as f64 * self.link.wire(messages, bytes)
    }

    /// The time to do both.
    fn both_ways(&self, messages: usize, bytes: usize) -> f64 {
        self.one_way(messages, bytes) + self.link.cpu(messages, bytes)
    }

    /// The estimate of an algorithm in which a member waits once in each hop. The arguments are its fields.
    fn in_hops(&self, hops: usize, scratch: usize, work: f64) -> Option<Estimate> {
        Some(Estimate { hops, scratch, work, delay: hops as f64 * self.link.latency })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Estimate {
    pub hops: usize,
    /// The bytes of scratch memory that it needs, in proportion to the block. If a message can be longer than a block,
    /// this must be at least twice the longest.
    pub scratch: usize,
    /// For how many nanoseconds the busiest member is busy.
    pub work: f64,
    /// How much longer the stage takes. A pipeline of chunks pays this only once.
    pub delay: f64,
}
