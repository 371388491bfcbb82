//! oneCCL's logging entry points, on oxccl's log.

use std::ffi::{CStr, c_char, c_int};

use oxccl::internal::log::{self, Level};
use oxccl_c_shared::boundary::{boundary, remember};

#[unsafe(no_mangle)]
extern "C" fn onecclDebugInit() {
    onecclResetDebugInit();
}

#[unsafe(no_mangle)]
extern "C" fn onecclResetDebugInit() {
    boundary::<()>("onecclResetDebugInit", || {
        log::reload();
        Ok(())
    });
}

/// # Safety
/// `file` and `message` are C strings, or null.
unsafe fn emit(level: c_int, file: *const c_char, line: c_int, message: *const c_char) {
    // SAFETY: guaranteed by the caller.
    let text = |text: *const c_char| if text.is_null() { c"" } else { unsafe { CStr::from_ptr(text) } };
    let level = match level {
        ..=0 => Level::Trace,
        1 => Level::Info,
        2 => Level::Warn,
        3.. => Level::Error,
    };
    boundary::<()>("onecclDebugLog", || {
        let (file, message) = (text(file).to_string_lossy(), text(message).to_string_lossy());
        log::emit(level, format_args!("{file}:{line}: {}", message.trim_end()));
        if level <= Level::Warn {
            remember(&message);
        }
        Ok(())
    });
}

/// Stable Rust cannot define a variadic function, so this does what C's `va_start` does.
#[cfg(target_arch = "x86_64")]
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn onecclDebugLog(level: c_int, file: *const c_char, line: c_int, format: *const c_char) {
    use std::ffi::c_void;

    unsafe extern "C" {
        fn vsnprintf(text: *mut c_char, bytes: usize, format: *const c_char, list: *mut c_void) -> c_int;
    }

    unsafe extern "C" fn with_list(
        level: c_int,
        file: *const c_char,
        line: c_int,
        format: *const c_char,
        list: *mut c_void,
    ) {
        let mut message = [0; 1024];
        // SAFETY: the caller's arguments match its format, and `message` always ends in a NUL.
        unsafe {
            if !format.is_null() {
                vsnprintf(message.as_mut_ptr(), message.len(), format, list);
            }
            emit(level, file, line, message.as_ptr());
        }
    }

    // The System V frame: 6 integer and 8 vector registers in 176 bytes, and then the `va_list`.
    std::arch::naked_asm!(
        "sub rsp, 200",
        "mov [rsp + 32], r8",
        "mov [rsp + 40], r9",
        ".irp n, 0, 1, 2, 3, 4, 5, 6, 7",
        "movaps [rsp + 48 + 16 * \\n], xmm\\n",
        ".endr",
        "lea r8, [rsp + 176]",
        "mov dword ptr [r8], 32",     // the next integer register, after the four named ones
        "mov dword ptr [r8 + 4], 48", // the next vector register
        "lea rax, [rsp + 208]",
        "mov [r8 + 8], rax",  // the arguments on the stack
        "mov [r8 + 16], rsp", // the saved registers
        "call {with_list}",
        "add rsp, 200",
        "ret",
        with_list = sym with_list,
    )
}

/// Stable Rust cannot define a variadic function, so here the format is logged as it stands.
#[cfg(not(target_arch = "x86_64"))]
#[unsafe(no_mangle)]
unsafe extern "C" fn onecclDebugLog(level: c_int, file: *const c_char, line: c_int, format: *const c_char) {
    // SAFETY: both are C strings, or null.
    unsafe { emit(level, file, line, format) }
}
