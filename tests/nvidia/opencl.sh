#!/usr/bin/env bash
# Tests and times the OpenCL backend on an NVIDIA GPU, in two steps so that its machine needs no Rust:
#
#   tests/nvidia/opencl.sh build FOLDER   puts the programs, and this script, in FOLDER
#   FOLDER/opencl.sh run                  needs the NVIDIA driver, an OpenCL loader, and PyTorch for Gloo
#
# It fails if a test does, if a sum reaches less than 80% of a copy's bandwidth, or if an all-reduce of
# 64 MiB between two processes is not three times as fast as Gloo's.
set -euo pipefail

readonly BYTES=$((64 << 20))

build() {
    local folder name path
    mkdir -p "$1"
    folder=$(realpath "$1")
    cd "$(dirname "$0")/../.."
    # Not a release build, since the device sets the pace.
    cargo build --locked --test opencl --test conformance --bench bandwidth --bin oxccl \
        --message-format json-render-diagnostics |
        sed -nE 's/.*"name":"(opencl|conformance|bandwidth|oxccl)".*"executable":"([^"]+)".*/\1 \2/p' |
        while read -r name path; do strip -o "$folder/$name" "$path"; done
    cp tests/nvidia/{opencl.sh,gloo.py} "$folder"
}

run() {
    cd "$(dirname "$0")"
    # Only NVIDIA's driver, whichever of the loaders is here.
    mkdir -p vendors
    echo libnvidia-opencl.so.1 >vendors/nvidia.icd
    export OCL_ICD_VENDORS=$PWD/vendors/ TEST_OPENCL_EXPECT=NVIDIA
    unset OCL_ICD_FILENAMES
    nvidia-smi --query-gpu name,driver_version --format csv,noheader

    ./opencl --ignored --quiet --test-threads 4
    ./bandwidth | tee bandwidth.txt
    ./oxccl bench -n 2 --device opencl -b 1K -e "$BYTES" -f 16 --iters 30 | tee oxccl.txt
    GLOO_SOCKET_IFNAME=lo python3 -m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 \
        gloo.py "$BYTES" | tee gloo.txt
    ./conformance --ignored --quiet --test-threads 4 opencl::

    awk '$2 == "sum" && $4 == 0 && (!worst || $6 + 0 < worst) { worst = $6 + 0 }
        END { print "The slowest aligned sum has " worst "% of the bandwidth of a copy."; exit worst < 80 }' \
        bandwidth.txt
    awk -v bytes="$BYTES" '$1 == bytes { ours = $10 } $1 == "Gloo" { gloo = $3 }
        END { print "The all-reduce is " gloo / ours " times as fast as Gloo."; exit !ours || gloo < 3 * ours }' \
        oxccl.txt gloo.txt
}

case "${1:-} $#" in
"build 2") build "$2" ;;
"run 1") run ;;
*) echo "usage: $0 build FOLDER | run" >&2 && exit 2 ;;
esac
