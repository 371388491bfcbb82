//! The baseline of AArch64.

use std::arch::aarch64::uint8x16_t;
use std::arch::asm;

pub type Vector = uint8x16_t;

/// A plain store: Arm cores notice a run of whole lines, and stream it by themselves.
#[inline(always)]
pub unsafe fn stream(destination: *mut u8, vector: Vector) {
    // SAFETY: the caller vouches for the range and its alignment.
    unsafe { destination.cast::<Vector>().write(vector) }
}

/// Plain stores need no fence of their own.
#[inline(always)]
pub fn finish_streaming() {}

/// Starts to fetch a cache line.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe { asm!("prfm pldl1strm, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) };
}

/// Starts to take a cache line from the cores that share it.
#[inline(always)]
pub fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch never faults.
    unsafe { asm!("prfm pstl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) };
}

#[inline(always)]
pub fn widen_f16(elements: Vector) -> [Vector; 2] {
    let (low, high);
    // SAFETY: these only convert between registers.
    unsafe {
        asm!(
            "fcvtl {low:v}.4s, {elements:v}.4h",
            "fcvtl2 {high:v}.4s, {elements:v}.8h",
            elements = in(vreg) elements,
            low = out(vreg) low,
            high = lateout(vreg) high,
            options(pure, nomem, nostack),
        );
    }
    [low, high]
}

#[inline(always)]
pub fn narrow_f16(low: Vector, high: Vector) -> Vector {
    let elements;
    // SAFETY: these only convert between registers.
    unsafe {
        asm!(
            "fcvtn {elements:v}.4h, {low:v}.4s",
            "fcvtn2 {elements:v}.8h, {high:v}.4s",
            low = in(vreg) low,
            high = in(vreg) high,
            elements = out(vreg) elements,
            options(pure, nomem, nostack),
        );
    }
    elements
}
