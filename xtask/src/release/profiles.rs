//! What each profile holds, and the budgets. A budget is the most bytes that a stripped library may have.

pub const OLDEST_GLIBC: &str = "2.28";

pub const PROFILES: [Profile; 4] = [
    Profile { name: "full", features: DEFAULT, budget: 2_140_000 },
    Profile { name: "intel", features: "level-zero,ofi,trace", budget: 1_800_000 },
    Profile { name: "cpu", features: "cpu-only,ofi,trace", budget: 1_550_000 },
    Profile { name: "minimal", features: "cpu-only,one-host", budget: 1_060_000 },
];

/// The libraries for NCCL's users come with `full`.
pub const NCCL_BUDGET: u64 = 1_930_000;
pub const NCCL_NET_BUDGET: u64 = 298_000;
/// For the compressed file.
pub const WHEEL_BUDGET: u64 = 4_600_000;

const DEFAULT: &str = "default";

pub struct Profile {
    pub name: &'static str,
    /// All those of the library and the command, as Cargo's `--features` takes them.
    pub features: &'static str,
    pub budget: u64,
}

impl Profile {
    pub fn is_full(&self) -> bool {
        self.features == DEFAULT
    }
}
