//! Whether the application has an MPI library, which would be a client of the launcher too.

use std::ffi::{CStr, CString, c_int};
use std::fs;

use oxccl_os::Library;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Idle,
    Running,
    Finalized,
}

/// `None` if no MPI library is loaded.
pub(super) fn state() -> Option<State> {
    ask(Library::GLOBAL).or_else(|| {
        // Python loads libraries without making their symbols global.
        let maps = fs::read("/proc/self/maps").ok()?;
        String::from_utf8_lossy(&maps).lines().filter(|line| line.contains("/libmpi")).find_map(|line| {
            let library = Library::loaded(&CString::new(&line[line.find('/')?..]).ok()?)?;
            let state = ask(library);
            // SAFETY: that was its last use.
            unsafe { library.close() };
            state
        })
    })
}

fn ask(library: Library) -> Option<State> {
    let flag = |name: &CStr| {
        let mut flag = 0;
        // SAFETY: both functions have this type in every MPI, and any thread may call them at any time.
        unsafe { library.symbol::<unsafe extern "C" fn(*mut c_int) -> c_int>(name).ok()?(&mut flag) };
        Some(flag != 0)
    };
    Some(match (flag(c"MPI_Initialized")?, flag(c"MPI_Finalized")?) {
        (_, true) => State::Finalized,
        (true, _) => State::Running,
        _ => State::Idle,
    })
}
