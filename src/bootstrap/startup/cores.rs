//! How many cores a job's ranks have between them, and how many each may use.

use std::fs;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::JoinHandle;

use bytemuck::{Pod, Zeroable};
use oxccl_backend::{Result, error};
use rustix::thread::{CpuSet, sched_getaffinity};

use crate::Settings;
use crate::config::backends::{Allowance, HAS_HELPERS};
use crate::config::environment::variable;
use crate::plan::MIN_HELPER_THREADS;

const WORDS: usize = CpuSet::MAX_CPU / 64;

/// More threads than this would each get too little of a chunk.
const MAX_AUTOMATIC_THREADS: usize = 16;

// The least [`Share`] that this process has had. A communicator of a few ranks cannot see the others, which
// still need their cores.
static LEAST_CORES: AtomicUsize = AtomicUsize::new(usize::MAX);
static LEAST_QUOTA: AtomicUsize = AtomicUsize::new(usize::MAX);

/// What one rank may run on.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Cores {
    affinity: [u64; WORDS],
    /// The whole cores that its control group may keep busy.
    quota: u64,
}

impl Cores {
    pub fn own() -> Self {
        let allowed = sched_getaffinity(None).ok();
        let mut affinity = [0; WORDS];
        for cpu in (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_none_or(|allowed| allowed.is_set(cpu))) {
            affinity[cpu / 64] |= 1 << (cpu % 64);
        }
        let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        Self { affinity, quota: quota(Path::new("/sys/fs/cgroup"), &groups).unwrap_or(u64::MAX) }
    }

    pub fn affinity(&self) -> &[u64] {
        &self.affinity
    }

    fn count(&self) -> usize {
        self.affinity.iter().map(|word| word.count_ones() as usize).sum()
    }

    /// The threads that this rank may use beside `rivals`: the ranks of its kernel, itself among them.
    pub fn allowance<'a>(
        &self,
        co_located: impl Iterator<Item = &'a Self>,
        settings: &Settings,
    ) -> Allowance {
        let Share { cores, quota } = self.share(co_located);
        let cores = LEAST_CORES.fetch_min(cores, Ordering::Relaxed).min(cores);
        let quota = LEAST_QUOTA.fetch_min(quota, Ordering::Relaxed).min(quota);
        let (threads, cores) = match settings.threads {
            Some(threads) => (threads, self.count()),
            None => (MAX_AUTOMATIC_THREADS.min(quota).min(openmp_threads().unwrap_or(usize::MAX)), cores),
        };
        Allowance { threads, cores, spawn: spawn_helper }
    }

    fn share<'a>(&self, co_located: impl Iterator<Item = &'a Self>) -> Share {
        let (mut ranks, mut overlapping) = (0, 0);
        for rival in co_located {
            ranks += 1;
            overlapping += usize::from(rival.affinity.iter().zip(self.affinity).any(|(a, b)| a & b != 0));
        }
        let quota = self.quota as usize / ranks;
        Share { cores: quota.min(self.count() / overlapping.max(1)), quota }
    }
}

/// What is left for one rank, if the ranks that could use a core or a quota divide it evenly.
#[derive(Debug, PartialEq, Eq)]
struct Share {
    cores: usize,
    quota: usize,
}

/// Whether a rank is likely to have enough threads for longer pieces to pay. OpenMP may have bound the caller
/// to one core, and its team to others.
pub(super) fn has_team(allowance: &Allowance) -> bool {
    let is_bound = variable("OMP_PROC_BIND").is_some_and(|policy| !policy.eq_ignore_ascii_case("false"));
    let cores = allowance.cores.max(openmp_threads().filter(|_| is_bound).unwrap_or(0));
    HAS_HELPERS && allowance.threads.min(cores) >= MIN_HELPER_THREADS
}

/// A thread inherits its maker's affinity, which may have shrunk since start-up.
fn spawn_helper(name: &str, body: Box<dyn FnOnce() + Send>) -> Result<JoinHandle<()>> {
    if sched_getaffinity(None).is_ok_and(|allowed| allowed.count() == 1) {
        return Err(error!(InvalidUsage, "a helper would share its caller's only CPU"));
    }
    oxccl_os::process::spawn(name, body)
}

/// Launchers set this to say how many threads a rank should have, whether or not it uses OpenMP.
fn openmp_threads() -> Option<usize> {
    variable("OMP_NUM_THREADS")?.split(',').next()?.trim().parse().ok()
}

/// The union of the ranks' affinity masks, capped by the least of their quotas.
pub(super) fn usable<'a>(ranks: impl Iterator<Item = &'a Cores>) -> usize {
    let (mut union, mut quota) = ([0; WORDS], u64::MAX);
    for cores in ranks {
        union.iter_mut().zip(cores.affinity).for_each(|(union, word)| *union |= word);
        quota = quota.min(cores.quota);
    }
    union.iter().map(|word| u64::from(word.count_ones())).sum::<u64>().min(quota) as usize
}

/// The tightest quota of the groups in `groups` and of their ancestors, in either version of cgroups.
fn quota(mount: &Path, groups: &str) -> Option<u64> {
    let read = |folder: &Path, file| fs::read_to_string(folder.join(file)).ok();
    let ratio = |quota: &str, period: &str| {
        quota.trim().parse::<u64>().ok()?.checked_div(period.trim().parse().ok()?)
    };
    let of_folder = |folder: &Path| match read(folder, "cpu.max") {
        Some(limit) => limit.split_once(' ').and_then(|(quota, period)| ratio(quota, period)),
        None => ratio(&read(folder, "cpu.cfs_quota_us")?, &read(folder, "cpu.cfs_period_us")?),
    };
    let of_line = |line: &str| {
        let (controllers, group) = line.split_once(':')?.1.split_once(':')?;
        let root = match controllers {
            "" => mount.to_owned(),
            _ if controllers.split(',').any(|name| name == "cpu") => mount.join("cpu"),
            _ => return None,
        };
        Path::new(group.trim_start_matches('/'))
            .ancestors()
            .filter_map(|group| of_folder(&root.join(group)))
            .min()
    };
    groups.lines().filter_map(of_line).min()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn quota_with(files: &[(&str, &str)], groups: &str) -> Option<u64> {
        let mount = tempfile::tempdir().unwrap();
        for (name, contents) in files {
            let path = mount.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, contents).unwrap();
        }
        quota(mount.path(), groups)
    }

    #[test]
    fn an_ancestor_can_have_the_tightest_quota() {
        let files = [("pod/cpu.max", "250000 100000\n"), ("pod/job/cpu.max", "max 100000\n")];
        assert_eq!(quota_with(&files, "0::/pod/job\n"), Some(2));
        assert_eq!(quota_with(&files, "0::/\n"), None);
    }

    #[test]
    fn a_container_sees_its_version_1_group_at_the_mount() {
        let groups = "5:memory:/docker/1f\n4:cpu,cpuacct:/docker/1f\n";
        let period = ("cpu/cpu.cfs_period_us", "100000\n");
        assert_eq!(quota_with(&[("cpu/cpu.cfs_quota_us", "400000\n"), period], groups), Some(4));
        assert_eq!(quota_with(&[("cpu/cpu.cfs_quota_us", "-1\n"), period], groups), None);
    }

    #[test]
    fn ranks_divide_the_cores_and_the_quota_that_they_have_in_common() {
        let share = |masks: &[u64], quota| {
            let on = |&mask: &u64| Cores {
                affinity: std::array::from_fn(|word| mask * u64::from(word == 1)),
                quota,
            };
            let ranks: Vec<_> = masks.iter().map(on).collect();
            ranks[0].share(ranks.iter())
        };
        assert_eq!(share(&[0xff, 0xff00], 64), Share { cores: 8, quota: 32 });
        assert_eq!(share(&[0xff, 0xff, 0xff00, 0xff00], 64), Share { cores: 4, quota: 16 });
        assert_eq!(share(&[0xffff; 3], 64).cores, 5);
        assert_eq!(share(&[1, 2], 64).cores, 1);
        assert_eq!(share(&[0xff, 0xff00], 5), Share { cores: 2, quota: 2 });
    }

    #[test]
    fn pinned_ranks_pool_their_cores_up_to_the_quota() {
        let pinned = |cpu: u32, quota| {
            let mut cores = Cores { affinity: [0; WORDS], quota };
            cores.affinity[0] = 1 << cpu;
            cores
        };
        assert_eq!(usable([pinned(0, u64::MAX), pinned(1, u64::MAX), pinned(1, u64::MAX)].iter()), 2);
        assert_eq!(usable([pinned(0, 1), pinned(1, u64::MAX)].iter()), 1);
    }
}
