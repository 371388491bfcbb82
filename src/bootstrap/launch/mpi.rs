//! Whether the application has an MPI library, which would be a client of the launcher too.

use std::ffi::{CStr, CString, c_int, c_void};
use std::{fs, mem};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Running,
    Finalized,
}

/// `None` if no MPI library is loaded.
pub(super) fn state() -> Option<State> {
    ask(libc::RTLD_DEFAULT).or_else(|| {
        // Python loads libraries without making their symbols global.
        let maps = fs::read("/proc/self/maps").ok()?;
        String::from_utf8_lossy(&maps).lines().filter(|line| line.contains("/libmpi")).find_map(|line| {
            let path = CString::new(&line[line.find('/')?..]).ok()?;
            // SAFETY: it loads nothing. The handle is closed once, after its last use.
            unsafe {
                let library = libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD).as_mut()?;
                let state = ask(library);
                libc::dlclose(library);
                state
            }
        })
    })
}

fn ask(library: *mut c_void) -> Option<State> {
    let flag = |name: &CStr| {
        let mut flag = 0;
        // SAFETY: both functions have this type in every MPI, and any thread may call them at any time.
        unsafe {
            let function: Option<unsafe extern "C" fn(*mut c_int) -> c_int> =
                mem::transmute(libc::dlsym(library, name.as_ptr()));
            function?(&mut flag);
        }
        Some(flag != 0)
    };
    Some(match (flag(c"MPI_Initialized")?, flag(c"MPI_Finalized")?) {
        (_, true) => State::Finalized,
        (true, _) => State::Running,
        _ => State::Idle,
    })
}
