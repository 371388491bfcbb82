//! Launchers that are nothing but variables, which plain processes can be given.

use std::net::TcpListener;

use oxccl::{Communicator, ErrorKind, Launcher, Op};
use oxccl_tests::{Job, Rank};

/// A job with the variables of `line`, in which `#` stands for the rank, and without `oxccl run`'s.
fn job(size: usize, line: &str) -> Job {
    let words = "OXCCL_ID= OXCCL_RANK= OXCCL_SIZE= OXCCL_IFACE=lo".split(' ').chain(line.split_whitespace());
    words.map(|word| word.split_once('=').unwrap()).fold(Job::new(size), |job, (name, value)| {
        (0..size).fold(job, |job, rank| job.rank_env(rank, name, value.replace('#', &rank.to_string())))
    })
}

fn plain(size: usize) -> Job {
    let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
    job(size, &format!("OXCCL_RANK=# OXCCL_SIZE={size} OXCCL_ADDR=127.0.0.1:{port}"))
}

fn sum_twice(rank: &Rank) {
    for comm in [rank.join(), rank.join()] {
        let mut count = [1u64];
        comm.all_reduce(&mut count, Op::Sum).unwrap();
        assert_eq!((comm.rank(), count), (rank.index, [rank.size as u64]));
    }
}

#[test]
fn plain_variables_make_a_job_and_the_log_keeps_the_secret() {
    for (secret, warnings) in [("", 2), ("open sesame", 0)] {
        let job = plain(3).env("OXCCL_LOG", "trace").env("OXCCL_SECRET", secret);
        job.rank_env(1, "OXCCL_SECRET", format!("{secret}\n")).supervise(sum_twice, |job| {
            job.finish();
            let log = job.output(0);
            assert_eq!(log.matches("rank 0 of 3 was started by plain variables").count(), 2, "{log}");
            assert_eq!(log.matches("only this user on this host may join").count(), warnings, "{log}");
            assert!(!log.contains("sesame") && !log.contains("not a setting"), "{log}");
        });
    }
}

#[test]
fn a_rank_without_the_secret_cannot_join() {
    for other in ["", "another"] {
        let job = plain(2).rank_env(0, "OXCCL_SECRET", "ours").rank_env(1, "OXCCL_SECRET", other);
        job.supervise(
            |rank| {
                let error = Communicator::from_env().map(drop).unwrap_err();
                rank.signal_with(&format!("error {}", rank.index), error.message());
            },
            |job| {
                assert!(job.wait_for("error 1").contains("secret"));
                job.kill(0);
            },
        );
    }
}

#[test]
fn the_secret_guards_an_id_too() {
    Job::new(2).rank_env(0, "OXCCL_SECRET", "ours").supervise(
        |rank| {
            let error = Communicator::from_env().map(drop).unwrap_err();
            rank.signal_with(&format!("error {}", rank.index), error.message());
        },
        |job| {
            assert!(job.wait_for("error 1").contains("OXCCL_SECRET differs"));
            job.kill(0);
        },
    );
}

#[test]
fn a_launcher_that_tells_of_several_hosts_needs_a_secret_on_every_rank() {
    let slurm =
        "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=# SLURM_STEP_NUM_NODES=2 SLURM_STEP_NODELIST=localhost,far";
    for variables in [format!("{TORCH} RANK=# WORLD_SIZE=2 LOCAL_WORLD_SIZE=1"), format!("{SRUN} {slurm}")] {
        job(2, &variables).run(|_| {
            let error = Communicator::from_env().map(drop).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidUsage && error.message().contains("the same OXCCL_SECRET")
            );
        });
    }
}

#[test]
fn a_launcher_that_tells_of_one_host_needs_no_port() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = format!("OXCCL_ADDR={}", taken.local_addr().unwrap());
    job(2, &format!("{TORCH} RANK=# WORLD_SIZE=2 LOCAL_WORLD_SIZE=2 {address}")).run(sum_twice);
}

const TORCH: &str = "RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500";
const SRUN: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1";

#[test]
fn the_inner_launcher_wins() {
    let mut variables = "SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=4 WORLD_SIZE=4".to_owned();
    for (more, launcher) in [
        ("", None),
        (SRUN, Some(Launcher::Slurm)),
        ("RANK=0 OXCCL_ADDR=localhost:1", Some(Launcher::Slurm)),
        ("PMIX_NAMESPACE=job", Some(Launcher::Pmix)),
        ("PMI_FD=9", Some(Launcher::Pmi)),
        ("OMPI_COMM_WORLD_RANK=0", Some(Launcher::Pmix)),
        (TORCH, Some(Launcher::Torchrun)),
        ("OXCCL_RANK=0 OXCCL_SIZE=1", Some(Launcher::Variables)),
        ("OXCCL_ID=id", Some(Launcher::Oxccl)),
    ] {
        variables = format!("{variables} {more}");
        job(1, &variables).run(|_| assert_eq!(Launcher::detect(), Ok(launcher)));
    }
}

#[test]
fn bad_variables_are_named() {
    for (variables, message) in [
        ("OXCCL_RANK=0", "OXCCL_RANK is set, but OXCCL_SIZE is not"),
        ("OXCCL_SIZE=2", "OXCCL_SIZE is set, but OXCCL_RANK is not"),
        ("OXCCL_RANK=0 OXCCL_SIZE=2", "OXCCL_RANK is set, but OXCCL_ADDR is not"),
        ("OXCCL_ADDR=localhost:1", "OXCCL_ADDR is set, but OXCCL_RANK is not"),
        ("OXCCL_ID=id OXCCL_RANK=0", "OXCCL_ID is set, but OXCCL_SIZE is not"),
        ("OXCCL_RANK=0 OXCCL_SIZE=2 OXCCL_ADDR=::1", "OXCCL_ADDR is \"::1\", but must be rank 0's host and"),
        ("OXCCL_RANK=pod-1 OXCCL_SIZE=2 OXCCL_ADDR=localhost:1", "OXCCL_RANK is \"pod-1\", but must be"),
        ("OXCCL_RANK=2 OXCCL_SIZE=2 OXCCL_ADDR=localhost:1", "rank 2 is not among the 2 ranks"),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=1", "RANK is set, but MASTER_ADDR is not"),
        ("WORLD_SIZE=2", "WORLD_SIZE is set, but RANK is not"),
        (&format!("{TORCH} MASTER_PORT=70000"), "MASTER_PORT is \"70000\", but must be a port"),
        (
            &format!("{TORCH} MASTER_ADDR=nöde"),
            "MASTER_ADDR is \"nöde\", but must be a name or an IP address",
        ),
        ("OXCCL_IFACE= CCL_KVS_IFACE=absent0", "CCL_KVS_IFACE=absent0 matches no interface"),
        (SRUN, "the launcher has not set SLURM_STEP_NODELIST"),
        ("PMI_RANK=0", "PMI_RANK is set, but PMI_FD is not"),
        ("PMI_FD=1", "PMI_FD is 1, but this process has not inherited that socket"),
    ] {
        job(1, variables).run(|_| {
            let error = Communicator::from_env().map(drop).unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidArgument && error.message().contains(message),
                "{error:?}"
            );
        });
    }
}
