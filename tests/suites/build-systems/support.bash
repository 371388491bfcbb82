# shellcheck shell=bash
# What the tests share.

# Each test runs in an empty folder of its own, outside the checkout.
setup() {
    set -uo pipefail
    cd "$BATS_TEST_TMPDIR" || exit
}

only_in_a_long_run() {
    [[ -n ${TEST_CMAKE_ALL:-} ]] || skip "it compiles much more: set TEST_CMAKE_ALL=1"
}

fail() {
    echo "$*" >&2
    exit 1
}

# has TEXT PART
has() {
    [[ $1 == *"$2"* ]] || fail "expected '$2' in: $1"
}

# lacks TEXT PART
lacks() {
    [[ $1 != *"$2"* ]] || fail "did not expect '$2' in: $1"
}

# omits PART COMMAND...: unlike `lacks "$(COMMAND)"`, it also fails if the command does.
omits() {
    local output
    output=$("${@:2}") || fail "'${*:2}' failed: $output"
    lacks "$output" "$1"
}

# refuses MESSAGE COMMAND...: CMake wraps its messages, so any run of blanks matches a space.
refuses() {
    local output
    if output=$("${@:2}" 2>&1); then fail "'${*:2}' succeeded"; fi
    has "$(tr -s ' \n' ' ' <<<"$output")" "$1"
}

# lay_out ARGUMENT...: installs what is already built.
lay_out() {
    "$ROOT/install/install.sh" --from "$BUILT" "$@"
}

# configure ARGUMENT...: the consumer, in ./build. Warnings fail, and the output is in $configured.
configure() {
    [[ -d consumer ]] || cp -r "$HERE/consumer" .
    configured=$(cmake -S consumer -B build -Werror=dev -Werror=deprecated "$@" 2>&1) || fail "$configured"
    lacks "$configured" Warning
}

# runs PROGRAM MODE: it gets the right sum on two ranks, and is linked as `shared`, `static` or `dlopen`.
runs() {
    local mode=dlopen output
    output=$(timeout 120 "$1" | sort | paste -sd ,) || fail "$1 failed"
    [[ $output == "rank 0 has 42,rank 1 has 42" ]] || fail "$1 went wrong"
    [[ $(readelf --dynamic "$1") != *"[libccl.so.2]"* ]] || mode=shared
    ! grep -q ' [Tt] onecclAllReduce$' <(nm --defined-only "$1") || mode=static
    [[ $mode == "$2" ]] || fail "$1 is linked as $mode, and not as $2"
}

# shellcheck disable=SC2034 # The tests use it.
readonly ALL_MODES='oneCCL::ccl;oneCCL::ccl_static;oneCCL::ccl_dlopen;oneCCL'

# runs_in_all_modes LIBDIR: the consumer that was configured with ALL_MODES.
runs_in_all_modes() {
    cmake --build build
    runs build/with-oneCCL-ccl shared
    runs build/with-oneCCL shared
    runs build/with-oneCCL-ccl_static static
    LD_LIBRARY_PATH=$1 runs build/with-oneCCL-ccl_dlopen dlopen
}

# The find module, as a project would carry it.
copy_module() {
    mkdir modules
    cp "$PREFIX/lib/cmake/oneCCL/FindoneCCL.cmake" modules
    # shellcheck disable=SC2034 # The tests use it.
    module=-DCMAKE_MODULE_PATH=$PWD/modules
}

# switches_between_shared_and_static: the consumer that was configured with LINK=oneCCL.
switches_between_shared_and_static() {
    local mode
    for mode in OFF:shared ON:static OFF:shared; do
        configure -DoneCCL_USE_STATIC_LIBS="${mode%:*}"
        cmake --build build --target with-oneCCL
        runs build/with-oneCCL "${mode#*:}"
    done
}

# The functions of libccl.so.2, one a line.
exports() {
    nm --dynamic --defined-only --format=just-symbols "$BUILT/libccl.so" | sort
}
