# shellcheck shell=bash
# These tests use oxccl through each build system, as its users would. Bats runs this first.

# BUILT has the artifacts, without the debug information that would slow each link. PREFIX was installed
# under DESTDIR and then moved.
setup_suite() {
    local name scratch=$BATS_SUITE_TMPDIR
    HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
    ROOT=$(realpath "$HERE/../../..")
    CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$ROOT/target}")
    export HERE ROOT CARGO_TARGET_DIR BUILT=$scratch/built PREFIX="$scratch/moved prefix" LC_ALL=C
    unset CCL_ROOT oneCCL_ROOT DESTDIR LIBDIR LD_LIBRARY_PATH CMAKE_PREFIX_PATH SYCL_ROOT CMPLR_ROOT CARGO_BUILD_TARGET

    env -C "$ROOT" cargo build --locked
    mkdir "$BUILT"
    for name in libccl.so libccl.a libnccl.so libnccl_net.so oxccl; do
        objcopy --strip-debug "$CARGO_TARGET_DIR/debug/$name" "$BUILT/$name"
    done
    DESTDIR="$scratch/dest dir" "$ROOT/install/install.sh" --from "$BUILT" "$scratch/first home"
    [[ ! -e "$scratch/first home" ]]
    mv "$scratch/dest dir/$scratch/first home" "$PREFIX"
}
