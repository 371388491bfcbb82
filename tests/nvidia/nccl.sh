#!/usr/bin/env bash
# Runs unchanged PyTorch and CuPy on our libnccl.so.2, in two steps so that the GPU's machine needs no Rust:
#
#   tests/nvidia/nccl.sh build FOLDER   puts both C libraries and these scripts in FOLDER
#   FOLDER/nccl.sh FOLDER               needs PyTorch and CuPy; logs go to $OUT, or else to FOLDER
#
# Each job has two ranks on GPU 0, which NVIDIA's library would refuse. The jobs run side by side.
set -euo pipefail

# shellcheck source=tests/nvidia/ranks.sh
source "$(dirname "$0")/ranks.sh"

readonly SECONDS_A_JOB=50

build() {
    local folder name
    mkdir -p "$1"
    folder=$(realpath "$1")
    cd "$(dirname "$0")/../.."
    cargo build --locked --release -p oxccl-c -p oxccl-nccl
    for name in libccl libnccl; do
        strip -o "$folder/$name.so.2" "${CARGO_TARGET_DIR:-target}/release/$name.so"
    done
    cp tests/nvidia/{nccl.sh,ranks.sh,nccl_*.py} "$folder"
}

# has_symbols_for PACKAGE FILES: under LD_PRELOAD, one that we lack would be NVIDIA's or nobody's.
has_symbols_for() {
    local folder wanted lacking
    folder=$(python3 -c "import importlib.util as u; print(u.find_spec('$1').submodule_search_locations[0])")
    wanted=$(find "$folder" -name "$2" -exec nm --dynamic --undefined-only --format=just-symbols {} + |
        grep -E '^p?nccl' | sort -u)
    lacking=$(comm -23 - <(nm --dynamic --defined-only --format=just-symbols libnccl.so.2 | sort) <<<"$wanted")
    echo "$1 imports $(wc -w <<<"$wanted") of NCCL's symbols, and we lack: ${lacking:-none}"
    [[ -n $wanted && -z $lacking ]]
}

# one_rank RANK FOLDER SCRIPT [ARGUMENT...]
one_rank() {
    timeout -k 2 "$SECONDS_A_JOB" env "LD_PRELOAD=$PWD/libnccl.so.2" python3 -uB "$3" "$1" "$2" "${@:4}"
}

# job NAME SCRIPT [ARGUMENT...]
job() {
    local name=$1 rank failed=0
    run_ranks "$logs/nccl-$name" 'NCCL version .* on oxccl' -- one_rank "${@:2}" || failed=1
    echo "$name: $(grep -oE '^(ok|FAILED) .*' "$logs/nccl-$name-0.log" | paste -sd ,)"
    ((failed == 0)) || for rank in 0 1; do
        echo "The start of what went wrong on rank $rank:"
        grep -v ' info: \|^ok \|^begin ' "$logs/nccl-$name-$rank.log" | cut -c -250 | sed -n 1,12p
    done
    return "$failed"
}

run() {
    local jobs=() names=(bound lazy polled cupy) index failed=0
    logs=$(realpath "${OUT:-$1}")
    cd "$1"
    export NCCL_DEBUG=INFO NCCL_SOCKET_IFNAME=lo OXCCL_WARN_AFTER=5s OXCCL_TIMEOUT=20s OMP_NUM_THREADS=1

    job bound nccl_torch.py bound >"$logs/nccl-bound.txt" &
    jobs+=($!)
    job lazy nccl_torch.py lazy >"$logs/nccl-lazy.txt" &
    jobs+=($!)
    TORCH_NCCL_USE_COMM_NONBLOCKING=1 PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True \
        job polled nccl_torch.py bound >"$logs/nccl-polled.txt" &
    jobs+=($!)
    job cupy nccl_cupy.py >"$logs/nccl-cupy.txt" &
    jobs+=($!)

    has_symbols_for torch 'libtorch*.so' || failed=1
    has_symbols_for cupy_backends 'nccl*.so' || failed=1
    for index in "${!jobs[@]}"; do
        wait "${jobs[index]}" || failed=1
        cat "$logs/nccl-${names[index]}.txt"
    done
    return "$failed"
}

case "$# ${1:-}" in
"2 build") build "$2" ;;
"1 "[!-]*) run "$1" ;;
*) echo "usage: $0 build FOLDER | FOLDER" >&2 && exit 2 ;;
esac
