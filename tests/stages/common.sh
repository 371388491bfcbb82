# shellcheck shell=bash
# What the stages share. xtask/src/stages runs each in a shell of its own, with `set -euo pipefail`, and gives it
# XTASK (its own path), CARGO_TARGET_DIR (that of the lane) and MAIN_TARGET (that of the first lane).

# shellcheck disable=SC2034 # The stages use them.
readonly TARGET=$CARGO_TARGET_DIR TOOLS=$PWD/.tools SYCL=$PWD/.tools/sycl

die() {
    echo "tests/run.sh: $*" >&2
    exit 1
}

# Ends the stage for want of something. That skips it, or fails it if CI=true.
missing() {
    echo "tests/run.sh: this stage needs $*" >&2
    exit 77
}

# Installs these tools of xtask/src/tools/table.rs, and puts them on the PATH.
need() {
    local path
    path=$("$XTASK" need "$@") || exit
    PATH=$path
}

# test_xtask CARGO-TEST-ARGUMENT...: xtask's own tests, and the suites that use what it builds.
test_xtask() {
    cargo test --locked --profile xtask --target-dir "$MAIN_TARGET" -p xtask "$@"
}

# Cargo, except that `cargo test` fails if its filters, or `--ignored`, leave no test to run.
cargo() {
    if [[ $1 == test && " $* " != *" --no-run "* ]]; then "$XTASK" passes cargo "$@"; else command cargo "$@"; fi
}
