# shellcheck shell=bash
# Sourced by the first process of new network, mount, process and host-name namespaces, in a fresh folder.
set -euo pipefail

# Launchers take these names for two hosts. All addresses are on links that lead nowhere else.
hostname node08
printf '%s\n' '127.0.0.1 localhost' '10.77.0.8 node08' '10.77.0.9 node09' >hosts
mount --bind hosts /etc/hosts
mount -t tmpfs tmpfs /dev/shm
ip link set lo up
ip link add eth0 type veth peer name eth1
ip address add 10.77.0.8/24 dev eth0
ip address add 10.77.0.9/24 dev eth0
ip link set eth0 up
ip link set eth1 up

# Starts a cluster of both hosts. An argument is one more line of slurm.conf.
start_slurm() {
    local node
    export SLURM_CONF=$PWD/slurm.conf
    cat >"$SLURM_CONF" <<END
ClusterName=test
SlurmctldHost=node08
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
StateSaveLocation=$PWD/state
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/%n.pid
SlurmdSpoolDir=$PWD/%n
TmpFS=$PWD/tmp
SlurmdParameters=config_overrides
ProctrackType=proctrack/pgid
MpiDefault=none
MailProg=/bin/true
SchedulerParameters=batch_sched_delay=0
NodeName=node08 Port=6820 CPUs=4
NodeName=node09 Port=6821 CPUs=4
PartitionName=all Nodes=ALL Default=YES
${1:-}
END
    mkdir state tmp node08 node09
    mungekey --create --keyfile munge.key
    munged --force --key-file "$PWD/munge.key" --socket "$PWD/munge.socket" --pid-file "$PWD/munge.pid" \
        --log-file "$PWD/munge.log" --seed-file "$PWD/munge.seed"
    slurmctld -D &>slurmctld.log &
    until scontrol ping &>/dev/null; do sleep 0.1; done
    for node in node08 node09; do
        # The PMIx servers of two hosts must not share a folder.
        unshare --mount sh -c "mount -t tmpfs tmpfs tmp && exec slurmd -D -N $node" &>"$node.log" &
    done
    until [[ $(sinfo --noheader --format '%D %t') == "2 idle" ]]; do sleep 0.1; done
}
