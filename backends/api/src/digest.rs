//! The hash by which ranks compare their calls.

/// Adds `value` to `digest`. It is one-to-one in each argument, so two sequences that differ in exactly one
/// value have different digests.
#[inline(always)]
pub const fn mix(digest: u64, value: u64) -> u64 {
    let product = (digest ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
