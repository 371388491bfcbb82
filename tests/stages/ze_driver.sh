# shellcheck shell=bash
# The Level Zero driver in tests/level-zero-driver.

# SYCL's runtime does these with its own objects: the first two at exit, the others under its legacy adapter.
readonly BREACHES_OF_SYCL="zeKernelDestroy: the context of this kernel has been destroyed
    zeModuleDestroy: the context of this module has been destroyed
    zeEventCreate: two threads are using the same handle
    zeEventHostSignal: the event's pool is not visible to the host
    zeEventHostSynchronize: the event's pool is not visible to the host"

stage_ze_driver() {
    local tests=$PWD/tests/level-zero-driver/tests
    need_ze_driver
    cd "$TARGET/level-zero-driver" || exit
    compile_to_spirv "$tests/kernels.cl" kernels.spv -cl-std=CL2.0
    compile_to_spirv "$tests/kernels.cl" f64.spv -cl-std=CL2.0 -DF64
    printf '#include "%s"\n' "$tests"/{main,traps,rings,replay,sharing}.cpp |
        c++ -std=c++17 -Wall -Werror -pthread -xc++ - -lze_loader -o traps
    echo "Under Debian's loader"
    ./traps
    echo "Under conda-forge's loader"
    LD_LIBRARY_PATH=$SYCL/lib ./traps
    c++ -std=c++17 -Wall -Werror -pthread -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING -DCL_TARGET_OPENCL_VERSION=300 \
        -isystem "$SYCL/include" "$tests/sycl.cpp" "$SYCL/lib/libsycl.so" -lze_loader -Wl,--allow-shlib-undefined -o sycl
    local -x LD_LIBRARY_PATH=$SYCL/lib ONEAPI_DEVICE_SELECTOR=level_zero:gpu ZE_TEST_DRIVER_DEVICES=2
    echo "SYCL's v2 adapter, on cards and then on composite devices"
    SYCL_UR_USE_LEVEL_ZERO_V2=1 timeout 120 ./sycl
    SYCL_UR_USE_LEVEL_ZERO_V2=1 ZE_TEST_DRIVER_TILES=2 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE timeout 120 ./sycl
    echo "SYCL's legacy adapter, on immediate lists and then on command queues"
    local -x ZE_TEST_DRIVER_OVERLOOK=$BREACHES_OF_SYCL
    SYCL_UR_USE_LEVEL_ZERO_V2=0 UR_L0_USE_IMMEDIATE_COMMANDLISTS=1 timeout 120 ./sycl
    SYCL_UR_USE_LEVEL_ZERO_V2=0 UR_L0_USE_IMMEDIATE_COMMANDLISTS=0 timeout 120 ./sycl
}

# Builds the driver, and makes it the only one that a loader finds.
need_ze_driver() {
    need sycl g++ libze-dev opencl-c-headers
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
