# shellcheck shell=bash
# What can be checked of the CUDA backend with no GPU. tests/nvidia/cuda.sh does the rest.

stage_cuda() {
    local work=$TARGET/cuda
    need_package clang-15
    mkdir -p "$work"

    backends/cuda/kernels/build.sh "$work"
    cmp "$work/worker.ptx" backends/cuda/kernels/worker.ptx ||
        die "the PTX does not match its source: run backends/cuda/kernels/build.sh"

    # As in an application that links the driver through cudarc itself, with a toolkit of its choice.
    CUDARC_CUDA_VERSION=13040 cargo check --locked -p oxccl-cuda --features cudarc/dynamic-linking
}
