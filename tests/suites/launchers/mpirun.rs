//! The `mpirun` of Open MPI, and MPICH's in both its modes.

use crate::sandbox::{BENCH, Sandbox};

#[derive(Clone, Copy)]
struct Mpirun {
    flavour: &'static str,
    command: &'static str,
    /// Makes it place ranks on two hosts, and start both daemons here.
    two_hosts: &'static str,
    exchange: &'static str,
}

const OPEN_MPI: Mpirun = Mpirun {
    flavour: "openmpi",
    command: "mpirun.openmpi --allow-run-as-root --oversubscribe --mca pml ob1 --mca btl self,tcp",
    two_hosts: "--host node08:2,far:2 --mca plm_rsh_agent \"$PWD/src/rsh.sh\"",
    exchange: "PMIx",
};
const MPICH: Mpirun = Mpirun {
    flavour: "mpich",
    command: "mpirun.mpich",
    two_hosts: "-launcher fork -hosts node08,node09",
    exchange: "PMI-1",
};
const MPICH_BY_PORT: Mpirun = Mpirun { command: "mpirun.mpich -pmi-port", ..MPICH };

fn joins_again_and_again(Mpirun { command, two_hosts, exchange, .. }: Mpirun) {
    let sandbox = Sandbox::new();
    for hosts in ["", two_hosts] {
        sandbox.run(&format!("{command} {hosts} -np 3 ./rank join fork join join")).joined(3, 3, exchange);
        let over_tcp = format!("{command} {hosts} -np 3 env OXCCL_TRANSPORT=tcp OXCCL_SECRET=s ./rank join");
        sandbox.run(&over_tcp).joined(3, 1, exchange).says("OXCCL_TRANSPORT=tcp");
    }
}

fn shares_the_launcher_with_mpi(Mpirun { flavour, command, two_hosts, exchange }: Mpirun) {
    let sandbox = Sandbox::with_mpi(flavour);
    for steps in [
        "mpi_init join mpi_sum join mpi_end",
        "join mpi_init mpi_sum join mpi_end",
        "mpi_load join join mpi_init mpi_sum mpi_end",
        "mpi_load join join",
    ] {
        sandbox.run(&format!("{command} {two_hosts} -np 3 ./rank {steps}")).joined(3, 2, exchange);
    }
    let linked = "env LD_PRELOAD=./mpi.so ./rank mpi_init join mpi_sum mpi_end join";
    sandbox.run(&format!("{command} -np 2 {linked}")).joined(2, 2, "mpirun");
}

fn runs_the_command(Mpirun { command, exchange, .. }: Mpirun) {
    let sandbox = Sandbox::new();
    sandbox.run(&format!("{command} -np 1 {BENCH}")).says_times("ranks: 1 ", 1);
    sandbox.run(&format!("{command} -np 3 {BENCH}")).says_times("ranks: 3 ", 1);
    sandbox.fail(&format!("{command} -np 1 {BENCH} -n 2")).says("already a rank");
    sandbox.run(&format!("{command} -np 1 ./oxccl info")).says(exchange);
    sandbox.run(&format!("{command} -np 2 ./oxccl run -n 3 ./rank join")).joined(3, 2, "oxccl run");
}

fn reports_faults(Mpirun { command, two_hosts, .. }: Mpirun) {
    let sandbox = Sandbox::new();
    let absent = format!("{command} -np 1 env OXCCL_TIMEOUT=1s ./rank join : -np 1 sleep 5");
    sandbox.fail(&absent).says("timed out after 1 s (OXCCL_TIMEOUT), waiting for the launcher's barrier");
    let stranger = "-np 1 env OXCCL_SECRET=a OXCCL_TIMEOUT=20s ./rank join : -np 1 ./rank join";
    sandbox.fail(&format!("{command} {stranger}")).says("secret");
    // The sleep keeps the launcher from ending the others before they have spoken.
    let no_id = "-np 3 sh -c 'OXCCL_IFACE=absent0 ./rank join || { sleep 3; false; }'";
    sandbox.fail(&format!("{command} {two_hosts} {no_id}")).says("rank 0 could not make the job's id");
}

macro_rules! under_each {
    ($($test:ident),+) => {$(
        mod $test {
            #[test]
            #[ignore = "needs Open MPI"]
            fn open_mpi() {
                super::$test(super::OPEN_MPI);
            }

            #[test]
            #[ignore = "needs MPICH"]
            fn mpich() {
                super::$test(super::MPICH);
            }

            #[test]
            #[ignore = "needs MPICH"]
            fn mpich_by_port() {
                super::$test(super::MPICH_BY_PORT);
            }
        }
    )+};
}

under_each!(joins_again_and_again, shares_the_launcher_with_mpi, runs_the_command, reports_faults);

#[test]
#[ignore = "needs MPICH"]
fn a_link_that_has_been_closed_is_an_error() {
    let sandbox = Sandbox::with_mpi("mpich");
    sandbox.fail("mpirun.mpich -np 2 ./rank mpi_init mpi_end join").says("MPI_Finalize has closed the link");
    sandbox.fail("mpirun.mpich -np 2 sh -c './rank join && ./rank join'").says("serves one program a rank");
}

#[test]
#[ignore = "needs Open MPI"]
fn a_pmix_library_that_mpi_has_loaded_is_left_to_it() {
    let (sandbox, Mpirun { command, two_hosts, .. }) = (Sandbox::with_mpi("openmpi"), OPEN_MPI);
    // Open MPI 5 links it so.
    let rank = "env LD_PRELOAD='./mpi.so libpmix.so.2' ./rank join mpi_init mpi_sum mpi_end join";
    sandbox.run(&format!("{command} -np 3 {rank}")).joined(3, 2, "mpirun, with its variables");
    sandbox.fail(&format!("{command} {two_hosts} -np 3 {rank}")).says("between MPI_Init and MPI_Finalize");
    let with_address =
        format!("{command} {two_hosts} -np 3 env OXCCL_SECRET=s OXCCL_ADDR=node08:29400 {rank}");
    sandbox.run(&with_address).joined(3, 2, "mpirun, with its variables");
}

#[test]
#[ignore = "needs Open MPI"]
fn a_broken_pmix_library_is_named() {
    let sandbox = Sandbox::new();
    sandbox.write("libpmix.so.2", "");
    let script = format!("{} -np 2 env LD_LIBRARY_PATH=. ./rank join", OPEN_MPI.command);
    sandbox.fail(&script).says("needs its libpmix.so.2 on LD_LIBRARY_PATH");
}
