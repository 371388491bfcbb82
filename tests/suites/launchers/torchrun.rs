//! PyTorch's `torchrun`.

use crate::sandbox::{BENCH, Sandbox};

const TORCHRUN: &str = "torchrun --no-python";

#[test]
#[ignore = "needs PyTorch"]
fn one_host() {
    let output = Sandbox::new().run(&format!(
        "{TORCHRUN} --standalone --nproc-per-node 3 sh -ec './rank join join; {BENCH}
            OXCCL_TRANSPORT=tcp ./rank join'"
    ));
    output.says_times("joined as 2 of 3", 3).says_times("started by torchrun", 4);
    output.says_times("ranks: 3 ", 1).says("OXCCL_TRANSPORT=tcp");
}

#[test]
#[ignore = "needs PyTorch"]
fn two_jobs_of_two_agents_on_neighbouring_ports() {
    let sandbox = Sandbox::new();
    let wait = "touch $MASTER_PORT.$RANK; until [ $(ls 2950?.? | wc -l) = 8 ]; do sleep 0.1; done";
    sandbox.write(
        "together",
        &format!("{wait}; OXCCL_SECRET=s OXCCL_HOST_ID=$GROUP_RANK exec ./rank join join"),
    );
    let output = sandbox.run(&format!(
        "for port in 29500 29501; do for node in 0 1; do
            {TORCHRUN} --nnodes 2 --node-rank $node --master-addr node08 --master-port $port \
                --nproc-per-node 2 sh together &
            agents+=($!)
        done; done
        for agent in ${{agents[@]}}; do wait $agent; done"
    ));
    output.joined(4, 4, "torchrun");
}

#[test]
#[ignore = "needs PyTorch"]
fn a_restart_in_the_middle_of_a_start_up() {
    let sandbox = Sandbox::new();
    sandbox
        .write("flaky", "[ $RANK$TORCHELASTIC_RESTART_COUNT = 10 ] && sleep 1 && exit 1; exec ./rank join");
    let output =
        sandbox.run(&format!("{TORCHRUN} --standalone --nproc-per-node 2 --max-restarts 1 sh flaky"));
    output.says_times("joined as 0 of 2", 1).says_times("joined as 1 of 2", 1);
}

#[test]
#[ignore = "needs PyTorch and Slurm"]
fn inside_srun() {
    let agent =
        format!("{TORCHRUN} --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node08");
    Sandbox::new()
        .run(&format!("start_slurm; OXCCL_SECRET=s srun --mpi=pmix -N 2 {agent} ./rank join"))
        .joined(4, 1, "torchrun");
}
