#!/usr/bin/env bash
# Runs the suites over verbs, in the guest: suites.sh root|user FOLDER-OF-PROGRAMS [FOLDER-OF-LIBFABRIC]
set -euo pipefail

# Each lookup of the host's files is a round trip through QEMU, and every rank makes a hundred when it starts.
keep_in_memory() {
    local file
    for file; do
        [[ ! -f $file ]] || { cp --parents --dereference "$file" /run/host && mount --bind "/run/host/$file" "$file"; }
    done
}

load_libfabric_from_memory() {
    local folder files=(/etc/{hosts,nsswitch.conf,resolv.conf,ld.so.cache})
    mkdir /run/host /run/lib /run/drivers
    # Only soft-RoCE's driver is loaded.
    echo "driver rxe" >/run/drivers/rxe.driver
    for folder in /etc/libibverbs.d ${1:+"$1/../etc/libibverbs.d"}; do
        [[ ! -d $folder ]] || mount --bind /run/drivers "$folder"
    done
    LD_LIBRARY_PATH=$1 LD_PRELOAD=libfabric.so.1 LD_TRACE_LOADED_OBJECTS=1 ./faults | awk '$2 == "=>" { print $3 }' |
        xargs cp --dereference --target-directory /run/lib
    keep_in_memory "${files[@]}" /lib64/ld-linux-x86-64.so.2
    # Otherwise each provider is also searched for in every folder of libraries.
    export LD_LIBRARY_PATH=/run/lib FI_PROVIDER_PATH=${1:-/usr/lib/x86_64-linux-gnu}/libfabric
}

# It may read the checkout, and has no other privilege.
as_user() {
    setpriv --reuid nobody --regid nogroup --clear-groups --{inh,ambient}-caps=+dac_read_search "$@"
}

# With the limit that most distributions give.
as_limited_user() (
    ulimit -l 8192
    as_user "$@"
)

# suite COMMAND...: it fails if no test has run.
suite() {
    echo "$*"
    "$@" --quiet | tee /run/log
    grep -q '^test result: ok\. [1-9]' /run/log
}

cp -r "$2" /run/programs
cd /run/programs
load_libfabric_from_memory "${3:-}"
export FI_PROVIDER=verbs TEST_SIZES=3 TEST_SET_UPS=ofi TEST_SLOWDOWN=4 TEST_GATHERS=5000 RUST_BACKTRACE=0
RUN="env"
[[ $1 == root ]] || RUN=as_limited_user
CONTRACT=(abandon)
[[ -z $TEST_VERBS_ALL ]] || CONTRACT=(processes traffic:: process_guard::)
# These measure a process's resources, which the provider and the emulator distort, or need hundreds of ranks or a million
# calls. And a forked child has no verbs.
FAULTS=(--skip descriptor --skip resources:: --skip a_million --skip a_child_makes_a_communicator)

suite ./verbs --ignored --test-threads 1 --skip as_a_user
suite as_user ./verbs --ignored as_a_user
(ulimit -l 64 && OXCCL_TRANSPORT=ofi as_user ./oxccl doctor -n 2 2>&1 || true) | grep -F 'is 64 KiB), with provider verbs on roce0'
# These register 128 MiB.
suite ./ofi --ignored "${CONTRACT[@]}"
NCCL_SOCKET_IFNAME="=lo" OXCCL_OFI_NICS=roce0 as_user ./driver ./libnccl-net.so 11 works "provider verbs on roce0"
# Many tests mostly sleep, so several run at once.
suite "$RUN" ./conformance --ignored --test-threads 2 over_ofi::
# Each NIC adds to every rank's start-up, which is most of these tests' time.
for nic in 1 2 3; do rdma link delete "roce$nic"; done
suite "$RUN" ./faults --test-threads 3 "${FAULTS[@]}"

[[ -n ${3:-} ]] || exit 0
echo "The plugin with device memory"
# libfabric offers FI_HMEM by a NIC's name. It was built without CUDA, and so refuses to register a dma-buf.
rdma dev set roce0 name mlx_roce0
export NCCL_SOCKET_IFNAME="=lo" NCCL_PROTO=Simple CUDA_MAPS_MEMORY=1 LD_LIBRARY_PATH=/run/lib:$PWD
as_user ./driver ./libnccl-net.so 11 stages "FI_HMEM, with host memory only: libfabric cannot register memory"
LD_LIBRARY_PATH=$PWD/mapped:$LD_LIBRARY_PATH as_user ./driver ./libnccl-net.so 11 direct "FI_HMEM, with device memory"
