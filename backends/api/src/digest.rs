//! The hash by which ranks compare their calls.

/// One-to-one in each argument, so digests that differ in one value never meet again.
#[inline(always)]
pub const fn mix(digest: u64, value: u64) -> u64 {
    let product = (digest ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}
