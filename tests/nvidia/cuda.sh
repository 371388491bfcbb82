#!/usr/bin/env bash
# Tests and times everything for NVIDIA's GPUs, in two steps so that the GPU's machine needs no Rust:
#
#   tests/nvidia/cuda.sh build FOLDER   puts the programs, and these scripts, in FOLDER
#   FOLDER/cuda.sh run [PART...]        needs nvcc, NCCL with its header, PyTorch and CuPy
#
# Logs go to $OUT, or else to FOLDER/logs. It fails if a test does, or if an all-reduce between two processes
# takes 60 us at 1 KiB, or has less than 70% of a copy's bandwidth at 1 GiB.
set -euo pipefail

readonly PARTS=(timing backend bench nccl package plugin conformance apart)
readonly SIZES=(1024 $((4 << 20)) $((64 << 20)) $((1 << 30)))

build() {
    local folder name path
    mkdir -p "$1"
    folder=$(realpath "$1")
    cd "$(dirname "$0")/../.."
    cargo test --locked --no-run --test cuda --test conformance --message-format json-render-diagnostics |
        sed -nE 's/.*"name":"(cuda|conformance)".*"executable":"([^"]+)".*/\1 \2/p' |
        while read -r name path; do strip -o "$folder/$name" "$path"; done
    cargo build --locked --bin oxccl
    strip -o "$folder/oxccl" "${CARGO_TARGET_DIR:-target}/debug/oxccl"
    tests/nvidia/nccl.sh build "$folder/nccl"
    tests/nvidia/plugin.sh build "$folder/plugin"
    tests/nvidia/package.sh "$folder/package"
    cp tests/nvidia/{cuda.sh,timing.cu,gloo.py} "$folder"
}

part_backend() {
    ./cuda --include-ignored --quiet
    ./conformance --ignored --quiet --test-threads 8 cuda::pending
}

part_bench() {
    ./oxccl info | grep -i cuda
    ./oxccl bench all -n 3 --device cuda -s 1K,4M --iters 5 | grep -v '^#'
}

part_conformance() {
    ./conformance --ignored --test-threads 8 cuda:: --skip cuda::pending --skip cuda::as_if_apart
}

# Its kernels wait on the GPU, which would slow every other test.
part_apart() {
    ./conformance --ignored --test-threads 1 cuda::as_if_apart
}

part_nccl() { OUT=$logs nccl/nccl.sh nccl; }
part_package() { OUT=$logs python3 package/torch_backend.py; }
part_plugin() { OUT=$logs plugin/plugin.sh plugin; }

part_timing() {
    export NCCL_SOCKET_IFNAME=lo GLOO_SOCKET_IFNAME=lo NCCL_IB_DISABLE=1 NCCL_NET_PLUGIN=none
    nvcc -O2 -arch=native -o timing timing.cu -lnccl
    echo "library bytes alone with-a-producer copy (microseconds)"
    LD_LIBRARY_PATH=$PWD/nccl ./timing "${SIZES[@]}" | sed 's/^/oxccl /' | tee oxccl.txt
    ./timing "${SIZES[@]}" | sed 's/^/NCCL /'
    python3 -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 gloo.py "${SIZES[@]}"
    awk '$2 == 1024 { short = $3 } $2 == 2 ^ 30 { share = 100 * $5 / $3 }
        END { printf "1 KiB takes %s us, and 1 GiB has %d%% of the bandwidth of a copy.\n", short, share
              exit !(short && short < 60 && share >= 70) }' oxccl.txt
}

run() {
    local part started status failed=0
    cd "$(dirname "$0")"
    logs=$(realpath -m "${OUT:-logs}")
    mkdir -p "$logs"
    nvidia-smi --query-gpu name,driver_version --format csv,noheader
    (($# > 0)) || set -- "${PARTS[@]}"
    for part; do
        [[ " ${PARTS[*]} " == *" $part "* ]] || { echo "there is no part '$part'; there are: ${PARTS[*]}" >&2 && exit 2; }
    done
    for part; do
        started=$SECONDS
        # Not `part || ...`, which would turn off -e inside the part.
        set +e
        (
            set -e
            "part_$part"
        ) &>"$logs/$part.log"
        status=$?
        set -e
        grep -v '\.\.\. ok$\|^$' "$logs/$part.log" | tail -n 40 || true
        if ((status == 0)); then status=ok; else status=FAILED failed=1; fi
        echo "== $part: $status, $((SECONDS - started)) s"
    done
    exit "$failed"
}

case "${1:-} $#" in
"build 2") build "$2" ;;
"run "*) run "${@:2}" ;;
*) echo "usage: $0 build FOLDER | run [PART...]" >&2 && exit 2 ;;
esac
