//! The core's one sort. Each other element type would add 3 to 5 kB of code.

/// The pairs in ascending order. The second of each is usually a rank or an index.
pub(crate) fn sorted(pairs: impl Iterator<Item = (u128, usize)>) -> Vec<(u128, usize)> {
    let mut pairs: Vec<_> = pairs.collect();
    pairs.sort_unstable();
    pairs
}
