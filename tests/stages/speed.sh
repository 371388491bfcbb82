# shellcheck shell=bash
# The threads of long calls, the instructions of short ones, and the comparison with the peers. Nothing here judges a time.

stage_threads() {
    local folder=$TARGET/threads cpus build
    need_two_cpus
    cargo test --locked --test cli -- --ignored on_two_cpus
    cargo build --locked -p oxccl-c
    mkdir -p "$folder"
    ln -sf ../debug/libccl.so "$folder/libccl.so.2"
    build=(cc -O1 -Wall -Wextra -Werror -D_GNU_SOURCE -Ibindings/c/include tests/suites/threads/helpers.c
        "$folder/libccl.so.2" "-Wl,-rpath,$folder")
    "${build[@]}" -o "$folder/plain"
    "${build[@]}" -fopenmp -o "$folder/openmp"

    helped_by pool "$folder/plain"
    helped_by pool "$folder/plain" 1
    helped_by nobody OXCCL_THREADS=off "$folder/plain"
    helped_by nobody OMP_NUM_THREADS=1 "$folder/plain"
    helped_by pool OMP_NUM_THREADS=1 OXCCL_THREADS=2 "$folder/plain"
    helped_by nobody OXCCL_THREADS=2 taskset -c "${cpus%,*}" "$folder/plain"
    helped_by nobody PIN_AFTER_JOINING=1 "$folder/plain"
    # Two ranks need both CPUs.
    helped_by nobody "$folder/plain" 2

    helped_by team "$folder/openmp"
    helped_by team OMP_PROC_BIND=true "$folder/openmp"
    helped_by team START_TEAM_LATE=1 "$folder/openmp"
    helped_by nobody OXCCL_THREADS=1 "$folder/openmp"
    helped_by nobody OMP_NUM_THREADS=3 "$folder/openmp"
    helped_by nobody OMP_WAIT_POLICY=PASSIVE "$folder/openmp"
    # The child of a process that has used its team.
    helped_by nobody "$folder/openmp" 1
}

stage_instructions() {
    need valgrind python3
    [[ $(uname -m) == x86_64 ]] || missing "x86-64, whose counts are recorded"
    # The library that is shipped, which the stage `archives` has just built.
    install/release.sh cpu >/dev/null
    tests/suites/instructions/count.py ${RECORD_COUNTS:+--record} "$TARGET/x86_64-unknown-linux-gnu/archive/libccl.so"
}

# The kit is packed, and run from elsewhere, as it would be on another machine.
stage_compare() {
    local folder=$TARGET/compare cpus
    need_two_cpus
    [[ $(uname -m) == x86_64 ]] || missing "x86-64, for Intel's libraries"
    need pip
    cargo build --locked -p oxccl-cli
    rm -rf "$folder" && mkdir -p "$folder"
    strip -o "$folder/oxccl" "$TARGET/debug/oxccl"
    benches/peers/compare.py prepare --kit "$TOOLS/peers-test" --oxccl "$folder/oxccl" -i C --profile dev \
        --pack "$folder/kit.tgz"
    (($(stat -c %s "$folder/kit.tgz") < 35000000)) || die "the packed kit has outgrown 35 MB"
    tar -xzf "$folder/kit.tgz" -C "$folder"
    timeout 300 "$folder/peers/compare.py" run -s 8,1000 -r 1 -t 1ms --limits -o "$folder/results.json"
    python3 tests/suites/peers/check_comparison.py "$folder/peers/compare.py" "$folder/results.json"
}

# Sets $cpus to a list of them.
need_two_cpus() {
    need python3
    cpus=$(python3 -c 'import os; print(*sorted(os.sched_getaffinity(0))[:2], sep=",")')
    [[ $cpus == *,* ]] || missing "two CPUs"
}

# helped_by WHO [VARIABLE...] COMMAND...: on the CPUs in $cpus.
helped_by() {
    local found
    found=$(taskset -c "$cpus" env -i "PATH=$PATH" "${@:2}")
    echo "$found: ${*:2}"
    [[ $found == "$1" ]] || die "it should have been $1"
}
