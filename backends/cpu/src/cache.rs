//! The size of the processor's caches.

use std::fs;
use std::sync::OnceLock;

/// The bytes in a cache line.
pub const LINE: usize = 64;

/// The bytes in the largest cache of the first CPU, or `None` if the kernel does not say.
pub fn last_level_cache_bytes() -> Option<usize> {
    static BYTES: OnceLock<Option<usize>> = OnceLock::new();
    *BYTES.get_or_init(|| (0..).map_while(cache_bytes).max())
}

// Not `sysconf`, which gives 0 on Arm and, on AMD, can add up caches that no one core can use.
fn cache_bytes(index: u32) -> Option<usize> {
    let size = fs::read_to_string(format!("/sys/devices/system/cpu/cpu0/cache/index{index}/size")).ok()?;
    let kibibytes: usize = size.strip_suffix("K\n")?.parse().ok()?;
    kibibytes.checked_mul(1024)
}
