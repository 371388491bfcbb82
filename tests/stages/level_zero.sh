# shellcheck shell=bash
# The Level Zero backend: on Intel's driver with no GPU, on the test driver, and on a real GPU.

# Intel's driver keeps one order for all the queues of an engine, so two streams on it cannot both be held
# for one call. This scenario does that.
readonly ON_SHARED_RINGS=(--skip split_communicators)

stage_level_zero() {
    need_package intel-opencl-icd libze-dev bindgen
    need_component rustfmt fmt
    need_sycl
    backends/level-zero/sys/generate.sh | diff - backends/level-zero/sys/src/generated.rs ||
        die "the bindings are not what backends/level-zero/sys/generate.sh prints"
    build_for_level_zero
    cc -Wall -Wextra -Werror examples/level-zero/all_reduce.c -I bindings/c/include "$WORK/libccl.so.2" \
        "-Wl,-rpath,$WORK" -lze_loader -o "$WORK/all_reduce"

    export ZE_ENABLE_VALIDATION_LAYER=1 ZE_ENABLE_PARAMETER_VALIDATION=1
    compile_for_chip pvc fold fold_f64
    compile_for_chip dg2 fold
    compile_for_chip tgllp fold
    capture pvc HardwareInfoOverride=8x8x8
    # This made-up chip has no compute-only engine, but would have one as its default.
    capture dg2 HardwareInfoOverride=8x4x16 NodeOrdinal=0
    capture tgllp

    need_ze_driver
    export ZE_TEST_DRIVER_DEVICES=2 ZE_TEST_DRIVER_IMPORT_LOG=$WORK/imports
    echo "Under Debian's loader"
    passes "$BACKEND" --test-threads 1 accepted:: streams:: --skip cannot_be_held
    echo "Under conda-forge's loader"
    export LD_LIBRARY_PATH=$SYCL/lib
    backend_on_the_test_driver
    suite_on_the_test_driver
}

# Not part of a full run: it is for the owner of an Intel GPU.
stage_intel_gpu() {
    build_for_level_zero
    "$TARGET/debug/oxccl" info
    passes "$BACKEND" --test-threads 1 results:: streams:: --skip lost --skip cannot_be_held --skip a_released
    passes "$SUITE" --test-threads 1 level_zero:: "${ON_SHARED_RINGS[@]}"
    timeout 600 "$TARGET/debug/oxccl" bench -n 2 --device level-zero -b 4K -e 4M -f 32
}

# Sets WORK to an empty folder, and BACKEND and SUITE to the programs of those tests.
build_for_level_zero() {
    local built
    built=$(cargo test --locked --no-run --test level_zero --test conformance --message-format json-render-diagnostics)
    BACKEND=$(sed -n 's/.*"executable":"\(.*\/level_zero-[0-9a-f]*\)".*/\1/p' <<<"$built")
    SUITE=$(sed -n 's/.*"executable":"\(.*\/conformance-[0-9a-f]*\)".*/\1/p' <<<"$built")
    cargo build --locked
    WORK=$TARGET/level-zero
    rm -rf "$WORK"
    mkdir "$WORK"
    ln -s "$TARGET/debug/libccl.so" "$WORK/libccl.so.2"
}

# passes PROGRAM ARGUMENT...: at least one of its ignored tests runs, and none fails.
passes() {
    timeout 1800 "$@" --ignored --quiet 2>&1 | tee "$WORK/log"
    grep -q '^test result: ok\. [1-9]' "$WORK/log" || die "no test matches ${*:2}"
}

# compile_for_chip CHIP MODULE...
compile_for_chip() {
    local module
    for module in "${@:2}"; do
        echo "ocloc: $module for $1"
        ocloc compile -q -spirv_input -device "$1" -file "backends/gpu/kernels/$module.spv" -out_dir "$WORK/$1" \
            -options "-ze-opt-greater-than-4GB-buffer-required -cl-fp32-correctly-rounded-divide-sqrt"
    done
}

# capture CHIP SETTING...: Intel's driver writes the commands for two such chips to files.
capture() (
    echo "Intel's driver, capturing for $1"
    cd "$WORK" || exit
    unset ZE_ENABLE_ALT_DRIVERS
    export NEOReadDebugKeys=1 SetCommandStreamReceiver=1 CreateMultipleRootDevices=2 "ProductFamilyOverride=$1" \
        "LD_LIBRARY_PATH=$SYCL/lib" "${@:2}"
    passes "$BACKEND" --test-threads 1 listed_devices both_kinds_of_queue an_old_driver
    ZEL_ENABLE_BASIC_LEAK_CHECKER=1 passes "$BACKEND" two_devices_take_every_command
    # No command finishes, so each has an event of its own.
    (($(sed -n 's/.* zeEventCreate = \([0-9]*\).*/\1/p' log) >= 2 * 47)) || die "some commands were never given"
    ! grep LEAK log || die "the backend leaks"
    rm -- *.aub
)

backend_on_the_test_driver() {
    local others=(--skip lost --skip cannot_reach --skip an_old_driver)
    ZE_TEST_DRIVER_WITHOUT=own-rings passes "$BACKEND" --test-threads 1 "${others[@]}"
    ZE_TEST_DRIVER_WITHOUT=own-rings,peer-access ZE_TEST_DRIVER_ENGINES=3 \
        passes "$BACKEND" --test-threads 1 cannot_reach the_library_works work_stays_in_order
    ZE_TEST_DRIVER_WITHOUT=own-rings,in-order,copy-engine,f64,denormals \
        passes "$BACKEND" --test-threads 1 an_old_driver the_library_works every_fold
    ZE_TEST_DRIVER_LOSE_AFTER=20 passes "$BACKEND" lost
}

suite_on_the_test_driver() {
    echo "With IPC"
    rm -f "$ZE_TEST_DRIVER_IMPORT_LOG"
    passes "$SUITE" level_zero::in_device_memory
    grep -c "another process" "$ZE_TEST_DRIVER_IMPORT_LOG" || die "no rank has mapped another's memory"
    ZE_TEST_DRIVER_ENGINES=3 passes "$SUITE" level_zero::in_mixed_memory level_zero::another_process
    if [[ -n ${TEST_LEVEL_ZERO_ALL:-} ]]; then
        passes "$SUITE" level_zero::on_uneven_hosts
    else
        passes "$SUITE" level_zero::on_uneven_hosts::{counts_around,every_type,sends_and}
    fi

    export ZE_TEST_DRIVER_WITHOUT=own-rings
    timeout 300 "$TARGET/debug/oxccl" run -n 2 -- "$WORK/all_reduce"
    timeout 300 "$TARGET/debug/oxccl" bench -n 2 --device level-zero -b 4K -e 4M -f 1024 -w 1 --iters 2

    echo "With IPC refused, and nothing pinned"
    rm "$ZE_TEST_DRIVER_IMPORT_LOG"
    ZE_TEST_DRIVER_WITHOUT+=,ipc,pinning
    passes "$SUITE" level_zero::in_device_memory "${ON_SHARED_RINGS[@]}"
    [[ ! -e $ZE_TEST_DRIVER_IMPORT_LOG ]] || die "memory has been imported"
}
