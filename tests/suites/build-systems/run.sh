#!/usr/bin/env bash
# Uses oxccl through each build system, as its users would: tests/suites/build-systems/run.sh [--long] [CASE...]
#
# A case is a function case_NAME in a file beside this one. Those named long_NAME compile much more, and
# run only with --long or by name.
set -euo pipefail

HERE=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
ROOT=$(realpath "$HERE/../../..")
CARGO_TARGET_DIR=$(realpath -m "${CARGO_TARGET_DIR:-$ROOT/target}")
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT
readonly HERE ROOT SCRATCH BUILT=$SCRATCH/built PREFIX="$SCRATCH/moved prefix"
export CARGO_TARGET_DIR LC_ALL=C
unset CCL_ROOT oneCCL_ROOT DESTDIR LIBDIR LD_LIBRARY_PATH CMAKE_PREFIX_PATH SYCL_ROOT CMPLR_ROOT CARGO_BUILD_TARGET

for file in support install dlopen package project; do
    # shellcheck source=/dev/null
    source "$HERE/$file.sh"
done

# BUILT has the artifacts, without the debug information that would slow each link. PREFIX was installed
# under DESTDIR and then moved.
prepare() {
    local name
    # The command as the other stages build it: alone, it would have the core compiled once more.
    env -C "$ROOT" cargo build --locked --bins --examples
    env -C "$ROOT" cargo build --locked -p oxccl-c -p oxccl-nccl -p oxccl-nccl-net
    mkdir "$BUILT"
    for name in libccl.so libccl.a libnccl.so libnccl_net.so oxccl; do
        objcopy --strip-debug "$CARGO_TARGET_DIR/debug/$name" "$BUILT/$name"
    done
    DESTDIR="$SCRATCH/dest dir" lay_out "$SCRATCH/first home"
    [[ ! -e "$SCRATCH/first home" ]] || fail "install.sh wrote outside DESTDIR"
    mv "$SCRATCH/dest dir/$SCRATCH/first home" "$PREFIX"
}

kinds=case
[[ ${1:-} != --long ]] || { kinds='case|long' && shift; }
# shellcheck disable=SC2046 # Names of functions are words.
(($# > 0)) || set -- $(compgen -A function | sed -En "s/^($kinds)_//p")
prepare

failed=0
for name; do
    function=$(declare -F "case_$name" || declare -F "long_$name") || fail "there is no case '$name'"
    mkdir "$SCRATCH/$name"
    # Not `case || ...`, which would turn off -e inside it.
    set +e
    (
        set -ex
        cd "$SCRATCH/$name"
        "$function"
    ) &>"$SCRATCH/log"
    status=$?
    set -e
    if ((status == 0)); then
        echo "ok      $name"
    else
        tail -n 60 "$SCRATCH/log"
        echo "FAILED  $name"
        failed=1
    fi
    rm -rf "${SCRATCH:?}/$name"
done
exit "$failed"
