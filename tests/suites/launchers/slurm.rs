//! `srun`, on a cluster of two `slurmd`.

use crate::sandbox::{BENCH, Sandbox};

const VARIABLES: &str = "srun, with its variables";

#[test]
#[ignore = "needs Slurm"]
fn each_plugin_on_one_host_and_on_two() {
    for (plugin, launcher) in [("none", VARIABLES), ("pmi2", "PMI-1"), ("pmix", "PMIx")] {
        let srun = format!("srun --mpi={plugin} -n 3");
        // An exchange stands in for the secret.
        let secret = if launcher == VARIABLES { "OXCCL_SECRET=s" } else { "" };
        let output = Sandbox::new().run(&format!(
            "start_slurm
            {srun} -N 1 ./rank join fork join
            {secret} {srun} -N 2 ./rank join fork join
            OXCCL_TRANSPORT=tcp OXCCL_SECRET=s {srun} -N 2 ./rank join"
        ));
        output.joined(3, 5, launcher).says("OXCCL_TRANSPORT=tcp").says_times("error", 0);
    }
}

#[test]
#[ignore = "needs Slurm"]
fn with_no_exchange_and_no_secret_two_hosts_are_refused() {
    Sandbox::new().fail("start_slurm; srun --mpi=none -N 2 ./rank join").says("needs a secret");
}

#[test]
#[ignore = "needs Slurm"]
fn steps_that_run_at_once_do_not_mix() {
    let sandbox = Sandbox::new();
    // Rank 0 of each step listens while the other steps' clients arrive.
    sandbox.write("late", "[ $SLURM_PROCID = 0 ] || sleep 2; exec ./rank join");
    let step = |hosts| format!("srun --overlap -N {hosts} -n 2 sh late &\n");
    sandbox.write("steps", &([1, 1, 2, 2].map(step).concat() + "wait"));
    sandbox.run("start_slurm; OXCCL_SECRET=s salloc -N 2 -n 8 sh steps").joined(2, 4, VARIABLES);
}

#[test]
#[ignore = "needs Slurm"]
fn rank_0_listens_on_a_reserved_port() {
    let sandbox = Sandbox::new();
    let wait = "until ss -Hltn | grep -q ':1200[0-9] '; do sleep 0.1; done";
    sandbox.write("watch", &format!("[ $SLURM_PROCID = 0 ] || {wait}; exec ./rank join"));
    let script = "start_slurm MpiParams=ports=12000-12009; OXCCL_SECRET=s srun --resv-ports=2 -N 2 sh watch";
    sandbox.run(script).joined(2, 1, VARIABLES);
}

#[test]
#[ignore = "needs Slurm"]
fn a_batch_script_is_not_a_launch() {
    let sandbox = Sandbox::new();
    let exports = "export WORLD_SIZE=3 MASTER_ADDR=node08 MASTER_PORT=29500";
    sandbox.write("batch", &format!("#!/bin/sh -e\n{exports}\n./rank join\n{BENCH} -n 2\nsrun {BENCH}\n"));
    // A job inherits the variables of the step that has submitted it.
    let output = sandbox.run(
        "start_slurm
        sbatch --wait -N 1 -n 3 -o alone batch || true
        srun -n 1 sbatch --wait -N 1 -n 3 -o nested batch || true
        cat alone nested",
    );
    output.says_times("joined as 0 of 1\n", 2).says_times("ranks: 2 ", 2).says_times("ranks: 3 ", 2);
}

#[test]
#[ignore = "needs Slurm"]
fn an_interactive_shell_is_not_a_launch() {
    let output = Sandbox::new().run(
        "start_slurm LaunchParameters=use_interactive_step$'\\n'InteractiveStepOptions='\"--interactive ./oxccl info\"'
        salloc -n 3
        script -qec 'srun --pty ./oxccl info' /dev/null | tr -d '\\r'",
    );
    output.says_times("Launcher\n  none\n", 2);
}

#[test]
#[ignore = "needs Slurm and MPICH"]
fn pmi2_is_left_to_mpi() {
    let output = Sandbox::with_mpi("mpich").run(
        "start_slurm
        export OXCCL_SECRET=s
        srun --mpi=pmi2 -N 2 ./rank mpi_init join mpi_sum mpi_end join
        srun --mpi=pmi2 -N 2 ./rank mpi_load join mpi_init mpi_sum mpi_end",
    );
    output.joined(2, 3, VARIABLES);
}

#[test]
#[ignore = "needs Slurm and MPICH"]
fn mpi_that_is_loaded_too_late_for_pmi2_does_not_hang() {
    let script = "start_slurm; srun --mpi=pmi2 -N 2 ./rank join mpi_init mpi_sum";
    Sandbox::with_mpi("mpich").fail(script).joined(2, 1, "PMI-1");
}

#[test]
#[ignore = "needs Slurm and Open MPI"]
fn pmix_is_shared_with_mpi() {
    let output = Sandbox::with_mpi("openmpi").run(
        "start_slurm
        export OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,tcp
        srun --mpi=pmix -N 2 ./rank mpi_init join mpi_sum mpi_end
        srun --mpi=pmix -N 2 ./rank join mpi_init mpi_sum join mpi_end",
    );
    output.joined(2, 3, "PMIx");
}

#[test]
#[ignore = "needs Slurm"]
fn without_a_pmix_library_the_variables_serve() {
    let sandbox = Sandbox::new();
    sandbox.write("libpmix.so.2", "");
    sandbox
        .run("start_slurm; srun --mpi=pmix -N 2 env OXCCL_SECRET=s LD_LIBRARY_PATH=. ./rank join")
        .joined(2, 1, VARIABLES);
}

#[test]
#[ignore = "needs Slurm, MPICH and Open MPI"]
fn a_launcher_inside_slurm_wins() {
    for plugin in ["pmi2", "pmix"] {
        let output = Sandbox::new().run(&format!(
            "start_slurm
            export SLURM_MPI_TYPE={plugin}
            salloc -N 2 -n 8 mpirun.mpich -np 3 -ppn 2 ./rank join
            salloc -N 2 -n 8 mpirun.openmpi --allow-run-as-root -np 4 --map-by node ./rank join
            srun -N 2 ./oxccl run -n 2 ./rank join"
        ));
        output.joined(3, 1, "PMI-1").joined(4, 1, "PMIx").joined(2, 2, "oxccl run");
    }
}
