//! The application's own OpenMP team, through entry points that GNU's, Intel's and LLVM's runtimes all have.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::time::{Duration, Instant};
use std::{env, fs, ptr};

use oxccl_os::Library;

use super::Parts;

/// A runtime that was loaded without `RTLD_GLOBAL` is found by one of these names.
const RUNTIMES: [&CStr; 4] = [c"libiomp5.so", c"libomp.so", c"libomp.so.5", c"libgomp.so.1"];

/// With any of these, the team sleeps between parallel regions, and takes longer to wake than a chunk takes
/// to process.
const PASSIVE_SETTINGS: [(&str, &str); 3] =
    [("OMP_WAIT_POLICY", "passive"), ("GOMP_SPINCOUNT", "0"), ("KMP_BLOCKTIME", "0")];

/// `PF_FORKNOEXEC`, among the flags in `/proc/self/stat`.
const FORKED_WITHOUT_EXEC: u32 = 0x40;

/// How often to check for a team that the application has not started yet.
const RECHECK_INTERVAL: Duration = Duration::from_secs(1);

type Getter = extern "C" fn() -> c_int;
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

pub struct Team {
    parallel: Parallel,
    thread_num: Getter,
    num_threads: Getter,
    max_threads: Getter,
    level: Getter,
    proc_bind: Getter,
}

/// Whether the application has started its team. We must not start it: a child that the application forks
/// later could then not use OpenMP.
pub enum TeamState {
    Started,
    RecheckAt(Instant),
}

impl TeamState {
    pub fn is_started(&mut self, team: &Team) -> bool {
        if matches!(*self, Self::RecheckAt(time) if time <= Instant::now()) {
            let next = Self::RecheckAt(Instant::now() + RECHECK_INTERVAL);
            *self = if team.appears_to_exist() { Self::Started } else { next };
        }
        matches!(self, Self::Started)
    }
}

struct Region<'a> {
    team: &'a Team,
    most: usize,
    parts: Parts<'a>,
}

thread_local! {
    // SAFETY: neither call has arguments or effects.
    static IS_MAIN_THREAD: bool = unsafe { libc::syscall(libc::SYS_gettid) == libc::getpid().into() };
}

impl Team {
    /// The OpenMP runtime that the process has already loaded. It loads none, and keeps the one that it finds
    /// loaded.
    pub fn loaded() -> Option<Self> {
        Self::within(Library::GLOBAL)
            .or_else(|| RUNTIMES.into_iter().filter_map(Library::loaded).find_map(Self::within))
    }

    fn within(library: Library) -> Option<Self> {
        // SAFETY: OpenMP gives each of these no argument, and an `int` or an enumeration as its result.
        let getter = |name| unsafe { library.symbol::<Getter>(name) }.ok();
        Some(Self {
            // SAFETY: this is what GCC has compiled `omp parallel` into since 4.9.
            parallel: unsafe { library.symbol(c"GOMP_parallel") }.ok()?,
            thread_num: getter(c"omp_get_thread_num")?,
            num_threads: getter(c"omp_get_num_threads")?,
            max_threads: getter(c"omp_get_max_threads")?,
            level: getter(c"omp_get_level")?,
            proc_bind: getter(c"omp_get_proc_bind")?,
        })
    }

    /// Whether the team can be used at all. A region waits for every thread of the team, so they must exist
    /// and be spinning.
    pub fn is_usable(&self) -> bool {
        let is_set = |&(name, value): &(&str, &str)| {
            env::var(name).is_ok_and(|given| given.trim().eq_ignore_ascii_case(value))
        };
        // In a forked child, GNU's runtime would wait for ever for the threads of the parent.
        is_known_unforked(&fs::read_to_string("/proc/self/stat").unwrap_or_default())
            && !PASSIVE_SETTINGS.iter().any(is_set)
    }

    /// Whether a region would run on the application's usual threads, each with one of `cores` to itself.
    pub fn is_free(&self, cores: usize) -> bool {
        // Any other thread, or one that is in a region, would start a second team beside the first.
        let is_master = IS_MAIN_THREAD.with(|&is_main| is_main) && (self.level)() == 0;
        // Where OpenMP binds its threads, the caller's affinity is one core and says nothing of theirs.
        is_master && ((self.max_threads)() as usize <= cores || (self.proc_bind)() != 0)
    }

    /// No runtime says whether it has started its threads, so this counts those that are not ours.
    #[cold]
    fn appears_to_exist(&self) -> bool {
        let is_theirs = |task: &fs::DirEntry| {
            fs::read(task.path().join("comm")).is_ok_and(|name| !name.starts_with(b"oxccl-"))
        };
        let tasks = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
        let size = (self.max_threads)() as usize;
        size > 1 && tasks.filter(is_theirs).nth(size - 1).is_some()
    }

    /// Runs `parts` in a parallel region, on at most `most` threads.
    pub fn run(&self, most: usize, parts: Parts<'_>) {
        unsafe extern "C" fn member(region: *mut c_void) {
            // SAFETY: the region outlives `parallel`, which returns when every member has.
            let Region { team, most, parts } = unsafe { &*region.cast::<Region<'_>>() };
            let (index, count) = ((team.thread_num)() as usize, ((team.num_threads)() as usize).min(*most));
            if index < count {
                parts(index, count);
            }
        }
        let region = Region { team: self, most, parts };
        // SAFETY: `member` takes a region. 0 asks for the usual team: for a smaller one, GNU's runtime would
        // end the spare threads, and the application's next region would have to start them again.
        unsafe { (self.parallel)(member, ptr::from_ref(&region).cast_mut().cast(), 0, 0) };
    }
}

fn is_known_unforked(stat: &str) -> bool {
    let flags = stat.rsplit_once(") ").and_then(|(_, fields)| fields.split(' ').nth(6)?.parse::<u32>().ok());
    flags.is_some_and(|flags| flags & FORKED_WITHOUT_EXEC == 0)
}
