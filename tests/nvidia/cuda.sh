#!/usr/bin/env bash
# Tests and times everything for NVIDIA's GPUs, in two steps so that the GPU's machine needs no Rust:
#
#   tests/nvidia/cuda.sh build FOLDER [PART...]   puts the programs for those parts, and these scripts, in FOLDER
#   FOLDER/cuda.sh run [PART...]                  needs nvcc, MPS, PyTorch and CuPy
#
# With no PART, it takes all. Logs go to $OUT, or else to FOLDER/logs. A run also reads:
#
#   NVIDIA_NCCL   NVIDIA's libnccl.so.2, from 2.30 on. The timings then have ratios, and fail if one is below 1.
#   NCCL_TESTS    a folder with the programs of NVIDIA/nccl-tests, built with MPI=1. It adds the part nccl_tests.
#   ONLY          runs only the tests whose names contain this, in the parts that run the conformance suite
#   COMPARE       more arguments for compare.py, such as "-n 2 -o all_reduce"
set -euo pipefail

# Each part, and the seconds after which it is ended.
readonly PARTS=(
    backend:40 threads:100 mps:80 turns:80 pinned:60 mixed:60 hosts:60 memory:60 application:60
    timing_threads:70 timing_mps:70 timing_turns:30 timing_hosts:40 nccl:120 package:120 plugin:60 device_api:120
    timing_device_api:60 nccl_tests:120
)
# No part runs beyond this many seconds from the start.
readonly SECONDS_IN_ALL=570
# The status of compare.py when only a ratio has missed its goal.
readonly TOO_SLOW=10

# Under MPS, a process that ends while it has a kernel running takes all the other clients with it.
readonly END_WITH_A_KERNEL=(
    across_hosts::a_process_that_never_asks_for_the_error_is_ended on_two_hosts::a_neighbour_s_death_is_named
    as_processes::a_process_that_never_asks_for_the_error_is_ended
)

readonly NCCL_TESTS_PROGRAMS=(all_reduce all_gather broadcast reduce reduce_scatter alltoall gather scatter sendrecv hypercube)

# The seconds that PART may take. It fails if there is no such part.
limit_of() {
    local entry
    for entry in "${PARTS[@]}"; do
        [[ ${entry%:*} != "$1" ]] || { echo "${entry#*:}" && return; }
    done
    echo "there is no part '$1'; there are: ${PARTS[*]%:*}" >&2
    return 2
}

build() {
    local folder name path part steps=()
    mkdir -p "$1"
    folder=$(realpath "$1")
    shift
    cd "$(dirname "$0")/../.."
    (($# > 0)) || set -- "${PARTS[@]%:*}"
    for part; do
        limit_of "$part" >/dev/null
        case $part in
        *device_api) steps+=(nccl tests device_api) ;;
        nccl* | timing_*) steps+=(nccl) ;;
        package | plugin) steps+=("$part") ;;
        *) steps+=(tests) ;;
        esac
    done
    if [[ ${steps[*]} == *tests* ]]; then
        cargo test --locked --no-run --test cuda --test conformance --message-format json-render-diagnostics |
            sed -nE 's/.*"name":"(cuda|conformance)".*"executable":"([^"]+)".*/\1 \2/p' |
            while read -r name path; do strip -o "$folder/$name" "$path"; done
        cargo build --locked --bin oxccl
        strip -o "$folder/oxccl" "${CARGO_TARGET_DIR:-target}/debug/oxccl"
    fi
    [[ ${steps[*]} != *nccl* ]] || tests/nvidia/nccl.sh build "$folder/nccl"
    [[ ${steps[*]} != *plugin* ]] || tests/nvidia/plugin.sh build "$folder/plugin"
    [[ ${steps[*]} != *package* ]] || tests/nvidia/package.sh "$folder/package"
    if [[ ${steps[*]} == *device_api* ]]; then
        install/headers.sh "$folder/include"
        cp tests/nvidia/device_api.cu tests/suites/device-api/cases.hpp examples/fused/*.{hpp,cuh} "$folder"
    fi
    cp tests/nvidia/{cuda.sh,bench.cu,compare.py} bindings/nccl/include/nccl.h "$folder"
}

# Until this part ends, the kernels of its processes run side by side. The daemon is private, and changes no
# setting of the GPU.
start_mps() {
    CUDA_MPS_PIPE_DIRECTORY=$(mktemp -d)
    export CUDA_MPS_PIPE_DIRECTORY CUDA_MPS_LOG_DIRECTORY=$CUDA_MPS_PIPE_DIRECTORY
    # Not in this part's process group, so that the daemon outlives its clients when time runs out.
    setsid --wait nvidia-cuda-mps-control -d
    trap stop_mps EXIT
    # `timeout` sends it twice, and the second must not cut stop_mps short.
    trap 'trap "" TERM && exit 143' TERM
}

stop_mps() {
    local status=$?
    # Without a server, the processes took turns.
    [[ $(timeout 5 nvidia-cuda-mps-control <<<get_server_list) == [0-9]* ]] || { echo "no process has used MPS" && status=1; }
    timeout 10 nvidia-cuda-mps-control <<<"quit -t 3" || status=1
    ((status == 0)) || tail -n 5 "$CUDA_MPS_LOG_DIRECTORY"/*.log 2>/dev/null || true
    rm -rf "$CUDA_MPS_PIPE_DIRECTORY"
    exit "$status"
}

# suite TESTS-AT-ONCE PREFIX...: the conformance suite's tests that start with cuda::PREFIX.
suite() {
    local prefix tests=()
    for prefix in "${@:2}"; do
        mapfile -t -O "${#tests[@]}" tests < <(./conformance --ignored --list | sed -n "s/^\(cuda::$prefix.*\): test$/\1/p")
        [[ ${tests[*]: -1} == "cuda::$prefix"* ]] || { echo "no test starts with cuda::$prefix" && return 1; }
    done
    mapfile -t tests < <(printf '%s\n' "${tests[@]}" | grep -F -- "${ONLY:-}")
    [[ -z ${CUDA_MPS_PIPE_DIRECTORY:-} ]] || mapfile -t tests < <(printf '%s\n' "${tests[@]}" | grep . | grep -vFf <(printf '%s\n' "${END_WITH_A_KERNEL[@]}"))
    # A failure's output is shown at once, since the part's time may run out before the end.
    ((${#tests[@]} == 0)) || ./conformance --ignored --nocapture --test-threads "$1" --exact "${tests[@]}"
}

# It comes first, so that the driver's cache has the kernels for all that follow.
part_backend() {
    ./cuda --include-ignored --quiet
    ./oxccl info | grep -i cuda
    ./oxccl bench all -n 3 --device cuda -s 1K,4M --iters 5 | grep -v '^#'
}

# Without MPS, a process whose kernels wait slows every other.
part_threads() { suite 2 as_threads; }
part_turns() { suite 4 as_processes:: "${END_WITH_A_KERNEL[@]:0:2}" on_two_hosts::only; }

# One job at a time: all of a job's waiting kernels must be resident, and two jobs can keep each other's out.
part_mps() { start_mps && suite 1 as_processes:: with_device_synchronise; }
part_pinned() { start_mps && suite 1 on_pinned_memory; }
part_mixed() { start_mps && suite 1 with_cpu_ranks; }
part_hosts() { start_mps && suite 4 on_uneven_hosts on_two_hosts across_hosts; }
part_memory() { start_mps && suite 1 in_every_kind_of_memory in_windows; }

# Not under MPS, where a kernel's fault ends every process. The last tests count the GPU's free memory.
part_application() {
    local failed=0
    suite 4 pending:: || failed=1
    suite 1 freeing:: || failed=1
    return "$failed"
}

# compare MODE ARGUMENT...
compare() {
    local more
    read -ra more <<<"${COMPARE:-}"
    [[ bench -nt bench.cu ]] || nvcc -O2 -arch=native -o bench bench.cu -ldl
    python3 -u compare.py ./bench "$1" "$PWD/nccl/libnccl.so.2" "${@:2}" "${more[@]}"
}

part_timing_threads() { compare threads ${NVIDIA_NCCL:+"$NVIDIA_NCCL"} --worst 1; }
part_timing_mps() { start_mps && compare processes ${NVIDIA_NCCL:+"$NVIDIA_NCCL"} --worst 1; }
# NVIDIA's library takes milliseconds a call here.
part_timing_turns() { compare processes -n 2 -o all_reduce; }
part_timing_hosts() { start_mps && compare hosts ${NVIDIA_NCCL:+"$NVIDIA_NCCL"} -n 4 -o all_reduce; }

# compile_device_api OUTPUT OPTION...
compile_device_api() {
    export LD_LIBRARY_PATH=$PWD/nccl CUDA_MODULE_LOADING=EAGER OXCCL_IFACE=lo NCCL_SOCKET_IFNAME=lo
    nvcc -O2 -std=c++17 -arch=native --extended-lambda -I include -I . "${@:2}" -o "$1" device_api.cu \
        -L nccl -l:libccl.so.2 -ldl
}

# Rank 0's kernel always ends before its process, as MPS needs.
part_device_api() {
    compile_device_api device_api
    CUDA_DEVICE_MAX_CONNECTIONS=32 CUDA_DEVICE_MAX_COPY_CONNECTIONS=32 ./device_api threads 2
    start_mps
    ./oxccl run -n 3 -- ./device_api
    # shellcheck disable=SC2016 # Each rank expands it.
    ./oxccl run -n 3 -- sh -c 'OXCCL_HOST_ID=$((OXCCL_RANK / 2)) exec ./device_api'
}

part_timing_device_api() {
    compile_device_api time_device_api -DNDEBUG
    start_mps
    NCCL_MULTI_RANK_GPU_ENABLE=1 ./oxccl run -n 2 -- ./time_device_api time "${NVIDIA_NCCL:-$PWD/nccl/libnccl.so.2}"
}

part_nccl() { nccl/nccl.sh nccl; }
part_package() { python3 package/torch_backend.py; }
part_plugin() { plugin/plugin.sh plugin; }

# nccl_test NAME LOG-SUFFIX ARGUMENT...: the program checks its results, and says at its end how many were wrong.
nccl_test() {
    local program log=$OUT/nccl-tests-$1-$2.log
    program=$(find "${NCCL_TESTS:?must name a folder}/" -name "$1_perf" -type f -print -quit)
    [[ -n $program ]] || { echo "$NCCL_TESTS has no $1_perf: build nccl-tests with MPI=1" && return 1; }
    if timeout -k 2 30 mpirun --allow-run-as-root --oversubscribe --bind-to none -n 4 --mca btl self,vader \
        env NCCL_TESTS_DEVICE=0 NCCL_DEBUG=VERSION NCCL_SOCKET_IFNAME=lo "LD_PRELOAD=$PWD/nccl/libnccl.so.2" \
        "$program" "${@:3}" &>"$log" </dev/null &&
        grep -q 'NCCL version .* on oxccl' "$log" && grep -q 'Out of bounds values *: 0 OK' "$log"; then
        echo "$1 $2: $(grep -c '^ *[0-9]' "$log") cases"
    else
        echo "$1 $2: FAILED" && tail -n 8 "$log" && return 1
    fi
}

part_nccl_tests() {
    local name failed=0
    start_mps
    for name in "${NCCL_TESTS_PROGRAMS[@]}"; do
        nccl_test "$name" graphs -b 256 -e 64M -f 8 -n 5 -w 1 -G 2 || failed=1
        nccl_test "$name" types -b 256 -e 4M -f 128 -n 1 -w 0 -d all -o all || failed=1
    done
    return "$failed"
}

run() {
    local part limit started status results=() failed=0
    OUT=$(realpath -m "${OUT:-$(dirname "$0")/logs}")
    export OUT ${NVIDIA_NCCL:+"NVIDIA_NCCL=$(realpath -e "$NVIDIA_NCCL")"} ${NCCL_TESTS:+"NCCL_TESTS=$(realpath -e "$NCCL_TESTS")"}
    cd "$(dirname "$0")"
    mkdir -p "$OUT"
    if (($# == 0)); then
        set -- "${PARTS[@]%:*}"
        [[ -n ${NCCL_TESTS:-} ]] || { set -- "${@:1:$#-1}" && results+=("nccl_tests: not run, for want of NCCL_TESTS"); }
    fi
    for part; do limit_of "$part" >/dev/null; done
    nvidia-smi --query-gpu name,driver_version --format csv,noheader
    for part; do
        started=$SECONDS status=0 limit=$(limit_of "$part")
        limit=$((limit < SECONDS_IN_ALL - started ? limit : SECONDS_IN_ALL - started))
        if ((limit <= 0)); then
            results+=("$part: not run, for want of time") failed=1
            continue
        fi
        timeout -k 20 "$limit" ./cuda.sh part "$part" &>"$OUT/$part.log" </dev/null || status=$?
        grep -v '\.\.\. ok$\|^$\|^\[20' "$OUT/$part.log" | tail -n 12 | cut -c -200 || true
        case $status in
        0) status=ok ;;
        "$TOO_SLOW") status="right, but SLOWER than NCCL in some cells" failed=1 ;;
        124 | 137) status="TIMED OUT" failed=1 ;;
        *) status=FAILED failed=1 ;;
        esac
        results+=("$part: $status, $((SECONDS - started)) s")
        echo "== ${results[-1]}"
    done
    printf '%s\n' "" "${results[@]}" "In all: $SECONDS s. The logs are in $OUT."
    exit "$failed"
}

case "${1:-} $#" in
"build "[2-9] | "build "??) build "${@:2}" ;;
"run "*) run "${@:2}" ;;
"part 2") "part_$2" ;;
*) echo "usage: $0 build FOLDER [PART...] | run [PART...]" >&2 && exit 2 ;;
esac
