//! Shields reductions from the calling thread's floating-point mode.
//!
//! Applications turn on flush-to-zero, change the rounding and unmask exceptions. The compiler knows
//! nothing of this and moves arithmetic freely, so only a call that is never inlined is sure to stay
//! between two changes of mode.

/// Keeps the thread in the default mode, and puts the earlier one back when dropped.
pub struct DefaultFloatMode {
    earlier: register::Value,
}

impl DefaultFloatMode {
    /// Switches to the default mode, unless the thread is in it already.
    #[inline]
    pub fn enter() -> Option<Self> {
        let earlier = register::read();
        if earlier & register::MODE_BITS == register::DEFAULT {
            return None;
        }
        // SAFETY: this is the mode that compiled code assumes.
        unsafe { register::write(register::DEFAULT) };
        Some(Self { earlier })
    }
}

impl Drop for DefaultFloatMode {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the caller chose this mode, and gets it back with no arithmetic of ours left to run.
        unsafe { register::write(self.earlier) };
    }
}

/// MXCSR.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Value = u32;
    /// All but the flags, which only record past exceptions.
    pub const MODE_BITS: Value = !0x3f;
    pub const DEFAULT: Value = 0x1f80;

    #[inline]
    pub fn read() -> Value {
        let mut value = 0;
        // SAFETY: this writes only the four bytes of `value`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut value, options(nostack, preserves_flags)) };
        value
    }

    #[inline]
    pub unsafe fn write(value: Value) {
        // SAFETY: this reads only `value`, and the caller is responsible for the mode.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const value, options(nostack)) };
    }
}

/// FPCR.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Value = u64;
    pub const MODE_BITS: Value = !0;
    pub const DEFAULT: Value = 0;

    #[inline]
    pub fn read() -> Value {
        let value;
        // SAFETY: reading the register has no effect.
        unsafe { asm!("mrs {}, fpcr", out(reg) value, options(nomem, nostack, preserves_flags)) };
        value
    }

    #[inline]
    pub unsafe fn write(value: Value) {
        // SAFETY: the caller is responsible for the mode.
        unsafe { asm!("msr fpcr, {}", in(reg) value, options(nostack)) };
    }
}
