# shellcheck disable=SC2154 # `configure` sets $configured.
# CMakeLists-compat, alone and inside another project.

load support

# project ARGUMENT...: configures it alone, in "./my build".
project() {
    cmake -S "$ROOT/CMakeLists-compat" -B "my build" -Werror=dev -Werror=deprecated -DOXCCL_PROFILE=dev "$@"
}

@test "CMake builds, tests and installs" {
    local output name
    output=$(project -DOXCCL_CLI=OFF -DOXCCL_CPP=OFF -DCMAKE_INSTALL_LIBDIR=lib64 -DCMAKE_INSTALL_PREFIX=/opt/ccl)
    has "$output" "oxccl: SYCL: off; there is no include/sycl/sycl.hpp"
    DESTDIR=$PWD/dest make -C "my build" -j2 install
    [[ -f dest/opt/ccl/lib64/oxccl/libnccl.so.2 && -f dest/opt/ccl/lib64/oxccl/libnccl-net.so ]]
    [[ -f dest/opt/ccl/lib64/libccl.a && ! -e dest/opt/ccl/include/ccl.hpp && $(ls dest) == opt ]]
    omits "Building oxccl" cmake --build "my build"
    has "$(ctest --test-dir "my build" --show-only --label-regex long)" oxccl.cargo

    project -DOXCCL_CLI=ON -DOXCCL_CPP=ON -DOXCCL_FROM="$BUILT" -DCMAKE_INSTALL_LIBDIR=lib
    cmake --build "my build"
    output=$(ctest --test-dir "my build" --verbose --no-tests=error)
    for name in shared static dlopen overlap; do grep -E "oxccl\.$name \.+ +Passed" <<<"$output"; done
    has "$output" "rank 1: 1 + ... + 2 = 3"
    [[ -x "my build/examples/all_reduce_cpp" ]]
    cmake --install "my build" --prefix "$PWD/a prefix"
    diff -r --no-dereference "a prefix" "$PREFIX"
    diff <(find "a prefix" -printf '%m %P\n' | sort) <(find "$PREFIX" -printf '%m %P\n' | sort)
}

@test "add_subdirectory" {
    configure -G Ninja -DWAY=subdirectory -DSOURCE="$ROOT" -DLINK="$ALL_MODES;ccl;ccl-static" \
        -DOXCCL_PROFILE=dev -DOXCCL_CLI=OFF
    cmake --build build --target with-oneCCL-ccl_dlopen
    [[ ! -e build/oneCCL/stage/lib ]] || fail "the dlopen mode waited for the library"
    cmake --build build --target ccl
    [[ -f build/oneCCL/stage/lib/libccl.so && ! -e build/oneCCL/examples ]]
    runs_in_all_modes "$PWD/build/oneCCL/stage/lib"
    runs build/with-ccl shared
    runs build/with-ccl-static static
    has "$(cmake --build build)" "no work to do"
    switches_between_shared_and_static
}

# From an archive, with no .git. In its new folder, Cargo would compile everything again.
@test "FetchContent" {
    tar -C "$ROOT" -cf source.tar --transform 's,^,oxccl/,S' \
        bindings cli install CMakeLists-compat Cargo.toml LICENSE
    configure -DWAY=fetch -DSOURCE="$PWD/source.tar" -DOXCCL_FROM="$BUILT" -DLINK="$ALL_MODES;ccl-static"
    runs_in_all_modes "$PWD/build/_deps/oneccl-build/stage/lib"
    runs build/with-ccl-static static
}

# crates ARGUMENT...: the crates that Cargo would compile with those options.
crates() {
    cat >cargo <<'SH'
#!/usr/bin/env bash
while [[ $1 != --profile ]]; do shift; done
exec cargo tree --locked --edges normal --prefix none --format '{p} {f}' "${@:3}"
SH
    chmod +x cargo
    project -DOXCCL_CARGO="$PWD/cargo" -DOXCCL_STATIC=OFF -DBUILD_EXAMPLES=OFF "$@" >/dev/null
    cmake --build "my build" --target oxccl
}

@test "options choose features" {
    local all
    all=$(crates)
    has "$all" oxccl-ofi
    has "$all" oxccl-level-zero
    lacks "$all" oxccl-mpi
    has "$all" "oxccl-nccl v"
    has "$all" oxccl-nccl-net
    all=$(crates -DOXCCL_OFI=OFF -DOXCCL_OPENCL=ON)
    has "$all" oxccl-opencl
    lacks "$all" oxccl-ofi
    has "$all" "oxccl-nccl v"
    lacks "$all" oxccl-nccl-net
    all=$(crates -DOXCCL_OFI=ON -DENABLE_MPI=ON -DCOMPUTE_BACKEND=cpu)
    lacks "$all" oxccl-level-zero
    lacks "$all" oxccl-opencl
    lacks "$all" oxccl-cuda
    lacks "$all" oxccl-nccl
    has "$all" oxccl-ofi
    has "$all" oxccl-mpi
}

@test "bad options are refused" {
    refuses "It must be dpcpp, cpu or empty" project -DCOMPUTE_BACKEND=cuda
    refuses "no include/sycl/sycl.hpp under SYCL_ROOT" project -DCOMPUTE_BACKEND=DPCPP
    refuses "but OXCCL_SYCL is off" project -DOXCCL_SYCL=OFF
    refuses "It must be ON, OFF or AUTO" project -DCOMPUTE_BACKEND= -DOXCCL_SYCL=atuo
    refuses "must be a folder inside" project -DOXCCL_SYCL=auto -DCMAKE_INSTALL_LIBDIR=/elsewhere
    refuses "there is no MPI" project -DCMAKE_INSTALL_LIBDIR=lib -DENABLE_MPI=ON -DCMAKE_DISABLE_FIND_PACKAGE_MPI=ON
}

@test "MPI reaches the archive and the package" {
    only_in_a_long_run
    project -DENABLE_MPI=ON -DOXCCL_CLI=OFF -DBUILD_EXAMPLES=OFF
    cmake --build "my build" --target install
    ctest --test-dir "my build" --label-exclude long --no-tests=error --output-on-failure
    has "$(readelf --dynamic "my build/_install/lib/libccl.so")" "[libmpi"
    configure -DoneCCL_ROOT="$PWD/my build/_install" -DLINK="$ALL_MODES"
    runs_in_all_modes "$PWD/my build/_install/lib"
}

@test "coverage is recorded" {
    only_in_a_long_run
    project -DUSE_CODECOV_FLAGS=ON -DOXCCL_CLI=OFF -DOXCCL_TARGET_DIR="$CARGO_TARGET_DIR/coverage"
    cmake --build "my build"
    ctest --test-dir "my build" --label-exclude long --no-tests=error --output-on-failure
    has "$(readelf --sections --wide "my build/stage/lib/libccl.so")" __llvm_covmap
    [[ -n $(find "my build/coverage" -name '*.profraw' -size +100k) ]]
    [[ -z $(find "$ROOT" -name target -prune -o -name '*.profraw' -print) ]]
}

@test "the wheel is built" {
    only_in_a_long_run
    python3 -m venv venv
    project -DOXCCL_PYTHON=ON -DPython3_EXECUTABLE="$PWD/venv/bin/python" -DOXCCL_CLI=OFF
    cmake --build "my build" --target oxccl-wheel
    venv/bin/pip install --no-index "my build"/wheels/*.whl
    # The wheel has no package, so this takes the find module.
    copy_module
    configure "$module" -DCCL_ROOT="$(echo "$PWD"/venv/lib/*/site-packages/oxccl)" -DLINK=oneCCL::ccl
    cmake --build build
    runs build/with-oneCCL-ccl shared
}

# With the toolchain that `tests/run.sh sycl` installs.
@test "DPC++ builds the bridge" {
    only_in_a_long_run
    local sycl=$ROOT/.tools/sycl
    has "$(CMPLR_ROOT=$sycl project -DCOMPUTE_BACKEND=dpcpp -DOXCCL_FROM="$BUILT" -DBUILD_EXAMPLES=OFF)" \
        "oxccl: SYCL: on, found $sycl"
    cmake --build "my build" --target install
    compgen -G "my build/_install/lib/liboxccl-sycl.so.*"
}
