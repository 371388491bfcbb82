//! The CPUs that ranks can be pinned to.

use std::collections::HashMap;
use std::fs;

use anyhow::{Context, Result};
use rustix::thread::{CpuSet, sched_getaffinity};

/// The CPUs that this process may use, with a thread of every physical core before any second one.
pub fn in_pinning_order() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(None).context("cannot read the CPU affinity")?;
    let siblings =
        |cpu| fs::read_to_string(format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"));
    Ok(spread((0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)), |cpu| siblings(cpu).ok()))
}

/// A CPU whose core is not known counts as a core.
fn spread(cpus: impl Iterator<Item = usize>, core_of: impl Fn(usize) -> Option<String>) -> Vec<usize> {
    let mut threads_seen = HashMap::new();
    let mut thread_number =
        |cpu| core_of(cpu).map_or(0, |core| *threads_seen.entry(core).and_modify(|n| *n += 1).or_insert(0));
    let mut numbered: Vec<_> = cpus.map(|cpu| (thread_number(cpu), cpu)).collect();
    numbered.sort_unstable();
    numbered.into_iter().map(|(_, cpu)| cpu).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn physical_cores_come_first() {
        let adjacent = |cpu: usize| Some((cpu / 2).to_string());
        assert_eq!(spread(0..6, adjacent), [0, 2, 4, 1, 3, 5]);
        assert_eq!(spread([1, 2, 3, 5].into_iter(), adjacent), [1, 2, 5, 3]);
        assert_eq!(spread(0..3, |_| None), [0, 1, 2]);
    }
}
