//! What a rank can do to its own process, and learn about it.

use std::fmt::Write;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;
use std::{fmt, fs, mem, ptr};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};
use tracing::{Event, Level, Metadata, Subscriber, field, span};

/// Runs `body` in a forked child, which then calls `exit`.
pub fn fork(body: impl FnOnce()) -> Pid {
    // SAFETY: glibc keeps its allocator usable in a child, and the child never returns to the test.
    match unsafe { libc::fork() } {
        0 => std::process::exit(panic::catch_unwind(AssertUnwindSafe(body)).is_err().into()),
        child => Pid::from_raw(child).unwrap(),
    }
}

#[track_caller]
pub fn assert_succeeds(child: Pid) {
    let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(status.exit_status(), Some(0), "{status:?}");
}

/// Returns once this process has been stopped and resumed.
pub fn stop() {
    // SAFETY: it touches no memory.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// Stops this process, as `SIGSTOP` does, in the middle of its first access to the page of `word`.
pub fn stop_on_touching(word: &mut u32) {
    static PAGE: AtomicPtr<libc::c_void> = AtomicPtr::new(ptr::null_mut());
    extern "C" fn on_fault(_: libc::c_int) {
        // SAFETY: these are plain system calls, and the page is the one that was closed below.
        unsafe {
            libc::mprotect(PAGE.load(Relaxed), 1, libc::PROT_READ | libc::PROT_WRITE);
            libc::signal(libc::SIGSEGV, libc::SIG_DFL);
        }
        stop();
    }
    // SAFETY: the handler opens the page again before any access to it completes.
    unsafe {
        let page_size = libc::sysconf(libc::_SC_PAGESIZE) as usize;
        PAGE.store(ptr::from_mut(word).map_addr(|address| address & !(page_size - 1)).cast(), Relaxed);
        libc::signal(libc::SIGSEGV, on_fault as *const () as libc::sighandler_t);
        assert_eq!(libc::mprotect(PAGE.load(Relaxed), 1, libc::PROT_NONE), 0);
    }
}

/// Sets `ulimit -n`, and returns what it was.
pub fn limit_descriptors(limit: u64) -> u64 {
    let before = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..before }).unwrap();
    before.current.unwrap()
}

pub fn descriptors() -> usize {
    // Less the one that reads the folder.
    fs::read_dir("/proc/self/fd").unwrap().count() - 1
}

pub fn threads() -> usize {
    fs::read_dir("/proc/self/task").unwrap().count()
}

/// The mappings whose line has `name` in it.
pub fn mappings(name: &str) -> usize {
    fs::read_to_string("/proc/self/maps").unwrap().lines().filter(|line| line.contains(name)).count()
}

/// This process's share of the pages of shared memory that it has touched, in bytes.
pub fn shared_memory() -> usize {
    let (mut total, mut is_shared) = (0, false);
    for line in fs::read_to_string("/proc/self/smaps").unwrap().lines() {
        match line.split_whitespace().collect::<Vec<_>>()[..] {
            ["Pss:", kib, _] if is_shared => total += kib.parse::<usize>().unwrap() << 10,
            [range, access, ..] if !range.ends_with(':') => is_shared = access.ends_with('s'),
            _ => {}
        }
    }
    total
}

/// Of all threads.
pub fn cpu_time() -> Duration {
    // SAFETY: zeros are a valid time, which the call overwrites.
    let time = unsafe {
        let mut time = mem::zeroed();
        libc::clock_gettime(libc::CLOCK_PROCESS_CPUTIME_ID, &mut time);
        time
    };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// An application's subscriber, which hands the level and the text of oxccl's events to a closure.
pub struct Listener<F>(pub F);

impl<F: Fn(Level, String) + 'static> Subscriber for Listener<F> {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target() == "oxccl"
    }

    fn event(&self, event: &Event<'_>) {
        let mut text = String::new();
        event.record(&mut |_: &field::Field, value: &dyn fmt::Debug| write!(text, "{value:?}").unwrap());
        self.0(*event.metadata().level(), text);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

/// The bytes of this process that are in memory.
pub fn resident_bytes() -> usize {
    let pages =
        fs::read_to_string("/proc/self/statm").unwrap().split(' ').nth(1).unwrap().parse::<usize>().unwrap();
    pages * rustix::param::page_size()
}
