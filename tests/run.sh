#!/usr/bin/env bash
# Runs every check, or those named: tests/run.sh [--list] [STAGE...]
#
# To add a stage, write stage_NAME in a file of tests/stages, and list NAME in STAGES. It asks for its
# tools with the need_ functions. A tool that cannot be had skips the stage, or fails it if CI=true.
set -euo pipefail
cd "$(dirname "$0")/.."

readonly STAGES=(
    fmt
    shell
    python
    clippy
    doc
    test
    hosts
    loom
    ofi
    mpi
    opencl
    chaos
    fuzz
    examples
    cmake
    cpp
    cpp_sycl
    features
    archives
    crates
    launchers
    wheel
    ze_driver
    level_zero
    sycl
)
# shellcheck disable=SC2034 # The stages use them.
readonly TOOLS=$PWD/.tools TARGET=${CARGO_TARGET_DIR:-$PWD/target} SKIPPED=77

for file in tests/tools.sh tests/stages/*.sh; do
    # shellcheck source=/dev/null
    source "$file"
done

main() {
    local stage status started outcome summary=() failed=0
    case ${1:-} in
    --list) printf '%s\n' "${STAGES[@]}" && return ;;
    -h | --help) echo "usage: tests/run.sh [--list] [STAGE...]" && return ;;
    esac
    (($# > 0)) || set -- "${STAGES[@]}"
    for stage; do
        declare -F "stage_$stage" >/dev/null || die "there is no stage '$stage'; there are: ${STAGES[*]}"
    done
    command -v cargo >/dev/null || die "cargo is not on the PATH: install Rust"

    for stage; do
        echo "== $stage"
        started=$SECONDS
        # Not `stage || ...`, which would turn off -e inside the stage.
        set +e
        (
            set -e
            "stage_$stage"
        )
        status=$?
        set -e
        if ((status == 0)); then
            outcome=ok
        elif ((status == SKIPPED)) && [[ ${CI:-} != true ]]; then
            outcome="SKIPPED: a tool is missing"
        else
            outcome=FAILED failed=1
        fi
        summary+=("$(printf '%-10s %4d s  %s' "$stage" $((SECONDS - started)) "$outcome")")
    done
    printf '%s\n' "== summary" "${summary[@]}"
    exit "$failed"
}

main "$@"
