#!/usr/bin/env bash
# Runs every check, or those named: tests/run.sh [--list] [STAGE...]
#
# To add a stage, write stage_NAME in a file of tests/stages, and list NAME in a lane below. It asks for its
# tools with the need_ functions of tools.sh there. A tool that cannot be had skips the stage, or fails it if CI=true.
set -euo pipefail
cd "$(dirname "$0")/.."

# A full run has two lanes. Those of the second are mostly builds with flags of their own, and take the time
# that the first spends waiting for ranks. Its guests have clocks of their own, and so can share the cores too.
readonly STAGES=(
    test
    hosts
    ofi
    verbs_build
    nccl
    nccl_net
    mpi
    opencl
    cuda
    chaos
    examples
    threads
    compare
    cmake
    cpp
    cpp_sycl
    launchers
    ze_driver
    level_zero
    sycl
)
readonly SIDE_STAGES=(
    fmt
    shell
    python
    clippy
    mpi_lint
    doc
    links
    loom
    sanitizer
    fuzz
    features
    archives
    instructions
    crates
    wheel
    verbs_guests
)
# shellcheck disable=SC2034 # The stages use them.
readonly TOOLS=$PWD/.tools TARGET=${CARGO_TARGET_DIR:-$PWD/target} SKIPPED=77

for file in tests/stages/*.sh; do
    # shellcheck source=/dev/null
    source "$file"
done

main() {
    local stage
    case ${1:-} in
    --list) printf '%s\n' "${STAGES[@]}" "${SIDE_STAGES[@]}" && return ;;
    -h | --help) echo "usage: tests/run.sh [--list] [STAGE...]" && return ;;
    esac
    for stage; do
        declare -F "stage_$stage" >/dev/null || die "there is no stage '$stage'; there are: ${STAGES[*]} ${SIDE_STAGES[*]}"
    done
    type -P cargo >/dev/null || die "cargo is not on the PATH: install Rust"
    mkdir -p "$TOOLS" "$TARGET"
    if (($# > 0)); then run_stages "$@"; else run_both_lanes; fi
}

run_both_lanes() {
    local side log=$TARGET/side-lane.log failed=0
    echo "Meanwhile, in $log: ${SIDE_STAGES[*]}"
    rm -f "$TARGET/verbs.status"
    # A background job would ignore Ctrl-C.
    MAIN_TARGET=$TARGET CARGO_TARGET_DIR=$TARGET/side env --default-signal=INT nice -n 5 tests/run.sh "${SIDE_STAGES[@]}" &>"$log" &
    side=$!
    tests/run.sh "${STAGES[@]}" | tee "$TARGET/main-lane.log" || failed=1
    # The second lane waits for this, even if the first has ended early.
    [[ -s $TARGET/verbs.status ]] || echo 1 >"$TARGET/verbs.status"
    wait "$side" || failed=1
    cat "$log"
    sed -n '/^== summary/,$p' "$TARGET/main-lane.log" | tail -n +2
    exit "$failed"
}

run_stages() {
    local stage status started outcome summary=() failed=0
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
