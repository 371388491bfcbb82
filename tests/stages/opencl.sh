# shellcheck shell=bash
# The OpenCL backend and its kernels, on two runtimes for CPUs.

stage_opencl() {
    local work=$TARGET/opencl module
    need clang-15 llvm-spirv-15 spirv-tools ocl-icd-opencl-dev pocl-opencl-icd sycl
    mkdir -p "$work"

    backends/opencl/kernels/build.sh "$work"
    for module in "$work"/*.spv; do
        cmp "$module" "backends/opencl/kernels/${module##*/}" ||
            die "the SPIR-V does not match its source: run backends/opencl/kernels/build.sh"
    done

    cargo build --locked
    ln -sf "$TARGET/debug/libccl.so" "$work/libccl.so.2"
    cc -Wall -Wextra -Werror examples/opencl/all_reduce.c -I bindings/c/include "$work/libccl.so.2" \
        "-Wl,-rpath,$work" -lOpenCL -o "$work/all_reduce"

    unset OCL_ICD_FILENAMES
    export POCL_CACHE_DIR=$work/pocl-cache
    OCL_ICD_VENDORS=pocl.icd test_opencl "SVM, source" in_device_memory on_uneven_hosts in_order::a_failed_call
    OCL_ICD_VENDORS=$SYCL/etc/OpenCL/vendors test_opencl "USM, SPIR-V" in_mixed_memory
}

# test_opencl PART-OF-THE-DESCRIPTION SET-UP...: the backend alone, then the conformance suite and programs.
# Every process loads a compiler, so the other set-ups run only if TEST_OPENCL_ALL is set.
test_opencl() (
    local set_ups=("${@:2}")
    [[ -z ${TEST_OPENCL_ALL:-} ]] || set_ups=("")
    echo "OpenCL with $1"
    TEST_OPENCL_EXPECT=$1 timeout 900 cargo test --locked --quiet --test opencl -- --ignored
    # It takes two thirds of the time that Intel's runtime spends compiling.
    export CL_CONFIG_USE_VECTORIZER=false
    cargo test --locked --quiet --test conformance -- --ignored "${set_ups[@]/#/opencl::}"
    timeout 300 "$TARGET/debug/oxccl" run -n 2 -- "$TARGET/opencl/all_reduce"
    timeout 300 "$TARGET/debug/oxccl" bench -n 2 --device opencl -b 4K -e 4M -f 1024 -w 1 --iters 2
)
