//! How many cores a job's ranks have between them.

use std::fs;
use std::path::Path;

use bytemuck::{Pod, Zeroable};
use rustix::thread::{CpuSet, sched_getaffinity};

const WORDS: usize = CpuSet::MAX_CPU / 64;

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
