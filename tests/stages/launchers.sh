# shellcheck shell=bash
# Start-up under real launchers.

stage_launchers() {
    PATH=$PATH:/usr/sbin
    need_system ip iproute2
    need_system pkg-config pkg-config
    need_system mpirun.openmpi openmpi-bin
    need_system mpirun.mpich mpich
    need_package libopenmpi-dev libmpich-dev libpmix-dev
    need_system slurmctld slurmctld
    need_system slurmd slurmd
    need_system srun slurm-client
    need_system munged munge
    need_conda torchrun 'pytorch=*=cpu_generic*'
    { ((EUID == 0)) && unshare --net --mount --pid --uts --fork true; } ||
        missing "root, and leave to make namespaces"
    cargo test --locked --lib -- --ignored pmix::
    cargo test --locked --test launchers -- --ignored
}
