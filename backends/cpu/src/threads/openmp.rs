//! The application's own OpenMP team, through entry points that GNU's, Intel's and LLVM's runtimes all have.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::time::{Duration, Instant};
use std::{env, fs, mem, ptr};

use super::Parts;

/// A runtime that was loaded without `RTLD_GLOBAL` is found by one of these names.
const RUNTIMES: [&CStr; 4] = [c"libiomp5.so", c"libomp.so", c"libomp.so.5", c"libgomp.so.1"];

/// With these, the team sleeps between regions, and takes longer to wake than a piece takes to do.
const SLEEPY_SETTINGS: [(&str, &str); 3] =
    [("OMP_WAIT_POLICY", "passive"), ("GOMP_SPINCOUNT", "0"), ("KMP_BLOCKTIME", "0")];

/// Among the flags in `/proc/self/stat`.
const FORKED_WITHOUT_EXEC: u32 = 0x40;

/// Between two looks for a team that the application has yet to start.
const LOOK_AGAIN_AFTER: Duration = Duration::from_secs(1);

type Question = extern "C" fn() -> c_int;
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

pub struct Team {
    parallel: Parallel,
    thread_num: Question,
    num_threads: Question,
    max_threads: Question,
    level: Question,
    proc_bind: Question,
}

/// Whether the application has started its team. If we did, a child that it forks later could not use OpenMP.
pub enum Sighting {
    Seen,
    NotBefore(Instant),
}

impl Sighting {
    pub fn has_seen(&mut self, team: &Team) -> bool {
        if matches!(*self, Self::NotBefore(time) if time <= Instant::now()) {
            let next = Self::NotBefore(Instant::now() + LOOK_AGAIN_AFTER);
            *self = if team.appears_to_exist() { Self::Seen } else { next };
        }
        matches!(self, Self::Seen)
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
    /// The runtime that the process already has. It loads none, and keeps the one that it finds.
    pub fn loaded() -> Option<Self> {
        // SAFETY: with `RTLD_NOLOAD`, no code is loaded or run.
        let open = |name: &&CStr| unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        Self::within(libc::RTLD_DEFAULT)
            .or_else(|| RUNTIMES.iter().map(open).filter(|handle| !handle.is_null()).find_map(Self::within))
    }

    fn within(library: *mut c_void) -> Option<Self> {
        // SAFETY: the handle is open, and the name ends with a NUL.
        let find = |name: &CStr| ptr::NonNull::new(unsafe { libc::dlsym(library, name.as_ptr()) });
        // SAFETY: OpenMP gives each of these no argument, and an `int` or an enumeration as its result.
        let question = |name| Some(unsafe { mem::transmute::<*mut c_void, Question>(find(name)?.as_ptr()) });
        Some(Self {
            // SAFETY: this is what GCC has compiled `omp parallel` into since 4.9.
            parallel: unsafe { mem::transmute::<*mut c_void, Parallel>(find(c"GOMP_parallel")?.as_ptr()) },
            thread_num: question(c"omp_get_thread_num")?,
            num_threads: question(c"omp_get_num_threads")?,
            max_threads: question(c"omp_get_max_threads")?,
            level: question(c"omp_get_level")?,
            proc_bind: question(c"omp_get_proc_bind")?,
        })
    }

    /// A region ends only when all of the team have come, so they must exist, and be awake.
    pub fn stands_by(&self) -> bool {
        let is_set = |&(name, value): &(&str, &str)| {
            env::var(name).is_ok_and(|given| given.trim().eq_ignore_ascii_case(value))
        };
        // In a forked child, GNU's runtime would wait for ever for the threads of the parent.
        is_known_unforked(&fs::read_to_string("/proc/self/stat").unwrap_or_default())
            && !SLEEPY_SETTINGS.iter().any(is_set)
    }

    /// Whether a region would run on the application's usual threads, each with one of `cores` to itself.
    pub fn is_free(&self, cores: usize) -> bool {
        // Any other thread, or one that is in a region, would start a second team beside the first.
        let leads = IS_MAIN_THREAD.with(|&is_main| is_main) && (self.level)() == 0;
        // Where OpenMP binds its threads, the caller's affinity is one core and says nothing of theirs.
        leads && ((self.max_threads)() as usize <= cores || (self.proc_bind)() != 0)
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

    /// Does a piece in at most `most` parts.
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
