# shellcheck shell=bash
# The C++ API, as it is installed, with g++ and with clang.

stage_cpp() {
    local compiler
    need g++ clang mpich libmpich-dev iproute2
    install_for_cpp
    for compiler in g++ clang++; do
        echo "With $compiler"
        cpp_build "$compiler" -std=c++11 -Wshadow -Wconversion "$CPP_TESTS"/{main,collectives,events,setup}.cpp
        run_cpp_tests OXCCL_LOG=error
    done
    cpp_misuse_does_not_compile
    cpp_example_runs
    cpp_store_serves_two_hosts
}

# DPC++ is a clang. The two files without SYCL come from g++ both times.
stage_cpp_sycl() {
    local file objects=()
    need g++ sycl
    install_for_cpp
    SYCL_ROOT=$SYCL CMPLR_ROOT='' bindings/sycl/build.sh "$CPP/lib"
    for file in main without_sycl; do
        g++ -std=c++11 -fPIC -I"$CPP/include" -c "$CPP_TESTS/$file.cpp" -o "$CPP/$file.o"
        objects+=("$CPP/$file.o")
    done
    cpp_build "$SYCL/bin/icpx" -fsycl -O0 "$CPP_TESTS/sycl.cpp" "${objects[@]}"
    run_cpp_tests_on_opencl
    cpp_build g++ -std=c++17 -DCCL_ENABLE_SYCL -DSYCL_DISABLE_FSYCL_SYCLHPP_WARNING -isystem "$SYCL/include" \
        "$CPP_TESTS/sycl.cpp" "${objects[@]}" "$SYCL/lib/libsycl.so" -Wl,-rpath-link,"$SYCL/lib"
    run_cpp_tests_on_opencl
}

# run_cpp_tests VARIABLE=VALUE...: many cause errors on purpose, so the log is shown only if one fails.
run_cpp_tests() {
    env "$@" timeout 300 "$CPP/program" 2>"$CPP/log" || die "a test failed:"$'\n'"$(tail "$CPP/log")"
    echo "$(grep -c '^test ' "$CPP/log") tests passed"
}

run_cpp_tests_on_opencl() {
    run_cpp_tests LD_LIBRARY_PATH="$CPP/lib:$SYCL/lib" OCL_ICD_VENDORS="$SYCL/etc/OpenCL/vendors" \
        ONEAPI_DEVICE_SELECTOR=opencl:cpu LD_PRELOAD="$(keep_queues)"
}

# Makes a prefix in $CPP, and has the programs find it.
install_for_cpp() {
    CPP=$TARGET/cpp CPP_TESTS=bindings/cpp/tests
    cargo build --locked
    rm -rf "$CPP"
    install/install.sh --from "$TARGET/debug" --no-strip --without static,cli,sycl,nccl,nccl-net "$CPP"
    export LD_LIBRARY_PATH=$CPP/lib OXCCL_IFACE=lo OXCCL_TIMEOUT=2min
}

# cpp_build COMPILER ARGUMENT...: makes $CPP/program.
cpp_build() {
    "$@" -pedantic -Wall -Wextra -Werror -pthread -I"$CPP/include" -L"$CPP/lib" -lccl -o "$CPP/program"
}

# It also shows that include/oneapi is enough of a path, and that a recent standard will do.
cpp_misuse_does_not_compile() {
    local check=(clang++ -Wall -Wextra -Werror -fsyntax-only -I"$CPP/include/oneapi" "$CPP_TESTS/misuse.cpp") misuse
    "${check[@]}" -std=c++20 -fno-rtti
    for misuse in "1 has no ccl::datatype" "2 no matching function" "3 no viable conversion"; do
        [[ $("${check[@]}" -std=c++11 -DMISUSE="${misuse%% *}" 2>&1) == *"${misuse#* }"* ]] ||
            die "misuse ${misuse%% *} did not fail with '${misuse#* }'"
    done
}

cpp_example_runs() {
    cpp_build mpicxx.mpich -std=c++11 -Wno-long-long examples/cpp/all_reduce.cpp
    timeout 120 mpirun.mpich -n 3 "$CPP/program"
}

# In the dlopen mode, which nothing else here covers.
cpp_store_serves_two_hosts() {
    unshare --net true 2>/dev/null || missing "root, to make network namespaces"
    cpp_build g++ -std=c++11 -DOXCCL_DLOPEN "$CPP_TESTS/job.cpp" -ldl
    mkfifo "$CPP/address"
    CCL_OP_SYNC=1 timeout 120 unshare --net "$CPP_TESTS/two_hosts.sh" "$CPP/program" "$CPP/address"
}
