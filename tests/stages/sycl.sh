# shellcheck shell=bash
# The SYCL bridge, under Intel's SYCL runtime.

# Builds what a SYCL program on Intel's OpenCL must preload, and prints its path.
keep_queues() {
    cc -shared -fPIC "${ROOT:-.}/bindings/sycl/tests/keep_queues.c" "$SYCL/lib/libOpenCL.so.1" \
        "-Wl,-rpath,$SYCL/lib" -o "$TARGET/keep_queues.so"
    echo "$TARGET/keep_queues.so"
}

stage_sycl() {
    local out=$TARGET/sycl
    ROOT=$PWD OXCCL=$TARGET/debug/oxccl
    need intel-opencl-icd
    need_ze_driver
    cargo build --locked
    rm -rf "$out"
    mkdir -p "$out/lib" "$out/unbridged"
    ln -s "$TARGET/debug/libccl.so" "$out/lib/libccl.so.2"
    ln -s "$TARGET/debug/libccl.so" "$out/unbridged/libccl.so.2"
    # The capture-mode driver writes its files into the working folder.
    cd "$out" || exit

    SYCL_ROOT=$out CMPLR_ROOT='' "$ROOT/bindings/sycl/build.sh" lib | grep 'is not built'
    SYCL_ROOT='' CMPLR_ROOT=$SYCL "$ROOT/bindings/sycl/build.sh" lib
    # The test driver takes no later SPIR-V.
    local icpx=("$SYCL/bin/icpx" -fsycl -Xspirv-translator --spirv-max-version=1.2)
    link_to_ccl program "${icpx[@]}" "$ROOT/bindings/sycl/tests/program.cpp"
    link_to_ccl example "${icpx[@]}" "$ROOT/examples/sycl/all_reduce.cpp"
    link_to_ccl device_api "${icpx[@]}" -I "$ROOT/bindings/cpp/include" "$ROOT/tests/suites/device-api/sycl.cpp"
    link_to_ccl fused "${icpx[@]}" -DNDEBUG -I "$ROOT/bindings/cpp/include" "$ROOT/examples/fused/sycl.cpp"
    link_to_ccl cpu cc "$ROOT/bindings/sycl/tests/cpu.c"
    link_to_ccl handles cc "$ROOT/bindings/sycl/tests/handles.c" -lze_loader

    export LD_LIBRARY_PATH=$out/lib:$SYCL/lib OCL_ICD_VENDORS=$SYCL/etc/OpenCL/vendors
    ./cpu
    ./handles
    sycl_on_opencl
    sycl_on_the_test_driver
    sycl_device_api
    sycl_on_capture pvc HardwareInfoOverride=8x8x8
}

# link_to_ccl OUTPUT COMMAND...
link_to_ccl() {
    "${@:2}" -O1 -Wall -Wextra -Werror -I "$ROOT/bindings/c/include" lib/libccl.so.2 -o "$1"
}

sycl_on_opencl() {
    local -x ONEAPI_DEVICE_SELECTOR=opencl:cpu SYCL_CACHE_PERSISTENT=1 SYCL_CACHE_DIR=$PWD/cache LD_PRELOAD
    LD_PRELOAD=$(keep_queues)
    LD_LIBRARY_PATH=$PWD/unbridged:$SYCL/lib ./program unbridged
    TEST_PEERS_MAP=1 ./program threads 3
    SYCL_QUEUE_THREAD_POOL_SIZE=3 ./program threads 3 between_host_tasks
    sycl_on_two_hosts
    timeout 240 "$OXCCL" run -n 2 -- ./example
}

sycl_on_the_test_driver() {
    local -x ONEAPI_DEVICE_SELECTOR=level_zero:gpu ZE_TEST_DRIVER_OVERLOOK=$BREACHES_OF_SYCL ZE_TEST_DRIVER_DEVICES=3
    local -x SYCL_UR_USE_LEVEL_ZERO_V2
    for SYCL_UR_USE_LEVEL_ZERO_V2 in 1 0; do
        echo "With SYCL_UR_USE_LEVEL_ZERO_V2=$SYCL_UR_USE_LEVEL_ZERO_V2: processes, threads, and no peer access"
        TEST_PEERS_MAP=1 "$OXCCL" run -n 3 -- ./program launched
        TEST_PEERS_MAP=1 ./program threads 2
        ZE_TEST_DRIVER_WITHOUT=peer-access "$OXCCL" run -n 2 -- ./program launched
        sycl_on_two_hosts
    done
    echo "On command queues, on composite devices, and with threads on one device"
    SYCL_UR_USE_LEVEL_ZERO_V2=0 UR_L0_USE_IMMEDIATE_COMMANDLISTS=0 "$OXCCL" run -n 2 -- ./program launched
    SYCL_UR_USE_LEVEL_ZERO_V2=1
    ZE_TEST_DRIVER_TILES=2 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE "$OXCCL" run -n 2 -- ./program launched
    ZE_TEST_DRIVER_DEVICES=1 ./program threads 2
    timeout 240 "$OXCCL" run -n 2 -- ./example
}

sycl_device_api() {
    local -x ONEAPI_DEVICE_SELECTOR=level_zero:gpu ZE_TEST_DRIVER_OVERLOOK=$BREACHES_OF_SYCL ZE_TEST_DRIVER_DEVICES=3
    local -x OXCCL_LOG=off OXCCL_IFACE=lo
    echo "Kernels that put, signal and wait: in threads, in processes, and on two hosts"
    ./device_api threads 2
    "$OXCCL" run -n 3 -- ./device_api
    # shellcheck disable=SC2016 # Each rank expands it.
    "$OXCCL" run -n 3 -- sh -c 'OXCCL_HOST_ID=$((OXCCL_RANK / 2)) exec ./device_api'
    ZE_TEST_DRIVER_WITHOUT=peer-access "$OXCCL" run -n 2 -- ./device_api refused "cannot map the memory of rank 1"
    ZE_TEST_DRIVER_DEVICES=1 ./device_api threads 2 refused "take turns on one GPU"
    timeout 240 "$OXCCL" run -n 3 -- ./fused
}

# The first has two ranks.
sycl_on_two_hosts() {
    echo "On two hosts"
    # shellcheck disable=SC2016 # Each rank expands it.
    OXCCL_IFACE=lo "$OXCCL" run -n 3 -- sh -c 'OXCCL_HOST_ID=$((OXCCL_RANK / 2)) exec ./program launched'
}

# sycl_on_capture CHIP SETTING...: Intel's own driver takes the commands, and runs none.
sycl_on_capture() {
    echo "Intel's driver, capturing for $1"
    # In this mode the driver crashes if SYCL makes memory resident on a peer.
    env -u ZE_ENABLE_ALT_DRIVERS ONEAPI_DEVICE_SELECTOR=level_zero:gpu UR_L0_USM_RESIDENT=0 NEOReadDebugKeys=1 \
        SetCommandStreamReceiver=1 CreateMultipleRootDevices=2 "ProductFamilyOverride=$1" "${@:2}" ./program unexecuted
    rm -- *.aub
}
