//! The calling thread's floating-point mode changes no result, and is left as it was.

use std::arch::asm;

use oxccl_backend::Reuse;

use crate::case::{Case, operations};
use crate::compression::{FORMS, average, compress};
use crate::values::Values;

/// Flush to zero, round down, round toward zero, and trap on every exception.
#[cfg(target_arch = "x86_64")]
const MODES: [u64; 4] = [0x9fc0, 0x3f80, 0x7f80, 0];

/// Flush to zero, round down, round toward zero, and the alternative half precision.
#[cfg(target_arch = "aarch64")]
const MODES: [u64; 4] = [1 << 24, 2 << 22, 3 << 22, 1 << 26];

/// Sets the mode, and returns the earlier one. No arithmetic of the caller's may run in an odd mode.
#[cfg(target_arch = "x86_64")]
unsafe fn swap_mode(mode: u64) -> u64 {
    const FLAGS: u64 = 0x3f;
    let mut earlier = 0_u64;
    // SAFETY: this touches only the two variables, and the caller is responsible for the mode.
    unsafe { asm!("stmxcsr [{}]", "ldmxcsr [{}]", in(reg) &raw mut earlier, in(reg) &raw const mode) };
    earlier & !FLAGS
}

/// Sets the mode, and returns the earlier one. No arithmetic of the caller's may run in an odd mode.
#[cfg(target_arch = "aarch64")]
unsafe fn swap_mode(mode: u64) -> u64 {
    let earlier;
    // SAFETY: the caller is responsible for the mode.
    unsafe { asm!("mrs {}, fpcr", "msr fpcr, {}", out(reg) earlier, in(reg) mode) };
    earlier
}

#[test]
fn the_mode_is_ignored_and_restored() {
    for (data_type, op) in operations() {
        let mut values = Values::new(data_type, 3);
        for (count, reuse) in [(3, Reuse::Soon), (4100, Reuse::Late)] {
            let case = Case { reuse, ..values.case(op, 3, count) };
            let expected = case.expected();
            for mode in MODES {
                // SAFETY: the check handles only bits, and the default is back before anything else runs.
                let left = unsafe {
                    let default = swap_mode(mode);
                    case.check_against(&expected);
                    swap_mode(default)
                };
                assert_eq!(left, mode);
            }
        }
    }
}

#[test]
fn compression_ignores_and_restores_it_too() {
    // Subnormals, and then numbers of all sizes with infinities and NaNs.
    let bits =
        (0..300u32).map(|index| if index < 128 { index * 1001 } else { index.wrapping_mul(0x9e37_79b9) });
    let elements: Vec<_> = bits.chain([0x7f80_0000, 0x7f80_0001]).flat_map(u32::to_le_bytes).collect();
    for form in FORMS {
        let work = || average(form, &elements, true, &[&compress(form, &elements)]);
        let expected = work();
        for mode in MODES {
            // SAFETY: as above.
            let (found, left) = unsafe {
                let default = swap_mode(mode);
                (work(), swap_mode(default))
            };
            assert!((found, left) == (expected.clone(), mode), "{form:?} in mode {mode:x}");
        }
    }
}
