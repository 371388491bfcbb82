# shellcheck shell=bash
# Start-up under real launchers.

stage_launchers() {
    PATH=$PATH:/usr/sbin
    need iproute2 pkgconf openmpi-bin mpich libopenmpi-dev libmpich-dev libpmix-dev
    need slurmctld slurmd slurm-client munge pytorch
    { ((EUID == 0)) && unshare --net --mount --pid --uts --fork true; } ||
        missing "root, and leave to make namespaces"
    cargo test --locked --lib -- --ignored pmix::
    cargo test --locked --test launchers -- --ignored
}
