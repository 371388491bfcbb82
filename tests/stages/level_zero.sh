# shellcheck shell=bash
# The Level Zero backend: on Intel's driver with no GPU, on the test driver, and on a real GPU.

stage_level_zero() {
    need intel-opencl-icd libze-dev bindgen rustfmt sycl
    backends/level-zero/sys/generate.sh | diff - backends/level-zero/sys/src/generated.rs ||
        die "the bindings are not what backends/level-zero/sys/generate.sh prints"
    build_for_level_zero
    cc -Wall -Wextra -Werror examples/level-zero/all_reduce.c -I bindings/c/include "$WORK/libccl.so.2" \
        "-Wl,-rpath,$WORK" -lze_loader -o "$WORK/all_reduce"

    # Its checks of parameters are on only where nothing is pinned, since they refuse Intel's flag for that.
    export ZE_ENABLE_VALIDATION_LAYER=1
    check_assembly
    capture pvc HardwareInfoOverride=8x8x8
    # This made-up chip has no compute-only engine, but would have one as its default.
    capture dg2 HardwareInfoOverride=8x4x16 NodeOrdinal=0

    need_ze_driver
    export ZE_TEST_DRIVER_DEVICES=2 ZE_TEST_DRIVER_IMPORT_LOG=$WORK/imports
    echo "Under Debian's loader"
    ZE_TEST_DRIVER_ENGINES=2 passes "$BACKEND" --test-threads 1 streams:: --skip cannot_take --skip executes_nothing
    echo "Under conda-forge's loader"
    export LD_LIBRARY_PATH=$SYCL/lib
    backend_on_the_test_driver
    suite_on_the_test_driver
    echo "With a NIC that reaches device memory"
    need libfabric libfabric-2
    build_strict_libfabric
    FI_PROVIDER=tcp LD_LIBRARY_PATH=$TARGET/strict-libfabric:$LD_LIBRARY_PATH passes "$SUITE" level_zero::devices_have \
        level_zero::with_fi_hmem::{long_messages,where_device,a_nic,a_collective,sends_and,a_death}
}

# Not part of a full run: it is for the owner of an Intel GPU.
stage_intel_gpu() {
    build_for_level_zero
    "$TARGET/debug/oxccl" info
    passes "$BACKEND" --test-threads 1 listed_devices copies_and_ a_kernel_runs_between synchronize_waits
    passes "$SUITE" --test-threads 1 level_zero:: --skip that_overlap --skip with_fi_hmem --skip devices_have
    timeout 600 "$TARGET/debug/oxccl" bench -n 2 --device level-zero -b 4K -e 4M -f 32
}

# Sets WORK to an empty folder, and BACKEND and SUITE to the programs of those tests.
build_for_level_zero() {
    BACKEND=$("$XTASK" test-program level_zero)
    SUITE=$("$XTASK" test-program conformance)
    cargo build --locked
    WORK=$TARGET/level-zero
    rm -rf "$WORK"
    mkdir "$WORK"
    ln -s "$TARGET/debug/libccl.so" "$WORK/libccl.so.2"
}

# passes PROGRAM ARGUMENT...: at least one of its ignored tests runs, and none fails.
passes() {
    "$XTASK" passes timeout 1800 "$@" --ignored --quiet 2>&1 | tee "$WORK/log"
}

# No test here can show a stale cache, so this reads what Intel's compiler makes of the kernels for pvc. Only
# accesses to the stack, which are transposed (`t`), may use the caches. Only a block counter may be atomic.
check_assembly() {
    local accesses
    IGC_ShaderDumpEnable=1 IGC_DumpToCustomDir=$WORK/assembly ocloc compile -q -spirv_input -device pvc \
        -file backends/gpu/kernels/kernels.spv -out_dir "$WORK/pvc" -options -ze-opt-greater-than-4GB-buffer-required
    accesses=$(grep -hv '^//' "$WORK"/assembly/*.asm | grep -oE '[a-z_]+\.ugm\.[a-z0-9]+\.a64[a-z.]*' | sort -u)
    grep -q '^load.ugm.d64.a64.uc.uc$' <<<"$accesses" || die "ocloc's assembly has no poll"
    ! grep -vE '\.uc\.uc$|\.d32x4t\.a64$|^atomic_(store|iinc|iadd)\.ugm\.d32\.' <<<"$accesses" ||
        die "these accesses of the kernels may not reach a peer"
    ocloc compile -q -spirv_input -device dg2 -file backends/gpu/kernels/kernels.spv -out_dir "$WORK/dg2" \
        -options -ze-opt-greater-than-4GB-buffer-required
}

# capture CHIP SETTING...: Intel's driver writes the commands for two such chips to files.
capture() (
    echo "Intel's driver, capturing for $1"
    cd "$WORK" || exit
    unset ZE_ENABLE_ALT_DRIVERS
    export NEOReadDebugKeys=1 SetCommandStreamReceiver=1 CreateMultipleRootDevices=2 "ProductFamilyOverride=$1" \
        "LD_LIBRARY_PATH=$SYCL/lib" "${@:2}"
    passes "$BACKEND" --test-threads 1 listed_devices kinds_of_memory reaches_pinned an_old_driver
    ZE_ENABLE_PARAMETER_VALIDATION=1 ZEL_ENABLE_BASIC_LEAK_CHECKER=1 passes "$BACKEND" executes_nothing
    grep -q 'zeKernelCreate = 3' log || die "the leak checker has not run"
    ! grep LEAK log || die "the backend leaks"
    rm -- *.aub
)

backend_on_the_test_driver() {
    local others=(--skip lost --skip cannot_reach --skip an_old_driver --skip cannot_pin --skip executes_nothing)
    ZE_TEST_DRIVER_ENGINES=2 passes "$BACKEND" --test-threads 1 "${others[@]}" --skip spans_tiles
    ZE_TEST_DRIVER_WITHOUT=peer-access,host-pointers passes "$BACKEND" --test-threads 1 cannot_reach cannot_pin
    ZE_TEST_DRIVER_WITHOUT=closing-imports passes "$BACKEND" imported_later
    ZE_TEST_DRIVER_WITHOUT=in-order,copy-engine ZE_TEST_DRIVER_ENGINES=2 \
        passes "$BACKEND" --test-threads 1 an_old_driver a_copy_runs a_kernel_runs_between synchronize_waits
    ZE_TEST_DRIVER_TILES=2 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE passes "$BACKEND" --test-threads 1 spans_tiles
    ZE_TEST_DRIVER_LOSE_AFTER=20 passes "$BACKEND" lost
}

suite_on_the_test_driver() {
    local some=(level_zero::in_device_memory::{counts_around,sends_of,replays})
    local others=(on_pinned_memory in_windows in_mixed_memory with_cpu_ranks as_threads on_uneven_hosts) setup
    local chosen=(level_zero::{in_device_memory,across_hosts,on_two_hosts,another_process,replays} level_zero::on_pinned_memory::an_abort)
    for setup in "${others[@]}"; do
        chosen+=("level_zero::$setup::"{every_root,sends_and,replays})
    done
    [[ -z ${TEST_LEVEL_ZERO_ALL:-} ]] || chosen=(level_zero:: --skip with_fi_hmem)
    echo "With peer access"
    rm -f "$ZE_TEST_DRIVER_IMPORT_LOG"
    passes "$SUITE" "${chosen[@]}"
    grep -c "another process" "$ZE_TEST_DRIVER_IMPORT_LOG" || die "no rank has mapped another's memory"
    timeout 300 "$TARGET/debug/oxccl" run -n 2 -- "$WORK/all_reduce"
    timeout 300 "$TARGET/debug/oxccl" bench -n 2 --device level-zero -b 4K -e 4M -f 1024 -w 1 --iters 2

    echo "Without peer access, on composite devices, and with no pinning"
    ZE_TEST_DRIVER_WITHOUT=peer-access passes "$SUITE" "${some[@]}"
    ZE_TEST_DRIVER_TILES=2 ZE_FLAT_DEVICE_HIERARCHY=COMPOSITE passes "$SUITE" "${some[@]}"
    ZE_ENABLE_PARAMETER_VALIDATION=1 passes "$SUITE" level_zero::in_device_memory::every_root
}
