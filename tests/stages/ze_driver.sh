# shellcheck shell=bash
# The Level Zero driver in tests/level-zero-driver.

stage_ze_driver() {
    local tests=$PWD/tests/level-zero-driver/tests
    need_ze_driver
    cd "$TARGET/level-zero-driver" || exit
    compile_to_spirv "$tests/kernels.cl" kernels.spv
    compile_to_spirv "$tests/kernels.cl" f64.spv -DF64
    c++ -std=c++17 -Wall -Werror -pthread "$tests/traps.cpp" -lze_loader -o traps
    echo "Under Debian's loader"
    ./traps
    echo "Under conda-forge's loader"
    LD_LIBRARY_PATH=$SYCL/lib ./traps
}

# Builds the driver, and makes it the only one that a loader finds.
need_ze_driver() {
    need_sycl
    need_system c++ g++
    need_package libze-dev opencl-c-headers
    tests/level-zero-driver/build.sh "$TARGET/level-zero-driver" "$SYCL/lib/intel-ocl-cpu/libintelocl.so"
    export ZE_ENABLE_ALT_DRIVERS=$TARGET/level-zero-driver/libze_test_driver.so
    # The OpenCL runtime needs a newer C++ library than the system's, which a loader would bring in first.
    ln -sf "$SYCL/lib/libstdc++.so.6" "$TARGET/level-zero-driver"
    export LD_LIBRARY_PATH=$TARGET/level-zero-driver${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# compile_to_spirv SOURCE OUTPUT OPTION...
compile_to_spirv() {
    "$SYCL/bin/compiler/clang" -c -target spir64 -cl-std=CL1.2 -O2 -emit-llvm "${@:3}" "$1" -o - |
        "$SYCL/bin/compiler/llvm-spirv" --spirv-max-version=1.2 -o "$2"
}
