# shellcheck shell=bash
# The GPU kernels, and what can be checked of the CUDA backend with no GPU. tests/nvidia/cuda.sh does the rest.

stage_cuda() {
    local work=$TARGET/cuda image
    need clang-15 llvm-15 llvm-spirv-15 spirv-tools
    mkdir -p "$work"

    backends/gpu/kernels/build.sh "$work"
    for image in kernels.ptx kernels.spv; do
        cmp "$work/$image" "backends/gpu/kernels/$image" ||
            die "$image does not match its source: run backends/gpu/kernels/build.sh"
    done

    # As in an application that links the driver through cudarc itself, with a toolkit of its choice.
    CUDARC_CUDA_VERSION=13040 cargo check --locked -p oxccl-cuda --features cudarc/dynamic-linking
}
