//! The backtrace of a panic, as addresses.
//!
//! `std` turns addresses into names with a DWARF reader of 180 kB, which finds nothing in a stripped library.
//! It reaches that code only through the callback that it gives to `_Unwind_Backtrace`. This library has a
//! private function of that name, which never calls back, so LTO drops the reader. Unwinding does not use it.

use std::ffi::{c_int, c_void};

const MAX_FRAMES: usize = 64;
const END_OF_STACK: c_int = 5;

// The rest of the process must keep the real one.
std::arch::global_asm!(".hidden _Unwind_Backtrace");

/// Prints lines such as `libccl.so.2(+0x4a1f3)`, which `addr2line` resolves with the file of symbols.
#[unsafe(no_mangle)]
extern "C" fn _Unwind_Backtrace(_callback: *const c_void, _argument: *mut c_void) -> c_int {
    print_frames();
    END_OF_STACK
}

/// A separate function, so that its caller is small enough to be inlined into `std`.
#[inline(never)]
fn print_frames() {
    let mut frames = [std::ptr::null_mut(); MAX_FRAMES];
    // SAFETY: glibc writes at most as many frames as it is told, and reads back those that it wrote.
    unsafe {
        let count = libc::backtrace(frames.as_mut_ptr(), MAX_FRAMES as c_int);
        libc::backtrace_symbols_fd(frames.as_ptr(), count, libc::STDERR_FILENO);
    }
}
