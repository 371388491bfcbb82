#!/usr/bin/env bash
# Runs the suites over verbs, in the guest: suites.sh FOLDER-OF-PROGRAMS FOLDER-OF-LIBFABRIC-2
set -euo pipefail

cp -r "$1" /run/programs
cd /run/programs
export FI_PROVIDER=verbs TEST_SIZES=3 TEST_SET_UPS=ofi TEST_SLOWDOWN=4 RUST_BACKTRACE=0

# Under emulation, all of these two would take a quarter of an hour.
CONTRACT=(abandon) FAULTS=(deaths:: shrink:: reused_buffers:: sharing::a_)
if [[ -n $TEST_VERBS_ALL ]]; then
    CONTRACT=(processes traffic:: process_guard::)
    # Those start hundreds of ranks or communicators, or make millions of calls. And a forked child has no verbs.
    FAULTS=(--skip descriptor --skip resources:: --skip endurance:: --skip a_child_makes_a_communicator)
fi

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

# suites HOW-TO-RUN
suites() {
    suite ./verbs --ignored --test-threads 1 --skip as_a_user
    suite as_user ./verbs --ignored as_a_user
    # These register 128 MiB.
    suite ./ofi --ignored "${CONTRACT[@]}"
    suite "$1" ./conformance --ignored over_ofi::
    suite "$1" ./faults "${FAULTS[@]}"
    NCCL_SOCKET_IFNAME="=lo" OXCCL_OFI_NICS=roce0 as_user ./driver ./libnccl-net.so 11 works "provider verbs on roce0"
}

echo "The system's libfabric, as root"
suites env
echo "libfabric 2, as an ordinary user"
LD_LIBRARY_PATH=$2 suites as_limited_user
