#!/usr/bin/env bash
# Runs NVIDIA's NCCL over libnccl-net.so, in two steps so that the GPU's machine needs no Rust:
#
#   tests/nvidia/plugin.sh build FOLDER   puts the plugin, libfabric and these scripts in FOLDER
#   FOLDER/plugin.sh FOLDER               needs PyTorch with NCCL; logs go to $OUT, or else to FOLDER
#
# Two ranks share GPU 0. Each claims a host of its own, so NCCL sends over loopback.
set -euo pipefail

# shellcheck source=tests/nvidia/ranks.sh
source "$(dirname "$0")/ranks.sh"

readonly SIZES=(1024 $((4 << 20)) $((64 << 20)))

build() {
    local folder libfabric library
    mkdir -p "$1/libfabric"
    folder=$(realpath "$1")
    cd "$(dirname "$0")/../.."
    libfabric=$PWD/.tools/libfabric/lib
    [[ -e $libfabric/libfabric.so.1 ]] || tests/run.sh nccl_net
    cargo build --locked --release -p oxccl-nccl-net
    strip -o "$folder/libnccl-net.so" "${CARGO_TARGET_DIR:-target}/release/libnccl_net.so"
    # PyTorch keeps the system's libgcc.
    for library in "$libfabric/libfabric.so.1" $(ldd "$libfabric/libfabric.so.1" | awk '/\.tools\// && !/libgcc/ { print $3 }'); do
        cp --dereference "$library" "$folder/libfabric/"
    done
    cp tests/nvidia/{plugin.sh,ranks.sh,plugin.py} "$folder"
}

# one_rank RANK FOLDER
one_rank() {
    NCCL_HOSTID=host$1 timeout -k 2 25 python3 plugin.py "$1" "$2/store" "${SIZES[@]}"
}

# job NAME PATTERN-OF-THE-LOG...
job() {
    local name=$1 failed=0
    run_ranks "$logs/plugin-$name" "${@:2}" "right results" -- one_rank || failed=1
    grep -hE -m 4 'NET/oxccl :|Using network|right results' "$logs/plugin-$name-0.log" || true
    ((failed == 0)) || tail -n 15 "$logs/plugin-$name"-[01].log
    return "$failed"
}

time_of() {
    sed -nE "s/.*time $2 ([0-9]+).*/\1/p" "$logs/plugin-$1-0.log"
}

run() {
    local size broken failed=0
    logs=$(realpath "${OUT:-$1}")
    cd "$1"
    export NCCL_DEBUG=INFO NCCL_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_RAS_ENABLE=0 FI_PROVIDER=tcp
    export NCCL_NET_PLUGIN=$PWD/libnccl-net.so
    unset NCCL_NET NCCL_DEBUG_FILE NCCL_DEBUG_SUBSYS

    LD_LIBRARY_PATH=$PWD/libfabric${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} job oxccl \
        'NET/oxccl : Using \[0\] libfabric .*provider tcp' 'Using network oxccl' 'via NET/oxccl/0' || failed=1

    # With no libfabric that loads, the plugin must leave the job to NCCL's own sockets.
    broken=$(mktemp -d)
    : >"$broken/libfabric.so.1"
    LD_LIBRARY_PATH=$broken${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH} job sockets \
        'plugin cannot be used: cannot load libfabric' 'Using network Socket' 'via NET/Socket/0' || failed=1
    rm -r "$broken"

    printf '%10s %12s %12s\n' bytes "plugin, us" "sockets, us"
    for size in "${SIZES[@]}"; do
        printf '%10s %12s %12s\n' "$size" "$(time_of oxccl "$size")" "$(time_of sockets "$size")"
    done
    return "$failed"
}

case "$# ${1:-}" in
"2 build") build "$2" ;;
"1 "[!-]*) run "$1" ;;
*) echo "usage: $0 build FOLDER | FOLDER" >&2 && exit 2 ;;
esac
