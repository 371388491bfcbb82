//! The variables that `srun` gives to the tasks of a step.

use std::fs;

use oxccl_backend::Result;

use super::address::{Place, derive_port};
use super::{Launch, is_set, number, pmi, pmix, refused, text};
use crate::Settings;

pub(super) const JOB: &str = "SLURM_JOB_ID";
const STEP: &str = "SLURM_STEP_ID";
const SIZE: &str = "SLURM_STEP_NUM_TASKS";
const HOSTS: &str = "SLURM_STEP_NODELIST";
const NODES: &str = "SLURM_STEP_NUM_NODES";
const RESERVED_PORTS: &str = "SLURM_STEP_RESV_PORTS";

/// Higher numbers stand for a batch script, the shell of `salloc` and the like.
const LAST_ORDINARY_STEP: u32 = 0xffff_fff0;

/// Keeps the first steps of neighbouring jobs on different ports.
const PORTS_PER_JOB: u64 = 101;

/// A batch script has a rank and a number of tasks too, and `srun --pty bash` is a step of one task.
pub(super) fn is_launch() -> bool {
    let is_shell = is_set("SLURM_PTY_PORT") && number(SIZE) == Ok(1usize);
    let is_special = number(STEP).is_ok_and(|step: u32| step > LAST_ORDINARY_STEP);
    is_set(SIZE) && !is_shell && !is_special && is_batch_script() != Some(true)
}

/// A job that a step has submitted inherits that step's variables. Only its daemon's title tells.
fn is_batch_script() -> Option<bool> {
    let read = |pid: u32, file| fs::read_to_string(format!("/proc/{pid}/{file}")).ok();
    let status = read(number("SLURM_TASK_PID").ok()?, "status")?;
    let daemon = status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()?;
    Some(read(daemon, "cmdline")?.starts_with(&format!("slurmstepd: [{}.batch", text(JOB).ok()?)))
}

pub(super) fn is_one_host() -> bool {
    number(NODES) == Ok(1usize)
}

/// False under an `mpirun` that `srun` has started.
pub(super) fn serves_pmi() -> bool {
    [SIZE, pmi::FD, "PMI_JOBID"].into_iter().all(is_set) && !is_set(pmi::LOCAL_SIZE)
}

pub(super) fn serves_pmix() -> bool {
    text(pmix::NAMESPACE).is_ok_and(|name| name.starts_with("slurm.pmix."))
}

/// `secret` comes from an earlier exchange.
pub(super) fn launch(secret: Option<u128>, settings: &Settings) -> Result<Launch> {
    let (job, step) = (number::<u32>(JOB)?, number::<u32>(STEP)?);
    let host = first_host(&text(HOSTS)?).ok_or_else(|| refused(HOSTS, "a list such as node[01-04,07]"))?;
    let port = match text(RESERVED_PORTS) {
        // MPI libraries take them from the other end.
        Ok(ports) => last_port(&ports).ok_or_else(|| refused(RESERVED_PORTS, "a list of ports"))?,
        Err(_) => derive_port(u64::from(job) * PORTS_PER_JOB + u64::from(step)),
    };
    let (job, is_one_host) =
        (format!("slurm {job}.{step}"), number(NODES).ok().map(|nodes: usize| nodes == 1));
    let id = Place { host: (HOSTS, &host), port, job: job.as_bytes(), secret, is_one_host }.id(settings)?;
    Ok(Launch { id, rank: number("SLURM_PROCID")?, size: number(SIZE)? })
}

fn first_host(mut list: &str) -> Option<String> {
    let mut host = String::new();
    loop {
        let (plain, rest) = list.split_at(list.find([',', '[']).unwrap_or(list.len()));
        host += plain;
        let Some(rest) = rest.strip_prefix('[') else {
            return (!host.is_empty()).then_some(host);
        };
        let (ranges, rest) = rest.split_once(']')?;
        host += ranges.split([',', '-']).next().filter(|first| !first.is_empty())?;
        list = rest;
    }
}

fn last_port(list: &str) -> Option<u16> {
    list.rsplit([',', '-']).next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_host_of_a_list() {
        for (list, first) in [
            ("solo", "solo"),
            ("gpu-a,gpu-b", "gpu-a"),
            ("node[007-012,020]", "node007"),
            ("node[3,5-6],other", "node3"),
            ("login,node[1-2]", "login"),
            ("rack[1-2]-n[08-09].ib,x[1-2]", "rack1-n08.ib"),
        ] {
            assert_eq!(first_host(list).as_deref(), Some(first));
        }
        for list in ["", ",a", "node[1-2", "node[]"] {
            assert_eq!(first_host(list), None, "{list}");
        }
    }

    #[test]
    fn the_last_port_of_a_list() {
        let ports = ["12000", "12000-12002", "12000-12002,12007", "many"].map(last_port);
        assert_eq!(ports, [Some(12000), Some(12002), Some(12007), None]);
    }
}
