//! What the sizes of the processor's caches say about how to move data.

use std::fs;
use std::sync::OnceLock;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// A larger cache is shared with many cores or other tenants, and little faster than memory.
const USEFUL_CACHE: usize = 32 << 20;

/// The bytes in the two largest caches of a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caches {
    /// The largest that it has to itself.
    pub own: usize,
    /// The last before memory.
    pub last: usize,
}

impl Caches {
    /// Those of the first CPU, or modest ones if the kernel does not say.
    pub fn detect() -> Self {
        static FOUND: OnceLock<Caches> = OnceLock::new();
        *FOUND.get_or_init(|| {
            let sizes = || (0..).map_while(cache_bytes);
            let last = sizes().max().unwrap_or(USEFUL_CACHE);
            Self { own: sizes().filter(|&bytes| bytes < last).max().unwrap_or(last.min(512 << 10)), last }
        })
    }

    /// Whether the last cache is spread over a large chip. Such cores have much cache of their own, since all
    /// else is so far away that their speed depends on how many lines they have under way.
    #[inline]
    pub fn are_far(self) -> bool {
        self.last > USEFUL_CACHE && self.own > 1 << 20
    }

    /// How many bytes each of `ranks` can touch before the first of them are no longer near.
    pub fn share(self, ranks: usize) -> usize {
        let share = self.last.min(USEFUL_CACHE) / ranks;
        if self.are_far() { share.min(2 * self.own) } else { share }
    }
}

// Not `sysconf`, which gives 0 on Arm and, on AMD, can add up caches that no one core can use.
fn cache_bytes(index: u32) -> Option<usize> {
    let size = fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size")).ok()?;
    let kibibytes: usize = size.strip_suffix("K\n")?.parse().ok()?;
    kibibytes.checked_mul(1024)
}
