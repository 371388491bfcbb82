//! The sizes of the processor's caches, which decide how data is moved.

use std::fs;
use std::sync::OnceLock;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// A larger cache is shared with many cores or other tenants, and little faster than memory.
const USEFUL_CACHE: usize = 32 << 20;

/// The bytes in the two largest caches of a core.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caches {
    /// The largest private cache, usually L2.
    pub own: usize,
    /// The last-level cache.
    pub last: usize,
}

impl Caches {
    /// The caches of the first CPU, or modest sizes if the kernel does not report them.
    pub fn detect() -> Self {
        static FOUND: OnceLock<Caches> = OnceLock::new();
        *FOUND.get_or_init(|| {
            let sizes = || (0..).map_while(cache_bytes);
            let last = sizes().max().unwrap_or(USEFUL_CACHE);
            Self { own: sizes().filter(|&bytes| bytes < last).max().unwrap_or(last.min(512 << 10)), last }
        })
    }

    /// Whether the last-level cache is spread over a large chip, as on recent Xeons. A read that misses L2 is
    /// slow on such a chip, so a core's bandwidth depends on how many misses it has in flight.
    #[inline]
    pub fn are_far(self) -> bool {
        self.last > USEFUL_CACHE && self.own > 1 << 20
    }

    /// How many bytes each of `ranks` can touch before its first bytes are evicted from fast cache.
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
